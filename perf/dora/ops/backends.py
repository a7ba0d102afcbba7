"""Which back end a call gets."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from perf.cpu import cpu_emulates
from perf.dora.ops import self_check
from perf.dora.ops.gate import Gate
from perf.dora.ops.projections import Settings
from perf.dora.ops.torch_backend import TorchBackend
from perf.dora.ops.widened_backend import WidenedBackend

TORCH = TorchBackend()
WIDENED = WidenedBackend()


def backend_for(
    torch_only: bool, device: torch.device, base: torch.dtype, adapter: torch.dtype
) -> TorchBackend:
    return TORCH if torch_only or device in self_check.distrusted else best_backend(device, base, adapter)


@cache
def best_backend(device: torch.device, base: torch.dtype, adapter: torch.dtype) -> TorchBackend:
    """The fastest one, for products in these two dtypes."""
    if device.type == "cuda" and adapter != torch.float64:
        try:
            from perf.dora.ops.triton_backend import TritonBackend
        except Exception as failure:
            self_check.distrust(device, failure)
            return TORCH
        return SelfChecking.of(TritonBackend)
    if device.type == "cpu" and cpu_emulates(base):
        return WIDENED
    return TORCH


class SelfChecking(TorchBackend):
    """Goes in front of a back end whose kernels must pass their check before a job uses them."""

    kernels: TorchBackend

    @staticmethod
    @cache
    def of(kind: type[TorchBackend]) -> TorchBackend:
        return type(kind.__name__, (SelfChecking, kind), {"kernels": kind()})()

    def squared_norms(self, weight: Tensor, a: Tensor, b: Tensor, scaling: float) -> Tensor:
        backend = self.kernels if self_check.norm_passes(self.kernels, weight, a) else TORCH
        return backend.squared_norms(weight, a, b, scaling)

    def unpack_nf4(self, packed: Tensor, state: Any, dtype: torch.dtype) -> Tensor | None:
        passes = self_check.nf4_passes(self.kernels, packed.device, state, dtype)
        return self.kernels.unpack_nf4(packed, state, dtype) if passes else None


def checked(
    groups: Sequence[Settings], gate: Gate | None, x: Tensor, biases: Sequence[Tensor | None]
) -> Sequence[Settings]:
    """A unit's settings, with the PyTorch back end in place of kernels that fail."""
    if not isinstance(groups[0].backend, SelfChecking) or self_check.unit_passes(
        x.device, groups, gate, x.shape[-1], biases
    ):
        return groups
    return [each._replace(backend=TORCH) for each in groups]
