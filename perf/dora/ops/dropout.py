"""Which inputs a call drops. Masks only zero: their scale, 1 / (1 − p), rides on a matrix product."""

from typing import NamedTuple

import torch
from torch import Tensor

from perf.dora.ops.torch_backend import MASK_LEVELS, TorchBackend


class Dropout(NamedTuple):
    p: float
    formula: str
    dtype: torch.dtype  # of the input that PEFT would drop from

    @property
    def scale(self) -> float:
        return 1 / (1 - self.p) if self.p < 1 else 0.0


def dropout_for(p: float, formula: str, dtype: torch.dtype) -> Dropout | None:
    if not p:
        return None
    if formula == "adapter":
        p = max(1, round(p * MASK_LEVELS)) / MASK_LEVELS
    return Dropout(p, formula, dtype)


def draw(
    backend: TorchBackend, dropout: Dropout | None, x: Tensor, layers: int, width: int | None = None
) -> list[Tensor]:
    """The masks of `layers` that read x: PEFT's own for each, or under "adapter" one that they share.

    A mask is True where an input is kept, or is a seed from which the back end draws that again. `width`
    stands for an input that does not exist yet, with x's tokens.
    """
    if dropout is None:
        return []
    p, formula, dtype = dropout
    shape = x.shape if width is None else (*x.shape[:-1], width)
    if formula == "adapter":
        return [backend.draw_mask(shape, x.device, p)]
    # PEFT's mask depends on the input's layout, and on CUDA on its dtype, but never on its values.
    if width:
        like = x.new_empty(shape, dtype=dtype)
    else:
        like = x.detach() if x.dtype is dtype else torch.empty_like(x, dtype=dtype)
    return [_pefts_mask(like, p) for _ in range(layers)]


def _pefts_mask(like: Tensor, p: float) -> Tensor:
    """The same random numbers as nn.Dropout takes, without its casts and products where that is known."""
    if p < 1 and like.is_cpu:
        return torch.empty_like(like, dtype=torch.bool).bernoulli_(1 - p)
    if p < 1 and like.is_cuda:
        return torch.native_dropout(like, p, True)[1]
    return torch.dropout(torch.ones_like(like), p, True) != 0
