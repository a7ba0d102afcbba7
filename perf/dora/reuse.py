"""Keeping norms and casts between calls. Outside `reuse_norms` nothing is kept."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from perf.dora.layers.base import Fused
from perf.dora.state import LayerState
from perf.dora.window import Window


@contextmanager
def reuse_norms(model: nn.Module) -> Iterator[None]:
    """Compute each fused layer's norm once for as long as its weights stay the same.

    That pays over an accumulation window, a training loop or `generate`. Each forward pass notices any change
    to an adapter. These blocks may nest, and layers that are not fused are unaffected.
    """
    found: dict[LayerState, Window] = {}
    for each in model if isinstance(model, nn.ModuleList) else [model]:  # a list is not called as one
        _find_stacks(each, None, None, found)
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


def _find_stacks(
    module: nn.Module, window: Window | None, place: int | None, found: dict[LayerState, Window]
) -> None:
    """Each outermost list of modules gets a window, and so does each layer or block that is in none."""
    state = vars(module).get("fused_state")
    is_stack = place is None and isinstance(module, nn.ModuleList | nn.Sequential)
    # FSDP2 gives a module this method. Its weights can be read only while it runs.
    if is_stack or hasattr(type(module), "unshard") or (state and window is None):
        window = Window()
    if state and window and state not in found:
        found[state], window.places[state] = window, place or 0
    if isinstance(module, Fused) and window:
        window.layers.append(module)
        return
    for index, child in enumerate(module._modules.values()):
        if child is not None:
            _find_stacks(child, window, index if is_stack else place, found)
