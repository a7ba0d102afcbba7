"""y = g ⊙ (x·Wᵀ + s·(x·Aᵀ)·Bᵀ) + bias, forward and backward, on any back end.

The base products run in the dtype of `base_weight`, and the adapter's in that of `prepared.a`, which is
the same or wider. In both directions the small low-rank product comes first and the base product is
accumulated onto it: no second full-size tensor exists, and the large term is rounded only once.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from perf.dora.norm import Prepared
from perf.dora.torch_backend import TorchBackend, sum_dtype


def _products(
    backend: TorchBackend, x: Tensor, base_weight: Tensor, prepared: Prepared, scaling: float
) -> tuple[Tensor, Tensor]:
    """x·Aᵀ, and the output before its gain."""
    hidden = backend.product(x.to(prepared.a.dtype), prepared.a.T)
    z = backend.product(hidden, prepared.b.T, scaling)
    return hidden, backend.add_product_(z, x.to(base_weight.dtype), base_weight.T)


def infer(
    backend: TorchBackend,
    x: Tensor,
    base_weight: Tensor,
    bias: Tensor | None,
    prepared: Prepared,
    scaling: float,
) -> Tensor:
    """The forward pass alone. Nothing needs z afterwards, so the output overwrites it."""
    _, z = _products(backend, x.reshape(-1, x.shape[-1]), base_weight, prepared, scaling)
    out = z if z.dtype == base_weight.dtype else torch.empty_like(z, dtype=base_weight.dtype)
    return backend.compose(z, prepared.gain, bias, out).view(*x.shape[:-1], z.shape[1])


class FusedDora(torch.autograd.Function):
    """`a`, `b` and `magnitude` are passed only to receive gradients; their values come from `prepared`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        a: Tensor,
        b: Tensor,
        magnitude: Tensor,
        weight: Tensor,
        base_weight: Tensor,
        prepared: Prepared,
        scaling: float,
        backend: TorchBackend,
    ) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        hidden, z = _products(backend, rows, base_weight, prepared, scaling)
        # The stored weight is saved, not autocast's copy of it: casting again is cheaper than keeping one.
        ctx.save_for_backward(rows, weight, hidden, z, *prepared)
        ctx.backend, ctx.scaling = backend, scaling
        # Allocated in its final shape: autograd forbids in-place changes to a view that a Function returns.
        y = base_weight.new_empty(*x.shape[:-1], z.shape[1])
        backend.compose(z, prepared.gain, bias, y.view(z.shape))
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, hidden, z, a, b, norms, gain = ctx.saved_tensors
        backend, scaling = ctx.backend, ctx.scaling
        needs_x, needs_bias, needs_a, needs_b, needs_magnitude = ctx.needs_input_grad[:5]
        input_shape = (*dy.shape[:-1], x.shape[1])
        dy = dy.reshape(z.shape)
        dx = dbias = da = db = None

        with torch.autocast(dy.device.type, enabled=False):
            dz, dgain = backend.compose_backward(dy, z, gain)
            if needs_bias:
                dbias = dy.sum(0, dtype=sum_dtype(dy.dtype))
            if needs_b:
                db = backend.product(dz.T, hidden, scaling)
            if needs_x or needs_a:
                dhidden = backend.product(dz, b, scaling)
            if needs_a:
                da = backend.product(dhidden.T, x.to(a.dtype))
            if needs_x:
                dx = backend.product(dhidden, a)
                dx = backend.add_product_(dx, dz.to(dy.dtype), weight.to(dy.dtype)).view(input_shape)
        dmagnitude = dgain / norms if needs_magnitude else None
        return dx, dbias, da, db, dmagnitude, None, None, None, None, None
