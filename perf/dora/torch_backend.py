"""The operations that the autograd function is built from, in PyTorch."""

from collections.abc import Iterator

import torch
from torch import Tensor

# A CPU operation on mixed dtypes first copies its operands to fp32; blocks of this size stay in cache.
CACHE_BLOCK_ELEMENTS = 1 << 18
# Elsewhere launches cost more than traffic, and blocks only bound the size of temporaries.
DEVICE_BLOCK_ELEMENTS = 1 << 25


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype for sums, norms and the gain, which stays near 1 where half precision is coarse."""
    return torch.promote_types(dtype, torch.float32)


def spans(length: int, step: int) -> Iterator[slice]:
    return (slice(start, start + step) for start in range(0, length, step))


def row_blocks(matrix: Tensor) -> Iterator[slice]:
    elements = CACHE_BLOCK_ELEMENTS if matrix.is_cpu else DEVICE_BLOCK_ELEMENTS
    return spans(matrix.shape[0], max(1, elements // matrix.shape[1]))


class TorchBackend:
    """Works on any device. The other back ends replace some of its operations."""

    name = "torch"

    def addmm_(self, out: Tensor, left: Tensor, right: Tensor, *, beta: float, alpha: float) -> Tensor:
        """out = beta·out + alpha·left·right. Every matrix product of the function passes through here."""
        return out.addmm_(left, right, beta=beta, alpha=alpha)

    def product(self, left: Tensor, right: Tensor, alpha: float = 1.0) -> Tensor:
        return self.addmm_(left.new_empty(left.shape[0], right.shape[1]), left, right, beta=0.0, alpha=alpha)

    def add_product_(self, out: Tensor, left: Tensor, right: Tensor) -> Tensor:
        """out += left·right, where `out` may be wider than the operands."""
        if out.dtype == left.dtype:
            return self.addmm_(out, left, right, beta=1.0, alpha=1.0)
        return out.add_(self.product(left, right))

    def norm_terms(self, weight: Tensor, a: Tensor, b: Tensor, scaling: float) -> tuple[Tensor, Tensor]:
        """Per row, ΣW² and what the adapter adds to it: s·Σ B ⊙ (2·W·Aᵀ + s·B·A·Aᵀ)."""
        wide = sum_dtype(a.dtype)
        squares = torch.cat(
            [torch.linalg.vector_norm(weight[rows], dim=1, dtype=wide) for rows in row_blocks(weight)]
        ).square_()
        mixed = self._project(weight, a)
        self.addmm_(mixed, b, self.product(a, a.T), beta=2.0, alpha=scaling)
        return squares, mixed.to(wide).mul_(b).sum(1).mul_(scaling)

    def _project(self, weight: Tensor, a: Tensor) -> Tensor:
        if weight.dtype == a.dtype:
            return self.product(weight, a.T)
        return torch.cat([self.product(weight[rows].to(a.dtype), a.T) for rows in row_blocks(weight)])

    def compose(self, z: Tensor, gain: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
        """out = gain ⊙ z + bias, rounded once. `out` may be `z`."""
        for rows in row_blocks(z):
            if bias is None:
                torch.mul(z[rows], gain, out=out[rows])
            else:
                torch.addcmul(bias, z[rows], gain, out=out[rows])
        return out

    def compose_backward(self, dy: Tensor, z: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of `compose` for z and for the gain, from one pass over dy."""
        dz, dgain = torch.empty_like(z), torch.zeros_like(gain)
        for rows in row_blocks(z):
            block = dy[rows].to(gain.dtype)
            torch.mul(block, gain, out=dz[rows])
            dgain += (block * z[rows]).sum(0)
        return dz, dgain
