"""Keeping norms and casts between calls. Outside `reuse_norms` nothing is kept."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from torch import nn

from perf.dora.layers.base import Fused
from perf.dora.passes import owners
from perf.dora.state import LayerState
from perf.dora.window import Window


def reuse_norms(model: nn.Module) -> AbstractContextManager[None]:
    """Compute each fused layer's norm once for as long as its weights stay the same.

    That pays over an accumulation window, a training loop or `generate`. Each forward pass notices any change
    to an adapter. These blocks may nest, and layers that are not fused are unaffected.
    """
    return reuse_norms_while(model, lambda: True)


@contextmanager
def reuse_norms_while(model: nn.Module, is_open: Callable[[], bool]) -> Iterator[None]:
    """For a caller that may never get to leave the block."""
    found: dict[LayerState, Window] = {}
    _find_windows(model, None, None, defaultdict(lambda: Window(is_open)), found)
    if not found:
        warnings.warn(
            "No layer of this model is fused, so no norm is reused. Call fuse(model) first, or give the "
            "Trainer a FuseCallback.",
            stacklevel=3,
        )
    own = [state for state in found if state.window is None]
    for state in own:
        state.window = found[state]
    try:
        yield
    finally:
        for state in own:
            state.window = None
            found[state].kept.clear()


def is_fused(model: nn.Module) -> bool:
    return any(isinstance(module, Fused) for module in model.modules())


def _find_windows(
    module: nn.Module,
    shard: nn.Module | None,
    outer: LayerState | None,
    windows: dict[object, Window],
    found: dict[LayerState, Window],
) -> None:
    """Each stack gets a window, and so does each `outer` layer or block that is in none."""
    owners.adopt(module)
    if hasattr(type(module), "unshard"):  # FSDP2's, whose weights can be read only while it runs
        shard = module
    if (state := vars(module).get("fused_state")) and state not in found:
        outer = outer or state
        found[state] = windows[state.stack or outer, shard]
        if isinstance(module, Fused):
            found[state].layers.append(module)
    if not isinstance(module, Fused):
        for child in module._modules.values():
            if child is not None:
                _find_windows(child, shard, outer, windows, found)
