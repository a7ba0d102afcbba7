"""Keeping norms and casts between calls, on the caller's word that weights do not change.

No property of a tensor can validate such a cache: fused optimizers, `.data` writes and PEFT's merge all
change values without touching `_version` or `data_ptr()`. So nothing is kept outside a window.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from perf.dora.norm import Prepared

# Kept beside the layers, not on them, so that a copy or pickle made inside a window carries no cache away.
_windows: dict[nn.Module, dict[Hashable, Prepared]] = {}


@contextmanager
def reuse_norms(model: nn.Module) -> Iterator[None]:
    """Compute each fused layer's norm once for the whole block, such as an accumulation window or `generate`.

    The caller promises that no weight changes inside. An optimizer step is noticed all the same, and drops
    what was kept. Windows may nest; layers that are not fused are unaffected.
    """
    opened = [module for module in model.modules() if hasattr(module, "lora_A") and module not in _windows]

    def forget(*_: object) -> None:
        for module in opened:
            _windows[module].clear()

    _windows.update((module, {}) for module in opened)
    try:
        with register_optimizer_step_post_hook(forget):
            yield
    finally:
        for module in opened:
            del _windows[module]


def reused(layer: nn.Module, key: Hashable, compute: Callable[[], Prepared]) -> Prepared:
    window = _windows.get(layer)
    if window is None:
        return compute()
    if key not in window:
        window[key] = compute()
    return window[key]
