"""The kernels' check on first use: exactly those that a job runs, against float64 on the CPU.

Triton compiles a kernel anew for each kind of argument, and for whether its sizes are multiples of 16. So a
miniature of the unit is run that keeps all of that, and the job then compiles nothing more.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from perf.dora.ops.gate import Gate
from perf.dora.ops.norm import Gains
from perf.dora.ops.projections import Casts, Frozen, Projections, Settings
from perf.dora.ops.torch_backend import TorchBackend
from perf.dora.ops.units import places_of, unit_of

REFERENCE = TorchBackend()
# The second run of each kernel is our direct launch.
TOKENS = (70, 37)
# A race between a kernel's loads and its products shows only while a card is busy. A weight of this size
# gives the norm 1,024 programs, several for each multiprocessor of the largest.
FILLING_ELEMENTS = 1 << 23
# The kernels round a few times; a real fault is off by far more.
ROUNDINGS = {torch.float32: 64, torch.bfloat16: 2, torch.float16: 2}

distrusted: set[torch.device] = set()


def unit_passes(
    device: torch.device,
    groups: Sequence[Settings],
    gate: Gate | None,
    inputs: int,
    biases: Sequence[Tensor | None],
) -> bool:
    """All but its norms."""
    small = tuple(
        each._replace(rank=4, widths=tuple(map(_small, each.widths)), scalings=(2.0,) * len(each.widths))
        for each in groups
    )
    kinds = tuple(None if bias is None else bias.dtype for bias in biases)
    return _passes(_run_unit, device, small, gate, _small(inputs), kinds)


def norm_passes(backend: TorchBackend, weight: Tensor, a: Tensor) -> bool:
    outputs, inputs = weight.shape
    rows = max(256, FILLING_ELEMENTS // inputs // 32 * 32) if weight.is_cuda else 256
    shape = outputs if outputs < 32 else rows + outputs % 32, inputs
    return _passes(
        _run_norm, weight.device, backend, shape, weight.stride(1) != 1, weight.dtype, len(a), a.dtype
    )


def nf4_passes(backend: TorchBackend, device: torch.device, state: Any, dtype: torch.dtype) -> bool:
    return _passes(_run_nf4, device, backend, state.blocksize, state.nested, dtype)


def _small(width: int) -> int:
    """Its halves, too, are multiples of 16 if those of `width` are."""
    return min(width, 256 + width % 32)


@cache
def _passes(check: Callable[..., None], device: torch.device, *arguments: Any) -> bool:
    """A thread of its own is outside the caller's checkpoint, autocast and every other mode."""
    if device in distrusted:
        return False
    try:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(check, device, *arguments).result()
    except torch.OutOfMemoryError:
        raise  # says nothing about the kernels, and must not be remembered as their verdict
    except Exception as failure:  # no compiler, an unsupported device, wrong numbers
        distrust(device, failure)
    return device not in distrusted


def distrust(device: torch.device, failure: Exception) -> None:
    distrusted.add(device)
    warnings.warn(
        f"The Triton kernels failed their self-check on {device}, so fused DoRA uses its PyTorch path: "
        f"{type(failure).__name__}: {failure}",
        RuntimeWarning,
        stacklevel=2,
    )


def _random_on(device: torch.device) -> Callable[..., Tensor]:
    generator = torch.Generator().manual_seed(0)  # a private one leaves the training's random stream alone

    def random(dtype: torch.dtype, *size: int) -> Tensor:
        # Few enough bits that every dtype, and TF32, holds them exactly.
        return torch.randint(-64, 65, size, generator=generator, device="cpu").to(device, dtype) / 32

    return random


def _run_norm(
    device: torch.device,
    backend: TorchBackend,
    shape: tuple[int, int],
    is_transposed: bool,
    base: torch.dtype,
    rank: int,
    adapter: torch.dtype,
) -> None:
    random = _random_on(device)
    weight = random(base, *shape[::-1]).T if is_transposed else random(base, *shape)
    arguments = weight, random(adapter, rank, shape[1]), random(adapter, shape[0], rank) / 8, 2.0
    exact = REFERENCE.squared_norms(*_widened(arguments))
    for _ in TOKENS:
        _require_close("norm", backend.squared_norms(*arguments), exact, adapter)


