"""One DoRA linear layer, forward and backward, on any back end. With d = dropout(x):

    y = g ⊙ z + bias                                   z = x·Wᵀ + s·(d·Aᵀ)·Bᵀ     "adapter", or no dropout
    y = (g − 1) ⊙ z + bias + (d·Aᵀ)·(g ⊙ sB)ᵀ + x·Wᵀ    z = d·Wᵀ                   "peft"

In both directions the small terms come first and the base product is accumulated onto them: no further
full-size tensor exists, and the large term is rounded only once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from perf.dora.ops.dropout import Dropout
from perf.dora.ops.norm import Prepared
from perf.dora.ops.torch_backend import TorchBackend, cast, sum_dtype


class Frozen(NamedTuple):
    """The base weight as it is stored, and how to get [out, in] from that."""

    stored: Tensor
    unpack: Callable[[Tensor], Tensor] | None = None
    multiply: Callable[[Tensor], Tensor] | None = None  # x·Wᵀ straight from a quantised weight

    def dense(self, dtype: torch.dtype) -> Tensor:
        return cast(self.stored if self.unpack is None else self.unpack(self.stored), dtype)


class LayerCall(NamedTuple):
    """The base products run in the dtype of x, and the adapter's in that of `a`: the same, or wider."""

    backend: TorchBackend
    a: Tensor
    b: Tensor
    gain: Tensor
    scaling: float
    dropout: Dropout | None
    output_dtype: torch.dtype

    @property
    def drops_from_base(self) -> bool:
        return self.dropout is not None and self.dropout.formula == "peft"

    @property
    def dropout_scale(self) -> float:
        return 1.0 if self.dropout is None else self.dropout.scale

    def dropped(self, x: Tensor, gradient: Tensor | None = None) -> Tensor:
        """The adapter's input, unscaled. The same elements of `gradient` are zeroed in place."""
        if self.dropout is not None:
            x = self.backend.drop(self.dropout.mask, self.dropout.p, x, gradient)
        return cast(x, self.a.dtype)

    def gained_b(self) -> Tensor:
        return torch.mul(self.b, self.gain[:, None], out=torch.empty_like(self.b))

    def gain_of_z(self) -> Tensor:
        return (self.gain - 1).mul_(self.dropout_scale) if self.drops_from_base else self.gain


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, call: LayerCall, keep_z: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    """y, and for the backward pass the adapter's hidden state and z. Unless z is kept, y overwrites it."""
    backend, a, scaling = call.backend, call.a, call.scaling * call.dropout_scale
    # Allocated in its final shape: autograd forbids in-place changes to a view that a Function returns.
    y = x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=call.output_dtype)
    out, x = _rows(y), _rows(x)
    dropped = call.dropped(x)
    hidden = backend.product(dropped, a.T)
    z = out if not keep_z and y.dtype == a.dtype else torch.empty_like(out, dtype=a.dtype)

    if call.drops_from_base:
        backend.addmm_(z, dropped, cast(weight, a.dtype).T, beta=0.0, alpha=1.0)
        backend.compose(z, call.gain_of_z(), bias, out)
        backend.add_product_(out, hidden, call.gained_b().T, scaling)
        backend.add_product_(out, x, weight.T)
    else:
        backend.addmm_(z, hidden, call.b.T, beta=0.0, alpha=scaling)
        backend.compose(backend.add_product_(z, x, weight.T), call.gain, bias, out)
    return y, hidden, z


def backward(
    dy: Tensor, x: Tensor, weight: Tensor | None, hidden: Tensor, z: Tensor, call: LayerCall
) -> tuple[Tensor | None, Tensor, Tensor, Tensor]:
    """The gradients of x, A, B and the gain. Without `weight`, that of x is not wanted."""
    backend, a, scaling = call.backend, call.a, call.scaling * call.dropout_scale
    dy = dy.reshape(z.shape)
    dz, dgain = backend.compose_backward(dy, z, call.gain_of_z())
    if call.drops_from_base:
        dlow_rank = cast(dy, a.dtype)
        dgained_b = backend.product(dlow_rank.T, hidden, scaling).to(dgain.dtype)
        dgain = torch.add((dgained_b * call.b).sum(1), dgain, alpha=call.dropout_scale)
        db = dgained_b.mul_(call.gain[:, None])
        dhidden = backend.product(dlow_rank, call.gained_b(), scaling)
    else:
        db = backend.product(dz.T, hidden, scaling)
        dhidden = backend.product(dz, call.b, scaling)
    if weight is None:
        return None, backend.product(dhidden.T, call.dropped(_rows(x))), db, dgain

    dx = backend.product(dhidden, a)
    if call.drops_from_base:
        backend.add_product_(dx, dz, cast(weight, a.dtype))
    da = backend.product(dhidden.T, call.dropped(_rows(x), dx))
    backend.add_product_(dx, cast(dy if call.drops_from_base else dz, weight.dtype), weight)
    return dx.view(x.shape), da, db, dgain


