"""The operations that the autograd function is built from, in PyTorch."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perf.dora.ops.gate import Gate

# A CPU operation on mixed dtypes first copies its operands to fp32; blocks of this size stay in cache.
CACHE_BLOCK_ELEMENTS = 1 << 18
# Elsewhere launches cost more than traffic, and blocks only bound the size of temporaries.
DEVICE_BLOCK_ELEMENTS = 1 << 25
# Factoring adds two products with A·Aᵀ. Beyond this share of W·Aᵀ's work, forming B·A in blocks is cheaper.
MAX_GRAM_SHARE = 0.5
# The factored norm is a difference of terms. Where they are this many times its size, it loses digits.
MAX_CANCELLATION = 2
# Fewer rows of a transposed matrix would use only a part of each cache line that they load.
MIN_BLOCK_ROWS = 32
# Our own dropout masks take 16 random bits an element.
MASK_LEVELS = 1 << 16
SEEDS = 1 << 62


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`to` takes microseconds even when it has nothing to do."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def joined(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tuple(tensors))


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype for sums, norms and the gain, which stays near 1 where half precision is coarse."""
    return torch.promote_types(dtype, torch.float32)


def spans(length: int, step: int) -> Iterator[slice]:
    return (slice(start, start + step) for start in range(0, length, step))


