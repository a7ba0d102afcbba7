"""Which back end a call gets, and the check that Triton must pass first."""

import warnings
from functools import cache

import torch
from torch import Tensor

from perf.cpu import cpu_emulates
from perf.dora.ops.gate import ACTIVATIONS, GELU_TANH, SILU, Gate
from perf.dora.ops.torch_backend import TorchBackend, sum_dtype
from perf.dora.ops.widened_backend import WidenedBackend

TORCH = TorchBackend()
WIDENED = WidenedBackend()

# (tokens, in, out, rank). Triton compiles one kernel for multiples of 16 and another for other sizes. Most
# kernels run twice for each, and the second launch is our direct one.
SELF_CHECK_SHAPES = ((70, 256, 272, 144), (37, 100, 67, 5))
# A race between a kernel's loads and its products shows only while a card is busy. This gives the norm 1,024
# programs, several for each multiprocessor of the largest, and a rank that takes three steps.
FILLING_SHAPE = (34, 512, 16384, 96)
# The kernels round a few times; a real fault is off by far more.
SELF_CHECK_ROUNDINGS = {torch.float32: 64, torch.bfloat16: 2, torch.float16: 2}
SELF_CHECK_DROPOUT = 0.25


def backend_for(
    torch_only: bool, device: torch.device, base: torch.dtype, adapter: torch.dtype
) -> TorchBackend:
    return TORCH if torch_only else best_backend(device, base, adapter)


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
        from perf.dora.ops.triton_backend import TritonBackend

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
    """Against float64 on the CPU, which no setting such as TF32 can blur."""
    for shape in (*SELF_CHECK_SHAPES, FILLING_SHAPE) if device.type == "cuda" else SELF_CHECK_SHAPES:
        expected = _exercise(TORCH, shape, torch.device("cpu"), torch.float64, torch.float64)
        for name, actual in _exercise(backend, shape, device, base, adapter).items():
            dtype = base if name.startswith(("output", "MLP")) else adapter
            errors, exact = actual.cpu() - expected[name], expected[name]
            # The largest too, because a race may spoil only a few rows.
            error = max(errors.norm() / exact.norm(), errors.abs().max() / exact.abs().max())
            limit = SELF_CHECK_ROUNDINGS[dtype] * torch.finfo(dtype).eps
            if not error <= limit:
                raise ArithmeticError(f"{name}: relative error {error:.1e}, above {limit:.1e}")
        _check_dropout(backend, torch.ones(shape[:2], device=device, dtype=base), adapter)


def _check_dropout(backend: TorchBackend, ones: Tensor, adapter: torch.dtype) -> None:
    """Every kernel must draw the same mask from one seed, and apply one that it is given."""
    seed, p = torch.ones(1, dtype=torch.int64, device=ones.device), SELF_CHECK_DROPOUT
    kept, gate = backend.drop(seed, p, ones) != 0, Gate(SILU, True)
    if abs((share := 1 - kept.float().mean().item()) - p) > 0.03:
        raise ArithmeticError(f"dropout: {share:.0%} was dropped, not {p:.0%}")
    for mask in (seed, kept):
        gradient, zs = ones.to(adapter, copy=True), [ones, ones]
        dzs, _, again = backend.activate_backward(gate, zs, None, mask, p, 0 * ones, gradient)
        dropped = backend.activate(gate, zs, None, mask, p, torch.empty_like(ones))
        for each in (*dzs, again, dropped, backend.drop(mask, p, ones, gradient), gradient):
            if not torch.equal(each != 0, kept):
                raise ArithmeticError("dropout: not the same inputs were dropped on each pass")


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
        # Few enough bits that every dtype, and TF32, holds them exactly.
        steps = torch.randint(-64, 65, size, generator=generator, device="cpu")
        return steps.to(device, dtype) / 32

    tokens, in_features, out_features, rank = shape
    weight = random(base, out_features, in_features)
    a, b = random(adapter, rank, in_features), random(adapter, out_features, rank) / 8
    z, dy = random(adapter, tokens, out_features), random(base, tokens, out_features)
    gain, bias = random(sum_dtype(adapter), out_features), random(base, out_features)

    (dz, _), dgain = backend.compose_backward([dy, dy], [z, -z], [gain, gain])
    results = {
        "norm": backend.squared_norms(weight, a, b, 2.0),
        "output": backend.compose(z, gain, None, torch.empty_like(dy)),
        "output with bias": backend.compose(z, gain, bias, torch.empty_like(dy)),
        "input gradient": dz,
        "magnitude gradient": dgain,
    }
    zs, gains = [z, random(adapter, tokens, out_features)], random(gain.dtype, 2 * out_features)
    for name in ACTIVATIONS if shape == SELF_CHECK_SHAPES[0] else [SILU]:
        gate = Gate(name, is_first=name != GELU_TANH)
        dzs, dgains, again = backend.activate_backward(gate, zs, gains, None, 0.0, dy.clone(), None)
        h = backend.activate(gate, zs, gains, None, 0.0, torch.empty_like(dy))
        assert dgains is not None
        found = {
            "output": torch.cat([h, again]),
            "gradient": torch.cat(list(dzs)),
            "magnitude gradient": dgains,
        }
        results |= {f"MLP's {part} with {name}": values for part, values in found.items()}
    return results
