"""Triton for the norm, dropout, NF4 and the elementwise passes. The large products stay with cuBLAS."""

from collections.abc import Sequence

import torch
from torch import Tensor

from perf.dora.ops.kernels import activation, compose, dropout, nf4, norm
from perf.dora.ops.torch_backend import SEEDS, TorchBackend


class TritonBackend(TorchBackend):
    name = "triton"

    compose_backward = staticmethod(compose.compose_backward)
    compose = staticmethod(compose.compose)
    activate = staticmethod(activation.activate)
    activate_backward = staticmethod(activation.activate_backward)
    drop = staticmethod(dropout.drop)
    unpack_nf4 = staticmethod(nf4.unpack_nf4)
    squared_norms = staticmethod(norm.squared_norms)

    def draw_mask(self, shape: Sequence[int], device: torch.device, p: float) -> Tensor:
        """A seed. It stays on the device, so the host does not wait and a CUDA graph draws a new one."""
        return torch.randint(SEEDS, (1,), device=device)