def bias_gradient(dy: Tensor) -> Tensor:
    return _rows(dy).sum(0, dtype=sum_dtype(dy.dtype))


def decode(x: Tensor, frozen: Frozen, bias: Tensor | None, prepared: Prepared) -> Tensor:
    """The forward pass for a few tokens, where operations cost more than their memory traffic."""
    a = prepared.a
    base = frozen.multiply(x) if frozen.multiply else linear(x, frozen.dense(x.dtype))
    rest = linear(
        linear(cast(x, a.dtype), a), prepared.scaled_b, None if bias is None else cast(bias, a.dtype)
    )
    return rest.addcmul_(base, prepared.gain)


class FusedDora(torch.autograd.Function):
    """`a`, `b` and `magnitude` are passed only to receive gradients; their values come from `call`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        a: Tensor,
        b: Tensor,
        magnitude: Tensor,
        call: LayerCall,
        frozen: Frozen,
        weight: Tensor,
        norms: Tensor,
    ) -> Tensor:
        y, hidden, z = forward(x, weight, bias, call)
        mask, *ctx.dropout = call.dropout or (None,)
        # The stored weight is saved: casting or dequantising it again is cheaper than keeping that copy.
        ctx.save_for_backward(x, frozen.stored, hidden, z, call.a, call.b, call.gain, norms, mask)
        ctx.backend, ctx.scaling, ctx.unpack = call.backend, call.scaling, frozen.unpack
        ctx.parameters = bias, a, b, magnitude
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, stored, hidden, z, a, b, gain, norms, mask = ctx.saved_tensors
        dropout = None if mask is None else Dropout(mask, *ctx.dropout)
        call = LayerCall(ctx.backend, a, b, gain, ctx.scaling, dropout, dy.dtype)
        needs_x, needs_bias, *_ = ctx.needs_input_grad
        frozen, unused = Frozen(stored, ctx.unpack), (None,) * 4

        dx: Tensor | None
        if torch.is_grad_enabled() or transforms_active() or _is_batched(dy):
            with torch.autocast(dy.device.type, enabled=False):
                dx, da, db, dgain = _backward_under_autograd(dy, x, frozen, norms, ctx.parameters[1:], call)
        else:
            dx, da, db, dgain = backward(dy, x, frozen.dense(x.dtype) if needs_x else None, hidden, z, call)
        return dx, bias_gradient(dy) if needs_bias else None, da, db, dgain / norms, *unused


_is_batched = torch._C._functorch.is_legacy_batchedtensor


def transforms_active() -> bool:
    """torch.func's transforms and forward-mode differentiation see only into plain operations."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def _backward_under_autograd(
    dy: Tensor, x: Tensor, frozen: Frozen, norms: Tensor, parameters: tuple[Tensor, ...], call: LayerCall
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`backward` in plain operations, for a gradient that is itself differentiated, or batched."""
    # Zeros that tie the values of the forward pass to the parameters which they came from.
    to_a, to_b, to_magnitude = (parameter - parameter.detach() for parameter in parameters)
    dtype, weight = call.a.dtype, frozen.dense(x.dtype).to(call.a.dtype)
    a, b, gain = call.a + to_a.to(dtype), call.b + to_b.to(dtype), call.gain + to_magnitude / norms
    rows, dy = _rows(x).to(dtype), _rows(dy)
    kept = call.dropped(torch.ones_like(rows)) * call.dropout_scale

    dropped = rows * kept
    hidden = call.scaling * linear(dropped, a)
    z = linear(dropped if call.drops_from_base else rows, weight) + linear(hidden, b)
    dz = (dy * gain).to(dtype)
    dhidden = call.scaling * dz @ b
    if call.drops_from_base:
        dx = dy.to(dtype) @ weight + kept * (dhidden @ a + (dy * (gain - 1)).to(dtype) @ weight)
    else:
        dx = dz @ weight + kept * (dhidden @ a)
    return dx.reshape(x.shape), dhidden.T @ dropped, dz.T @ hidden, (dy.to(gain.dtype) * z).sum(0)