def _run_nf4(
    device: torch.device, backend: TorchBackend, block: int, nested: bool, dtype: torch.dtype
) -> None:
    """Against the installed bitsandbytes, whose format it is."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    random = _random_on(device)
    weight = random(dtype, 600, block) * random(dtype, 600, 1)  # more blocks than share an outer scale
    packed, state = quantize_4bit(weight, blocksize=block, compress_statistics=nested, quant_type="nf4")
    expected = _widened(dequantize_4bit(packed, state))
    for _ in TOKENS:
        if (unpacked := backend.unpack_nf4(packed, state, dtype)) is not None:
            _require_close("nf4", unpacked, expected, dtype)


def _run_unit(
    device: torch.device,
    groups: Sequence[Settings],
    gate: Gate | None,
    inputs: int,
    biases: Sequence[torch.dtype | None],
) -> None:
    random, compared = _random_on(device), _Compared(groups[0].backend, groups[0].dtypes.base)
    made, widths = [], (inputs, sum(groups[0].widths) // 2)
    for settings, place, width in zip(groups, places_of(gate), widths, strict=False):
        (base, adapter, *_), outputs = settings.dtypes, settings.widths
        gain = random(torch.float32, sum(outputs)).sign().exp2()  # it adds no rounding
        layers = Projections(
            settings._replace(backend=compared),
            [Frozen(random(base, each, width) / 16) for each in outputs],
            [
                None if dtype is None else random(dtype, each)
                for dtype, each in zip(biases[place], outputs, strict=True)
            ],
            Casts(
                [random(adapter, settings.rank, width) / 16 for _ in outputs],
                [random(adapter, each, settings.rank) / 8 for each in outputs],
            ),
            Gains(gain, gain, gain.split_with_sizes(outputs)) if settings.is_dora else None,
        )
        made.append(layers)
    unit = unit_of(made, gate)

    for tokens in TOKENS:
        masks = []
        for settings, width in zip(groups, widths, strict=False):
            if settings.dropout and settings.dropout.formula == "adapter":
                masks.append(torch.ones(1, dtype=torch.int64, device=device))
            elif settings.dropout:
                masks += [random(torch.float32, tokens, width) > -1 for _ in settings.widths]
        x = random(groups[0].dtypes.base, tokens, inputs)
        ys, saved = unit.allocate(x, for_backward=True)
        unit.forward(x, masks, ys, saved)
        unit.backward(x, masks, saved, [random(y.dtype, *y.shape) for y in ys], needs_dx=True)


class _Compared(TorchBackend):
    """Runs each kernel, and PyTorch's operations on float64 copies of the same arguments."""

    def __init__(self, kernels: TorchBackend, base: torch.dtype) -> None:
        self._kernels, self._base = kernels, base

    def compose(self, *arguments: Any) -> Any:
        return self._compared("compose", arguments, arguments)

    def compose_backward(self, *arguments: Any) -> Any:
        return self._compared("compose_backward", arguments, arguments)

    def drop(self, mask: Tensor, p: float, x: Tensor, gradient: Tensor | None = None) -> Any:
        plain = self._drawn(mask, p, x), p, x, gradient
        return self._compared("drop", (mask, *plain[1:]), plain, written=3)

    def activate(self, *arguments: Any) -> Any:
        plain = *arguments[:3], self._drawn(*arguments[3:6]), *arguments[4:]
        return self._compared("activate", arguments, plain, written=5)

    def activate_backward(self, *arguments: Any) -> Any:
        plain = *arguments[:3], self._drawn(*arguments[3:6]), *arguments[4:]
        return self._compared("activate_backward", arguments, plain)

    def _drawn(self, mask: Tensor | None, p: float, like: Tensor) -> Tensor | None:
        """Every kernel must draw from a seed the mask that `drop` does."""
        if mask is None or mask.dtype is torch.bool:
            return mask
        kept = self._kernels.drop(mask, p, torch.ones_like(like, dtype=self._base)) != 0
        if abs((share := 1 - kept.float().mean().item()) - p) > 5 * math.sqrt(p * (1 - p) / kept.numel()):
            raise ArithmeticError(f"dropout: {share:.1%} was dropped, not {p:.1%}")
        return kept

    def _compared(self, name: str, arguments: Any, plain: Any, written: int | None = None) -> Any:
        """`written` is the place of an argument that is a result too."""
        wide = _widened(plain)
        exact, actual = getattr(REFERENCE, name)(*wide), getattr(self._kernels, name)(*arguments)
        sides = [
            tree_leaves([result, written and given[written]])
            for result, given in ((actual, arguments), (exact, wide))
        ]
        for own, expected in zip(*sides, strict=True):
            if own is not None:
                # An activation rounds what passes through it, as the unfused MLP does.
                _require_close(name, own, expected, self._base if "activate" in name else own.dtype)
        return actual


def _widened(arguments: Any) -> Any:
    return tree_map_only(
        Tensor, lambda t: t.to("cpu", torch.float64 if t.is_floating_point() else t.dtype), arguments
    )


def _require_close(name: str, actual: Tensor, exact: Tensor, dtype: torch.dtype) -> None:
    errors = actual.cpu() - exact
    # The largest too, because a race may spoil only a few rows.
    error = max(errors.norm() / exact.norm(), errors.abs().max() / exact.abs().max())
    if errors.any() and not error <= (limit := ROUNDINGS[dtype] * torch.finfo(dtype).eps):
        raise ArithmeticError(f"{name}: relative error {error:.1e}, above {limit:.1e}")
