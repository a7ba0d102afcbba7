"""Turning the fast path on and off in a PEFT model."""

import warnings
from functools import cache
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from perf.dora.layers import fused_class
from perf.dora.layers.base import Fused
from perf.dora.layers.hooks import change_class
from perf.dora.ops.dropout import Formula
from perf.dora.report import FuseReport, dora_layers, outlook
from perf.dora.state import BackendChoice, LayerState, Options

NO_DORA = "The model has no DoRA layer to fuse. Build it with LoraConfig(use_dora=True)."

# Every module of a fused model, since an adapter that is added later may put a new layer into any of them.
_watched: WeakKeyDictionary[nn.Module, Options] = WeakKeyDictionary()


def fuse(model: nn.Module, *, backend: BackendChoice = "auto", dropout: Formula = "peft") -> FuseReport:
    """Give the model's DoRA layers the fused forward, in place. Parameters and state dict stay as they are.

    Each layer decides anew on every call, so one that is skipped now takes the fast path once its reason is
    gone, and the reverse. `backend="torch"` rules out the Triton kernels and widened CPU products.

    `dropout="peft"` keeps PEFT's formula and random stream. `"adapter"` drops only the adapter's inputs, as
    torchtune and axolotl do: the same in expectation, with half the large matrix products.
    """
    options = Options(backend, dropout)
    if not dora_layers(model):
        raise ValueError(NO_DORA)
    _watch_for_new_layers()
    for module in model.modules():
        _watched[module] = options
        _fuse_layer(module, options)

    report = outlook(model)
    if not report.fused:
        warnings.warn(str(report), stacklevel=2)
    return report


def _fuse_layer(layer: nn.Module, options: Options) -> None:
    """Plain LoRA layers too: they run PEFT's forward until a DoRA adapter joins them."""
    if isinstance(layer, Fused):
        layer.fused_state.options = options
    elif new_class := fused_class(layer):
        change_class(layer, new_class)
        vars(layer)["fused_state"] = LayerState(options)


@cache
def _watch_for_new_layers() -> None:
    def on_new_child(parent: nn.Module, _name: str, child: nn.Module | None) -> None:
        # Slicing a ModuleList comes here too, and torch.compile would then depend on every watched module.
        if torch.compiler.is_compiling():
            return
        if child is not None and not isinstance(child, Fused) and (options := _watched.get(parent)):
            _fuse_layer(child, options)

    register_module_module_registration_hook(on_new_child)


def unfuse(model: nn.Module) -> None:
    """Return every fused layer to stock PEFT."""
    for module in model.modules():
        _watched.pop(module, None)
        if isinstance(module, Fused):
            del module.fused_state
            change_class(module, module.stock)