def row_blocks(matrix: Tensor) -> Iterator[slice]:
    elements = CACHE_BLOCK_ELEMENTS if matrix.is_cpu else DEVICE_BLOCK_ELEMENTS
    return spans(matrix.shape[0], max(MIN_BLOCK_ROWS, elements // matrix.shape[1]))


def row_squares(weight: Tensor, dtype: torch.dtype) -> Tensor:
    norms = [torch.linalg.vector_norm(weight[rows], dim=1, dtype=dtype) for rows in row_blocks(weight)]
    return torch.cat(norms).square_()


@cache
def _unit_statistics(features: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """With a mean of 0 and a variance of 1, batch norm is `compose`.

    On a CPU it is the one operation that takes an fp32 gain beside half precision without copying.
    """
    return torch.zeros(features, dtype=dtype, device="cpu"), torch.ones(features, dtype=dtype, device="cpu")


def _statistics(gain: Tensor, mean: Tensor | None) -> tuple[Tensor, Tensor]:
    zeros, ones = _unit_statistics(len(gain), gain.dtype)
    return zeros if mean is None else cast(mean, gain.dtype), ones


def _suits_batch_norm(z: Tensor, other: Tensor) -> bool:
    return z.is_cpu and z.dtype == other.dtype and z.numel() > 0


def _compose_backward(dy: Tensor, z: Tensor, gain: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    if _suits_batch_norm(z, dy):
        statistics, wanted = _statistics(gain, bias), [True, True, False]
        return torch.ops.aten.native_batch_norm_backward.default(
            dy.contiguous(), z, gain, *statistics, None, None, False, 0.0, wanted
        )[:2]
    dz, dgain = torch.empty_like(z), torch.zeros_like(gain)
    for rows in row_blocks(z):
        block = dy[rows].to(gain.dtype)
        torch.mul(block, gain, out=dz[rows])
        dgain += (block * (z[rows] if bias is None else z[rows] - cast(bias, gain.dtype))).sum(0)
    return dz, dgain


class TorchBackend:
    """Works on any device. The other back ends replace some of its operations."""

    name = "torch"

    def addmm_(self, out: Tensor, left: Tensor, right: Tensor, *, beta: float, alpha: float) -> Tensor:
        """out = beta·out + alpha·left·right. Every matrix product of the function passes through here."""
        return out.addmm_(left, right, beta=beta, alpha=alpha)

    def product(self, left: Tensor, right: Tensor, alpha: float = 1.0) -> Tensor:
        return self.addmm_(left.new_empty(left.shape[0], right.shape[1]), left, right, beta=0.0, alpha=alpha)

    def biased_product_(
        self, out: Tensor, bias: Tensor | None, left: Tensor, right: Tensor, alpha: float
    ) -> Tensor:
        """out = bias + alpha·left·right."""
        if bias is None:
            return self.addmm_(out, left, right, beta=0.0, alpha=alpha)
        if bias.dtype is out.dtype:
            return torch.addmm(bias.detach(), left, right, alpha=alpha, out=out)
        return self.addmm_(out.copy_(bias), left, right, beta=1.0, alpha=alpha)

    def add_product_(self, out: Tensor, left: Tensor, right: Tensor, alpha: float = 1.0) -> Tensor:
        """out += alpha·left·right, where `out` may have another dtype than the operands."""
        if out.dtype == left.dtype:
            return self.addmm_(out, left, right, beta=1.0, alpha=alpha)
        return out.add_(self.product(left, right, alpha))

    def unpack_nf4(self, packed: Tensor, state: Any, dtype: torch.dtype) -> Tensor | None:
        """From bytes and bitsandbytes' QuantState. None leaves it to bitsandbytes."""
        return None

    def squared_norms(self, weight: Tensor, a: Tensor, b: Tensor, scaling: float) -> Tensor:
        """Of each row of W + sBA. Only a CPU can see, without a wait, whether factoring was accurate."""
        wide = sum_dtype(a.dtype)
        if weight.is_cpu and a.shape[0] * sum(weight.shape) <= MAX_GRAM_SHARE * weight.numel():
            squares = self.factored_squares(weight, a, b, scaling)
            terms = (cast(b, wide).square() * row_squares(a, wide)).sum(1).mul_(scaling**2)
            if not (terms > MAX_CANCELLATION * squares).any():
                return squares
        sums = []
        for rows in row_blocks(weight):
            adapted = cast(self.product(b[rows], a, scaling), wide).add_(weight[rows])
            sums.append(torch.linalg.vector_norm(adapted, dim=1))
        # Where sBA cancels W, what is left is rounding noise.
        return joined(sums).square_().clamp_min_(row_squares(weight, wide).mul_(torch.finfo(wide).eps))

    def factored_squares(self, weight: Tensor, a: Tensor, b: Tensor, scaling: float) -> Tensor:
        """ΣW² + s·Σ B ⊙ (2·W·Aᵀ + s·B·A·Aᵀ)."""
        mixed, wide = self._project(weight, a), sum_dtype(a.dtype)
        self.addmm_(mixed, b, self.product(a, a.T), beta=2.0, alpha=scaling)
        return row_squares(weight, wide).add_(mixed.to(wide).mul_(b).sum(1), alpha=scaling)

    def _project(self, weight: Tensor, a: Tensor) -> Tensor:
        if weight.dtype == a.dtype:
            return self.product(weight, a.T)
        return torch.cat([self.product(weight[rows].to(a.dtype), a.T) for rows in row_blocks(weight)])

    def compose(
        self, z: Tensor, gain: Tensor, bias: Tensor | None, out: Tensor, z_has_bias: bool = False
    ) -> Tensor:
        """out = gain ⊙ z + bias, rounded once. `out` may be `z`. The gain leaves a bias in z unscaled."""
        if bias is None and z.dtype is gain.dtype is out.dtype:
            return torch.mul(z, gain, out=out)
        if _suits_batch_norm(z, out):
            bias = None if bias is None else cast(bias, gain.dtype)
            outputs: Any = out, gain.new_empty(0), gain.new_empty(0)
            statistics = _statistics(gain, bias if z_has_bias else None)
            return torch.native_batch_norm(z, gain, bias, *statistics, False, 0.0, 0.0, out=outputs)[0]
        if bias is not None and z_has_bias:
            bias = torch.addcmul(bias, bias, gain, value=-1)
        for rows in row_blocks(z):
            if bias is None:
                torch.mul(z[rows], gain, out=out[rows])
            else:
                torch.addcmul(bias, z[rows], gain, out=out[rows])
        return out

    def compose_backward(
        self,
        dys: Sequence[Tensor],
        zs: Sequence[Tensor],
        gains: Sequence[Tensor],
        biases: Sequence[Tensor | None] = (),
    ) -> tuple[Sequence[Tensor], Tensor]:
        """For several layers, the gradient of each z and of their joined gains, from one pass over dy.

        `biases` are those that each z holds.
        """
        dzs, dgains = zip(*map(_compose_backward, dys, zs, gains, biases or [None] * len(zs)), strict=True)
        return dzs, joined(dgains)

    def activate(
        self, gate: Gate, zs: Sequence[Tensor], gain: Tensor | None, mask: Tensor | None, p: float, h: Tensor
    ) -> Tensor:
        """h = act(g₁ ⊙ z_gate) ⊙ (g₂ ⊙ z_up), for a gain that is joined as `zs` are. Returns dropout(h)."""
        for rows in row_blocks(h):
            opening, up = gate.split(self._gained([z[rows] for z in zs], gain, h.dtype))
            torch.mul(gate.activation(opening), up, out=h[rows])
        return h if mask is None else self.drop(mask, p, h)

    def activate_backward(
        self,
        gate: Gate,
        zs: Sequence[Tensor],
        gain: Tensor | None,
        mask: Tensor | None,
        p: float,
        dh: Tensor,
        ddropped: Tensor | None,
    ) -> tuple[Sequence[Tensor], Tensor | None, Tensor]:
        """The gradients of each z and of the gain, and h after dropout once more. dh may be overwritten."""
        dzs, dgain = [torch.empty_like(z) for z in zs], None if gain is None else torch.zeros_like(gain)
        for rows in row_blocks(dh):
            own, total = [z[rows] for z in zs], dh[rows]
            if mask is not None and ddropped is not None:
                kept = mask.reshape(dh.shape)[rows].view(torch.uint8)
                total.addcmul_(ddropped[rows], kept)
            opening, up = gate.split(self._gained(own, gain, dh.dtype))
            opened, blocks = gate.activation(opening), [dz[rows] for dz in dzs]
            dopening, dup = gate.split(blocks)
            dopening.copy_(gate.activation_backward(total * up, opening))
            torch.mul(total, opened, out=dup)
            if gain is not None and dgain is not None:
                gained, part = self.compose_backward(blocks, own, gain.chunk(len(zs)))
                torch._foreach_copy_(blocks, list(gained))
                dgain += part
            torch.mul(opened, up, out=total)
            if mask is not None:
                total.mul_(kept)
        return dzs, dgain, dh

    def _gained(self, zs: Sequence[Tensor], gain: Tensor | None, dtype: torch.dtype) -> Sequence[Tensor]:
        """Rounded as each layer's output would be, so that a fresh adapter changes nothing."""
        if gain is None:
            return zs
        parts = zip(zs, gain.chunk(len(zs)), strict=True)
        return [self.compose(z, part, None, torch.empty_like(z, dtype=dtype)) for z, part in parts]

    def draw_mask(self, shape: Sequence[int], device: torch.device, p: float) -> Tensor:
        """For `drop`, from PyTorch's random stream, which checkpointing replays. p is a whole level."""
        mask = torch.empty(shape, dtype=torch.bool, device=device)
        if not mask.is_cpu:
            return mask.bernoulli_(1 - p)
        # PyTorch's own generator takes ten times as long, which is a third of a LoRA step.
        generator = np.random.SFC64(int(torch.randint(SEEDS, (), device="cpu")))
        levels = generator.random_raw(mask.numel() // 4 + 1).view(np.uint16)[: mask.numel()]
        return torch.from_numpy(levels > round(p * MASK_LEVELS) - 1).view(mask.shape)

    def drop(self, mask: Tensor, p: float, x: Tensor, gradient: Tensor | None = None) -> Tensor:
        """A copy of x that is zero where the mask drops. `gradient` gets the same zeros in place."""
        kept = mask.reshape(x.shape).view(torch.uint8)  # a CPU converts bytes far faster than booleans
        if gradient is not None:
            gradient.mul_(kept)
        return x * kept
