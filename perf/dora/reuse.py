"""Keeping norms and casts between calls, on the caller's word that weights do not change.

No property of a tensor can validate such a cache: fused optimizers, `.data` writes and PEFT's merge all
change values without touching `_version` or `data_ptr()`. So nothing is kept outside a window.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from perf.dora.layers.base import Fused
from perf.dora.state import LayerState, Window


def reuse_norms(model: nn.Module) -> AbstractContextManager[None]:
    """Compute each fused layer's norm once for the whole block, such as an accumulation window or `generate`.

    The caller promises not to write to a weight's `.data` inside. Optimizer steps, and weights that are
    loaded or replaced, are noticed. Windows may nest; layers that are not fused are unaffected.
    """
    return window(model, is_open=lambda: True)


@contextmanager
def window(model: nn.Module, is_open: Callable[[], bool]) -> Iterator[None]:
    """`is_open` is for a caller that cannot be sure to leave the block."""
    states = _states(model)
    if not states:
        warnings.warn(
            "No layer of this model is fused, so no norm is reused. Call fuse(model) first, or give the "
            "Trainer a FuseCallback.",
            stacklevel=3,
        )
    own = Window(is_open)

    def begin_step(optimizer: Optimizer, *_: object) -> None:
        own.stepping.add(id(optimizer))
        own.kept.clear()

    def end_step(optimizer: Optimizer, *_: object) -> None:
        own.stepping.discard(id(optimizer))
        own.kept.clear()

    for state in states:
        if state.window is None or not state.window.is_open():
            state.window = own
    try:
        with register_optimizer_step_pre_hook(begin_step), register_optimizer_step_post_hook(end_step):
            yield
    finally:
        own.kept.clear()
        for state in states:
            if state.window is own:
                state.window = None


def _states(model: nn.Module) -> list[LayerState]:
    """Of its fused layers and blocks. This runs every step, and most modules lie inside those layers."""
    states, waiting = [], [model]
    while waiting:
        if state := vars(module := waiting.pop()).get("fused_state"):
            states.append(state)
        if not isinstance(module, Fused):
            waiting += [child for child in module._modules.values() if child is not None]
    return states
