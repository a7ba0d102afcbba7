"""All that a layer derives from its weights alone, and `reuse_norms` can therefore keep."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from perf.dora.ops.torch_backend import TorchBackend
from perf.dora.profiling import NORM_SPAN, span


@dataclass
class Prepared:
    a: Tensor  # A and B in the dtype of the adapter's products
    b: Tensor
    norms: Tensor
    gain: Tensor  # magnitude / norms
    scaling: float

    @cached_property
    def scaled_b(self) -> Tensor:
        """g ⊙ sB, which spares each decoded token an operation."""
        return (self.b * (self.scaling * self.gain[:, None])).to(self.b.dtype)


def row_norms(backend: TorchBackend, weight: Tensor, a: Tensor, b: Tensor, scaling: float) -> Tensor:
    """The norm of each row of W + sBA, without forming it."""
    return norms_from(*backend.norm_terms(weight, a, b, scaling))


def norms_from(squares: Tensor, added: Tensor) -> Tensor:
    # Where sBA cancels W the sum is rounding noise, and may be negative.
    floor = squares * torch.finfo(squares.dtype).eps
    norms = torch.maximum(squares + added, floor).sqrt_()
    # A zero row has no direction; dividing by infinity gives it a gain and gradients of zero.
    return norms.masked_fill_(norms == 0, torch.inf)


@torch.no_grad()
def prepare(
    backend: TorchBackend,
    weight: Tensor,
    a: Tensor,
    b: Tensor,
    magnitude: Tensor,
    scaling: float,
    dtype: torch.dtype,
) -> Prepared:
    """A convolution's A, B and magnitude may come in their own shapes."""
    with span(NORM_SPAN), torch.autocast(weight.device.type, enabled=False):
        a, b = a.detach().flatten(1).to(dtype), b.detach().flatten(1).to(dtype)
        norms = row_norms(backend, weight, a, b, scaling)
        if magnitude.dtype.itemsize < norms.dtype.itemsize:
            # Rounded as the magnitude was when it started as this norm, so that a fresh gain is exactly 1.
            norms = norms.to(magnitude.dtype).to(norms.dtype)
        return Prepared(a, b, norms, magnitude.flatten().to(norms.dtype) / norms, scaling)
