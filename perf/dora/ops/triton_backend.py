"""Triton for the norm, dropout and the elementwise passes. The large products stay with cuBLAS."""

from collections.abc import Sequence

import torch
from torch import Tensor

from perf.dora.ops.kernels import activation, compose, dropout, norm
from perf.dora.ops.torch_backend import SEEDS, TorchBackend, row_blocks


class TritonBackend(TorchBackend):
    name = "triton"

    compose_backward = staticmethod(compose.compose_backward)
    compose = staticmethod(compose.compose)
    activate = staticmethod(activation.activate)
    activate_backward = staticmethod(activation.activate_backward)
    drop = staticmethod(dropout.drop)

    def norm_terms(self, weight: Tensor, a: Tensor, b: Tensor, scaling: float) -> tuple[Tensor, Tensor]:
        gram = self.product(a, a.T)
        if weight.dtype == a.dtype:
            return norm.norm_terms(weight, a, b, gram, scaling)
        # Widened out here: on sm_100, Triton 3.6 multiplies operands that a kernel widens in TF32.
        blocks = [norm.norm_terms(weight[r].to(a.dtype), a, b[r], gram, scaling) for r in row_blocks(weight)]
        squares, added = map(torch.cat, zip(*blocks, strict=True))
        return squares, added

    def draw_mask(self, shape: Sequence[int], device: torch.device, p: float) -> Tensor:
        """A seed. It stays on the device, so the host does not wait and a CUDA graph draws a new one."""
        return torch.randint(SEEDS, (1,), device=device)
