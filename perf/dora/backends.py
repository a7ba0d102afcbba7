"""Which back end a call gets, and the check that Triton must pass first."""

import warnings
from functools import cache

import torch
from torch import Tensor

from perf.cpu import cpu_emulates
from perf.dora.torch_backend import TorchBackend
from perf.dora.widened_backend import WidenedBackend

TORCH = TorchBackend()
WIDENED = WidenedBackend()

# (tokens, in, out, rank). Triton compiles one kernel for multiples of 16 and another for other sizes.
SELF_CHECK_SHAPES = ((70, 256, 272, 144), (37, 100, 67, 5))
# Both paths round a few times and sum in another order; a real fault is off by far more.
SELF_CHECK_ROUNDINGS = {torch.float32: 64, torch.bfloat16: 2, torch.float16: 2}


@cache
def best_backend(device: torch.device, base: torch.dtype, adapter: torch.dtype) -> TorchBackend:
    """The fastest back end that works, for products in these two dtypes."""
    if device.type == "cuda" and adapter != torch.float64:
        return checked_triton(device, base, adapter)
    if device.type == "cpu" and cpu_emulates(base):
        return WIDENED
    return TORCH


def checked_triton(device: torch.device, base: torch.dtype, adapter: torch.dtype) -> TorchBackend:
    try:
        from perf.dora.triton_backend import TritonBackend

        backend = TritonBackend()
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            self_check(backend, device, base, adapter)
    except torch.OutOfMemoryError:
        raise  # says nothing about the kernels, and must not be remembered as their verdict
    except Exception as failure:  # no Triton, no compiler, an unsupported device, wrong numbers
        warnings.warn(
            f"The Triton kernels failed their self-check on {device}, so fused DoRA uses its PyTorch path: "
            f"{type(failure).__name__}: {failure}",
            RuntimeWarning,
            stacklevel=2,
        )
        return TORCH
    return backend


def self_check(backend: TorchBackend, device: torch.device, base: torch.dtype, adapter: torch.dtype) -> None:
    for shape in SELF_CHECK_SHAPES:
        expected = _exercise(TORCH, shape, device, base, adapter)
        for name, actual in _exercise(backend, shape, device, base, adapter).items():
            dtype = base if name.startswith("output") else adapter
            error = (actual.float() - expected[name].float()).norm() / expected[name].float().norm()
            limit = SELF_CHECK_ROUNDINGS[dtype] * torch.finfo(dtype).eps
            if not error <= limit:
                raise ArithmeticError(
                    f"{name}: relative error {error:.1e} against PyTorch, above {limit:.1e}"
                )


def _exercise(
    backend: TorchBackend,
    shape: tuple[int, int, int, int],
    device: torch.device,
    base: torch.dtype,
    adapter: torch.dtype,
) -> dict[str, Tensor]:
    # A private generator leaves the training's random stream alone.
    generator = torch.Generator().manual_seed(0)

    def random(dtype: torch.dtype, *size: int) -> Tensor:
        return torch.randn(size, generator=generator, device="cpu").to(device, dtype)

    tokens, in_features, out_features, rank = shape
    weight = random(base, out_features, in_features)
    a, b = random(adapter, rank, in_features), random(adapter, out_features, rank) / rank
    z, dy = random(adapter, tokens, out_features), random(base, tokens, out_features)
    gain, bias = random(torch.float32, out_features), random(base, out_features)

    squares, added = backend.norm_terms(weight, a, b, 2.0)
    dz, dgain = backend.compose_backward(dy, z, gain)
    return {
        "weight norm": squares,
        "adapter norm": added,
        "output": backend.compose(z, gain, None, torch.empty_like(dy)),
        "output with bias": backend.compose(z, gain, bias, torch.empty_like(dy)),
        "input gradient": dz,
        "magnitude gradient": dgain,
    }
