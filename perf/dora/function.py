"""One DoRA layer, forward and backward, on any back end. With z = x·Wᵀ + s·(x·Aᵀ)·Bᵀ:

    y = g ⊙ z(x) + bias
    y = (g − 1) ⊙ z(d) + bias + s·(d·Aᵀ)·Bᵀ + x·Wᵀ        with dropout, d = dropout(x)

In both directions the small terms come first and the base product is accumulated onto them: no further
full-size tensor exists, and the large term is rounded only once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear

from perf.dora.norm import Prepared
from perf.dora.torch_backend import TorchBackend, sum_dtype


class Frozen(NamedTuple):
    """The base weight as it is stored, and how to get [out, in] from that if it is quantised."""

    stored: Tensor
    unpack: Callable[[Tensor], Tensor] | None = None

    def dense(self) -> Tensor:
        return self.stored if self.unpack is None else self.unpack(self.stored)


class LayerCall(NamedTuple):
    """What a call needs beside the tensors that get gradients.

    The base products run in the dtype of `weight`, and the adapter's in that of `prepared.a`, which is the
    same or wider.
    """

    backend: TorchBackend
    frozen: Frozen
    weight: Tensor
    prepared: Prepared
    scaling: float
    output_dtype: torch.dtype


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def forward(
    x: Tensor, dropped: Tensor | None, bias: Tensor | None, call: LayerCall, keep_z: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """y, and for the backward pass the adapter's hidden state and z. Unless z is kept, y overwrites it."""
    backend, _, weight, (a, b, _, gain), scaling, dtype = call
    # Allocated in its final shape: autograd forbids in-place changes to a view that a Function returns.
    y = x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype)
    out, x = _rows(y), _rows(x)
    seen = x.to(a.dtype) if dropped is None else _rows(dropped)
    hidden = backend.product(seen, a.T)
    z = out if dropped is None and not keep_z and dtype == a.dtype else torch.empty_like(out, dtype=a.dtype)
    backend.addmm_(z, hidden, b.T, beta=0.0, alpha=scaling)

    if dropped is None:
        backend.compose(backend.add_product_(z, x, weight.T), gain, bias, out)
    else:
        low_rank, z = z, backend.add_product_(z.clone(), seen, weight.T.to(a.dtype))
        backend.add_product_(backend.compose(z, gain - 1, bias, out).add_(low_rank), x, weight.T)
    return y, hidden, z


def decode(x: Tensor, bias: Tensor | None, call: LayerCall) -> Tensor:
    """The forward pass for a few tokens, where operations cost more than their memory traffic."""
    a, b, _, gain = call.prepared
    z = linear(linear(cast(x, a.dtype), a), b)
    z = torch.add(linear(x, call.weight), z, alpha=call.scaling)
    return cast(z.mul_(gain) if bias is None else torch.addcmul(bias, z, gain), call.output_dtype)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`to` takes microseconds even when it has nothing to do."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


class FusedDora(torch.autograd.Function):
    """`a`, `b` and `magnitude` are passed only to receive gradients; their values come from `call`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        dropped: Tensor | None,
        bias: Tensor | None,
        a: Tensor,
        b: Tensor,
        magnitude: Tensor,
        call: LayerCall,
    ) -> Tensor:
        y, hidden, z = forward(x, dropped, bias, call, keep_z=True)
        # The stored weight is saved: casting or dequantising it again is cheaper than keeping that copy.
        ctx.save_for_backward(
            x if dropped is None else dropped, call.frozen.stored, hidden, z, *call.prepared
        )
        ctx.backend, ctx.scaling, ctx.unpack = call.backend, call.scaling, call.frozen.unpack
        ctx.base_dtype, ctx.has_dropout = x.dtype, dropped is not None
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        seen, stored, hidden, z, a, b, norms, gain = ctx.saved_tensors
        backend, scaling, base_dtype = ctx.backend, ctx.scaling, ctx.base_dtype
        needs_x, needs_dropped, needs_bias, needs_a, needs_b, needs_magnitude, _ = ctx.needs_input_grad
        dy = dy.reshape(z.shape)
        dx = ddropped = da = db = None

        with torch.autocast(dy.device.type, enabled=False):
            dz, dgain = backend.compose_backward(dy, z, gain - 1 if ctx.has_dropout else gain)
            dlow_rank = (dz + dy).to(dz.dtype) if ctx.has_dropout else dz
            if needs_b:
                db = backend.product(dlow_rank.T, hidden, scaling)
            dhidden = backend.product(dlow_rank, b, scaling)
            if needs_a:
                da = backend.product(dhidden.T, _rows(seen).to(a.dtype))
            if needs_x or needs_dropped:
                weight = Frozen(stored, ctx.unpack).dense().to(base_dtype)
                dtype = a.dtype if ctx.has_dropout else base_dtype
                dx = backend.add_product_(backend.product(dhidden, a), dz.to(dtype), weight.to(dtype))
                dx = dx.view(seen.shape)
                if ctx.has_dropout:
                    ddropped, dx = dx, backend.product(dy.to(base_dtype), weight).view(seen.shape)
        dbias = dy.sum(0, dtype=sum_dtype(dy.dtype)) if needs_bias else None
        return dx, ddropped, dbias, da, db, dgain / norms if needs_magnitude else None, None
