"""Turning the fast path on and off in a PEFT model."""

import warnings
from collections.abc import Container
from functools import partial
from weakref import WeakSet, ref

from torch import nn

from perf.dora import generation
from perf.dora.blocks.fused import FusedBlock, fuse_block, is_candidate, unfuse_block
from perf.dora.hooks import change_class
from perf.dora.layers import fused_class
from perf.dora.layers.base import Fused
from perf.dora.passes import owners
from perf.dora.report import FuseReport, adapted_layers, foresee
from perf.dora.state import LayerState
from perf.options import BackendChoice, Formula, Options, Recompute

NO_ADAPTER = "The model has no DoRA or LoRA layer to fuse. Build it with a LoraConfig."


def fuse(
    model: nn.Module,
    *,
    backend: BackendChoice = "auto",
    dropout: Formula = "peft",
    blocks: bool = True,
    skip_padding: bool = False,
    recompute: Recompute = "always",
) -> FuseReport:
    """Fuse the model's DoRA or LoRA layers, in place. Parameters and state dict stay as they are.

    Gated MLPs run as one unit, and so do layers that read one input, unless `blocks=False`. Each layer and
    block follows later changes, so one that is skipped now takes the fast path once its reason is gone, and
    the reverse. `backend="torch"` rules out the Triton kernels and widened CPU products.

    `dropout="peft"` keeps PEFT's formula and random stream. `"adapter"` drops only the adapter's inputs, as
    torchtune and axolotl do: the same in expectation, with half of DoRA's large matrix products.

    `skip_padding` leaves out the positions that the attention mask calls padding, once a backward pass has
    shown that they do not matter. `recompute="auto"` checkpoints only as many layers as memory needs.
    """
    options = Options(backend, dropout, blocks, skip_padding, recompute)
    if not adapted_layers(model):
        raise ValueError(NO_ADAPTER)
    _fuse(model, options, leave=())

    report = foresee(model)
    if not report.fused:
        warnings.warn(str(report), stacklevel=2)
    return report


def _fuse(model: nn.Module, options: Options, leave: Container[nn.Module]) -> None:
    owners.detach(model)
    layers = [module for module in model.modules() if isinstance(module, Fused) or fused_class(module)]
    # Weakly, or every layer would keep the whole model alive.
    on_new_adapter = partial(_fuse_new_layers, ref(model), WeakSet(layers))
    for layer in layers:
        if new_class := fused_class(layer):
            if layer in leave:
                continue
            change_class(layer, new_class)
            vars(layer)["fused_state"] = LayerState(options)
        state = vars(layer)["fused_state"]
        state.options, state.plan, state.on_new_adapter = options, None, on_new_adapter
    for module in model.modules():
        if options.blocks and is_candidate(module):
            fuse_block(module, options)
        elif isinstance(module, FusedBlock):
            unfuse_block(module)
    owners.attach(model, options)
    generation.attach(model)


def _fuse_new_layers(fused_model: ref[nn.Module], known: WeakSet[nn.Module], layer: Fused) -> None:
    """Every fused layer calls this, and the first acts. A known layer that is not fused was unfused."""
    if (model := fused_model()) is None:
        return
    if layer is next((module for module in model.modules() if isinstance(module, Fused)), None) and any(
        module not in known for module in model.modules() if fused_class(module)
    ):
        _fuse(model, layer.fused_state.options, leave=known)


def unfuse(model: nn.Module) -> None:
    """Return every fused layer and block to stock PEFT."""
    owners.detach(model)
    generation.detach(model)
    for module in model.modules():
        if isinstance(module, FusedBlock):
            unfuse_block(module)
        elif isinstance(module, Fused):
            del module.fused_state
            vars(module).pop("together", None)
            change_class(module, module.stock)
