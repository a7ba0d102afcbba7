"""Keeping norms and casts between calls, on the caller's word that weights do not change.

No property of a tensor can validate such a cache: fused optimizers, `.data` writes and PEFT's merge all
change values without touching `_version` or `data_ptr()`. So nothing is kept outside a window.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from perf.dora.norm import Prepared


class _Window(NamedTuple):
    is_open: Callable[[], bool]
    kept: dict[Hashable, Prepared]


# Kept beside the layers, not on them, so that a copy or pickle made inside a window carries no cache away.
_windows: dict[nn.Module, _Window] = {}


def reuse_norms(model: nn.Module) -> AbstractContextManager[None]:
    """Compute each fused layer's norm once for the whole block, such as an accumulation window or `generate`.

    The caller promises that no weight changes inside. An optimizer step is noticed all the same, and drops
    what was kept. Windows may nest; layers that are not fused are unaffected.
    """
    return window(model, is_open=lambda: True)


@contextmanager
def window(model: nn.Module, is_open: Callable[[], bool]) -> Iterator[None]:
    """`is_open` is for a caller that cannot be sure to leave the block."""
    layers = [module for module in model.modules() if hasattr(module, "lora_A")]
    opened = {layer: _Window(is_open, {}) for layer in layers if _open_window(layer) is None}

    def forget(*_: object) -> None:
        for own in opened.values():
            own.kept.clear()

    _windows.update(opened)
    try:
        with register_optimizer_step_post_hook(forget):
            yield
    finally:
        for layer, own in opened.items():
            if _windows.get(layer) is own:
                del _windows[layer]


def _open_window(layer: nn.Module) -> _Window | None:
    found = _windows.get(layer)
    if found is None or found.is_open():
        return found
    _windows.pop(layer).kept.clear()
    return None


def reused(layer: nn.Module, key: Hashable, compute: Callable[[], Prepared]) -> Prepared:
    if (found := _open_window(layer)) is None:
        return compute()
    if key not in found.kept:
        found.kept[key] = compute()
    return found.kept[key]
