"""Triton for the norm and the elementwise passes. The large products stay with cuBLAS."""

import torch
from torch import Tensor

from perf.dora.kernels import compose, norm
from perf.dora.torch_backend import TorchBackend


class TritonBackend(TorchBackend):
    """Triton launches on the current device, so each operation first selects its tensors' device."""

    name = "triton"

    def norm_terms(self, weight: Tensor, a: Tensor, b: Tensor, scaling: float) -> tuple[Tensor, Tensor]:
        if weight.dtype != a.dtype:
            # On sm_100, Triton 3.6 runs a product of widened operands in TF32 even when asked for fp32.
            return super().norm_terms(weight, a, b, scaling)
        with torch.cuda.device_of(weight):
            return norm.norm_terms(weight, a, b, scaling)

    def compose(self, z: Tensor, gain: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
        with torch.cuda.device_of(z):
            return compose.compose(z, gain, bias, out)

    def compose_backward(self, dy: Tensor, z: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
        with torch.cuda.device_of(z):
            return compose.compose_backward(dy, z, gain)
