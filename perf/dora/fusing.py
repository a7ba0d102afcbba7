"""Turning the fast path on and off in a PEFT model."""

import warnings
from functools import cache
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from perf.dora.blocks.fused import FusedBlock, fuse_block, is_candidate, unfuse_block
from perf.dora.layers import fused_class
from perf.dora.layers.base import Fused
from perf.dora.layers.hooks import change_class
from perf.dora.ops.dropout import Formula
from perf.dora.ops.spare import SpareMemory
from perf.dora.report import FuseReport, adapted_layers, foresee
from perf.dora.state import BackendChoice, LayerState, Options

NO_ADAPTER = "The model has no DoRA or LoRA layer to fuse. Build it with a LoraConfig."

# Every module of a fused model, since an adapter that is added later may put a new layer into any of them.
_watched: WeakKeyDictionary[nn.Module, tuple[Options, SpareMemory]] = WeakKeyDictionary()
# What has been seen of a model's memory stays true when it is fused again.
_spare_memory: WeakKeyDictionary[nn.Module, SpareMemory] = WeakKeyDictionary()


def fuse(
    model: nn.Module, *, backend: BackendChoice = "auto", dropout: Formula = "peft", blocks: bool = True
) -> FuseReport:
    """Fuse the model's DoRA or LoRA layers, in place. Parameters and state dict stay as they are.

    Gated MLPs run as one unit, and so do layers that read one input, unless `blocks=False`. Each layer and
    block follows later changes, so one that is skipped now takes the fast path once its reason is gone, and
    the reverse. `backend="torch"` rules out the Triton kernels and widened CPU products.

    `dropout="peft"` keeps PEFT's formula and random stream. `"adapter"` drops only the adapter's inputs, as
    torchtune and axolotl do: the same in expectation, with half of DoRA's large matrix products.
    """
    options = Options(backend, dropout, blocks)
    if not adapted_layers(model):
        raise ValueError(NO_ADAPTER)
    _watch_for_new_layers()
    spare = _spare_memory.setdefault(model, SpareMemory())
    spare.trained_bytes = sum(
        each.numel() * each.element_size() for each in model.parameters() if each.requires_grad
    )
    for module in model.modules():
        _watched[module] = options, spare
        _fuse_layer(module, options, spare)
    for module in model.modules():
        if blocks and is_candidate(module):
            fuse_block(module, options, spare)
        elif isinstance(module, FusedBlock):
            unfuse_block(module)

    report = foresee(model)
    if not report.fused:
        warnings.warn(str(report), stacklevel=2)
    return report


def _fuse_layer(layer: nn.Module, options: Options, spare: SpareMemory) -> None:
    if isinstance(layer, Fused):
        state = layer.fused_state
        state.options, state.spare, state.plan = options, spare, None
    elif new_class := fused_class(layer):
        change_class(layer, new_class)
        vars(layer)["fused_state"] = LayerState(options, spare)


@cache
def _watch_for_new_layers() -> None:
    def on_new_child(parent: nn.Module, _name: str, child: nn.Module | None) -> None:
        # Slicing a ModuleList comes here too, and torch.compile would then depend on every watched module.
        if torch.compiler.is_compiling():
            return
        if child is not None and not isinstance(child, Fused) and (found := _watched.get(parent)):
            _fuse_layer(child, *found)

    register_module_module_registration_hook(on_new_child)


def unfuse(model: nn.Module) -> None:
    """Return every fused layer and block to stock PEFT."""
    for module in model.modules():
        _watched.pop(module, None)
        if isinstance(module, FusedBlock):
            unfuse_block(module)
        elif isinstance(module, Fused):
            del module.fused_state
            vars(module).pop("together", None)
            change_class(module, module.stock)
