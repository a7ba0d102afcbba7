"""All that layers derive from their weights alone, and `reuse_norms` can therefore keep."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from perf.dora.ops.torch_backend import TorchBackend, cast, joined
from perf.dora.profiling import NORM_SPAN, span


@dataclass
class Gains:
    """Of the layers that read one input. Their rows are joined, so that one operation serves them all."""

    norms: Tensor
    joined: Tensor  # magnitude / norms
    each: Sequence[Tensor]  # its part for each layer

    @cached_property
    def beyond_one(self) -> Sequence[Tensor]:
        """Each layer's g − 1, for PEFT's dropout formula."""
        return (self.joined - 1).split_with_sizes([len(part) for part in self.each])

    @cached_property
    def columns(self) -> Sequence[Tensor]:
        return [part[:, None] for part in self.each]


def row_norms(
    backend: TorchBackend,
    weights: Sequence[Tensor],
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    scalings: Sequence[float],
) -> Tensor:
    """The norm of each row of each W + sBA, without storing it."""
    norms = joined(list(map(backend.squared_norms, weights, a, b, scalings))).sqrt_()
    # A zero row has no direction; dividing by infinity gives it a gain and gradients of zero.
    return torch.threshold_(norms, 0.0, torch.inf)


@torch.no_grad()
def gains(
    backend: TorchBackend,
    weights: Sequence[Tensor],
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    magnitudes: Sequence[Tensor],
    scalings: Sequence[float],
) -> Gains:
    """A and B are in the dtype of the adapter's products."""
    with span(NORM_SPAN):
        norms, magnitude = row_norms(backend, weights, a, b, scalings), joined(magnitudes)
        if magnitude.dtype.itemsize < norms.dtype.itemsize:
            # Rounded as the magnitude was when it started as this norm, so that a fresh gain is exactly 1.
            norms = norms.to(magnitude.dtype).to(norms.dtype)
        gain = cast(magnitude, norms.dtype) / norms
        return Gains(norms, gain, gain.split_with_sizes([weight.shape[0] for weight in weights]))


@torch.no_grad()
def layer_gains(
    backend: TorchBackend,
    weight: Tensor,
    a: Tensor,
    b: Tensor,
    magnitude: Tensor,
    scaling: float,
    dtype: torch.dtype,
) -> Gains:
    """From one layer's parameters as they are stored. A convolution's come in their own shapes."""
    a, b = cast(a.flatten(1), dtype), cast(b.flatten(1), dtype)
    return gains(backend, [weight], [a], [b], [magnitude.flatten()], [scaling])
