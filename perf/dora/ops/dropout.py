"""Which inputs a call drops. Masks only zero: their scale, 1 / (1 − p), rides on a matrix product."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from perf.dora.ops.torch_backend import MASK_LEVELS, TorchBackend

# "peft" drops inputs of the base weight's rescaled share too; "adapter" drops only the adapter's.
Formula = Literal["peft", "adapter"]


class Dropout(NamedTuple):
    mask: Tensor  # True where an input is kept, or a seed from which the back end draws that again
    p: float
    formula: str

    @property
    def scale(self) -> float:
        return 1 / (1 - self.p) if self.p < 1 else 0.0


def draw(backend: TorchBackend | None, x: Tensor, p: float, formula: Formula, dtype: torch.dtype) -> Dropout:
    """`dtype` is that of the input which PEFT would drop from. Under torch.compile there is no back end."""
    if formula == "peft":
        return Dropout(_pefts_mask(x.detach(), p, dtype, eager=backend is not None), p, formula)
    p = max(1, round(p * MASK_LEVELS)) / MASK_LEVELS
    mask = backend.draw_mask(x, p) if backend else torch.rand(x.shape, device=x.device) >= p
    return Dropout(mask, p, formula)


def _pefts_mask(x: Tensor, p: float, dtype: torch.dtype, eager: bool) -> Tensor:
    """The same random numbers as nn.Dropout takes, without its casts and products where that is known."""
    if eager and p < 1 and x.is_cpu:
        return torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    if eager and p < 1 and x.is_cuda:  # the mask depends on the input's dtype and layout, not on its values
        return torch.native_dropout(x if x.dtype == dtype else torch.empty_like(x, dtype=dtype), p, True)[1]
    return torch.dropout(torch.ones_like(x, dtype=dtype), p, True) != 0
