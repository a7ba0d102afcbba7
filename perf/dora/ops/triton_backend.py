"""Triton for the norm, dropout and the elementwise passes. The large products stay with cuBLAS."""

import torch
from torch import Tensor

from perf.dora.ops.kernels import compose, dropout, norm
from perf.dora.ops.torch_backend import MASK_LEVELS, SEEDS, TorchBackend, row_blocks


class TritonBackend(TorchBackend):
    """Triton launches on the current device, so each operation first selects its tensors' device."""

    name = "triton"

    def norm_terms(self, weight: Tensor, a: Tensor, b: Tensor, scaling: float) -> tuple[Tensor, Tensor]:
        with torch.cuda.device_of(weight):
            if weight.dtype == a.dtype:
                return norm.norm_terms(weight, a, b, scaling)
            # Widened out here: on sm_100, Triton 3.6 multiplies operands that a kernel widens in TF32.
            blocks = [norm.norm_terms(weight[r].to(a.dtype), a, b[r], scaling) for r in row_blocks(weight)]
        squares, added = map(torch.cat, zip(*blocks, strict=True))
        return squares, added

    def compose(self, z: Tensor, gain: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
        with torch.cuda.device_of(z):
            return compose.compose(z, gain, bias, out)

    def compose_backward(self, dy: Tensor, z: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
        with torch.cuda.device_of(z):
            return compose.compose_backward(dy, z, gain)

    def draw_mask(self, x: Tensor, p: float) -> Tensor:
        """A seed. It stays on the device, so the host does not wait and a CUDA graph draws a new one."""
        return torch.randint(SEEDS, (1,), device=x.device)

    def drop(self, mask: Tensor, p: float, x: Tensor, gradient: Tensor | None = None) -> Tensor:
        if mask.dtype == torch.bool:
            return super().drop(mask, p, x, gradient)
        with torch.cuda.device_of(x):
            return dropout.drop(mask, round(p * MASK_LEVELS), x, gradient)
