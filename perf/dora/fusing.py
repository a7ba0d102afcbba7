"""Turning the fast path on and off in a PEFT model."""

import warnings
from collections.abc import Container
from functools import partial
from weakref import WeakKeyDictionary, WeakSet, ref

from torch import nn

from perf.dora.blocks.fused import FusedBlock, fuse_block, is_candidate, unfuse_block
from perf.dora.layers import fused_class
from perf.dora.layers.base import Fused
from perf.dora.layers.hooks import change_class
from perf.dora.ops.dropout import Formula
from perf.dora.ops.spare import SpareMemory
from perf.dora.report import FuseReport, adapted_layers, foresee
from perf.dora.state import BackendChoice, LayerState, Options

NO_ADAPTER = "The model has no DoRA or LoRA layer to fuse. Build it with a LoraConfig."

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
    spare = _spare_memory.setdefault(model, SpareMemory())
    spare.trained_bytes = sum(
        each.numel() * each.element_size() for each in model.parameters() if each.requires_grad
    )
    _fuse(model, options, spare, leave=())

    report = foresee(model)
    if not report.fused:
        warnings.warn(str(report), stacklevel=2)
    return report


def _fuse(model: nn.Module, options: Options, spare: SpareMemory, leave: Container[nn.Module]) -> None:
    layers = [module for module in model.modules() if isinstance(module, Fused) or fused_class(module)]
    # Weakly, or every layer would keep the whole model alive.
    on_new_adapter = partial(_fuse_new_layers, ref(model), WeakSet(layers))
    for layer in layers:
        if new_class := fused_class(layer):
            if layer in leave:
                continue
            change_class(layer, new_class)
            vars(layer)["fused_state"] = LayerState(options, spare)
        state = vars(layer)["fused_state"]
        state.options, state.spare, state.plan, state.on_new_adapter = options, spare, None, on_new_adapter
    for module in model.modules():
        if options.blocks and is_candidate(module):
            fuse_block(module, options, spare)
        elif isinstance(module, FusedBlock):
            unfuse_block(module)


def _fuse_new_layers(fused_model: ref[nn.Module], known: WeakSet[nn.Module], layer: Fused) -> None:
    """Every fused layer calls this, and the first acts. A known layer that is not fused was unfused."""
    if (model := fused_model()) is None:
        return
    if layer is next((module for module in model.modules() if isinstance(module, Fused)), None) and any(
        module not in known for module in model.modules() if fused_class(module)
    ):
        _fuse(model, layer.fused_state.options, layer.fused_state.spare, leave=known)


def forget_spare_memory(model: nn.Module) -> None:
    """For the next `fuse`, after other work has run on the device."""
    _spare_memory.pop(model, None)


def unfuse(model: nn.Module) -> None:
    """Return every fused layer and block to stock PEFT."""
    for module in model.modules():
        if isinstance(module, FusedBlock):
            unfuse_block(module)
        elif isinstance(module, Fused):
            del module.fused_state
            vars(module).pop("together", None)
            change_class(module, module.stock)
