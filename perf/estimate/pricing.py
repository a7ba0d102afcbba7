"""What operations cost on a GPU, by its data sheet. No constant depends on the model or on the store."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from perf import catalog
from perf.catalog import Gpu
from perf.workload.implementations import REST

# What limits an operation, beside its memory traffic. The work of the first three is in FLOPs, and that of
# the fourth in elements.
HALF_PRODUCTS, FP32_PRODUCTS, ATTENTION, STRIDED = "half products", "fp32 products", "attention", "strided"
INSTRUCTIONS = "instructions"  # of our elementwise kernels, which draw masks and compute activations
IN_FLOPS = (HALF_PRODUCTS, FP32_PRODUCTS, ATTENTION)
STREAMING = "streaming"  # nothing else does

# Of the dense peak, in a model's shapes. Data-centre cards from Hopper on are held back by their power: at
# best an H100 reaches 80%, a B200 78% and an A100 87% (stas00/ml-engineering).
PRODUCT_EFFICIENCY, FAST_PRODUCT_EFFICIENCY, FAST_TFLOPS = 0.8, 0.7, 500
# FlashAttention-2 reaches 50 to 73% on an A100 (arXiv:2307.08691), and 35% on an H100 (arXiv:2407.08608).
ATTENTION_EFFICIENCY = 0.5
# Assumed: the share of the data sheet's bandwidth that a plain copy gets.
BANDWIDTH_EFFICIENCY = 0.9
# Assumed: what it costs to work out one element's addresses and types, in FLOPs of the fp32 peak. Such a pass
# then gets about half of an H200's bandwidth, and all of that of a card with slower memory.
FLOPS_PER_STRIDED_ELEMENT = 200
# Counted in the loops of our kernels, as compiled for an H100 with dropout. A test holds them to that.
INSTRUCTIONS_PER_ELEMENT = {
    "compose_kernel": 5,
    "compose_backward_kernel": 8,
    "drop_kernel": 22,
    "activate_kernel": 34,
    "activate_backward_kernel": 56,
}
# Assumed: the fp32 peak counts two FLOPs an instruction, and integer instructions run at half that rate.
FLOPS_PER_INSTRUCTION = 4
# Assumed: the device's time to start and drain a kernel, however small.
KERNEL_MS = 0.004

# The host's time for an operation, with its Python and autograd. These are read off the public runs that the
# host binds. Cards from before Ampere stand in servers of their own age.
HOST_MS, OLD_HOST_MS = 0.02, 0.039
# How much faster or slower a host may well be.
HOST_SPREAD = 1.5
# An operation that is launched from Python takes as long as this many of PyTorch's own.
LAUNCHED_FROM_PYTHON = {"triton": 2, "bitsandbytes": 6}
# Ours have more Python around them. This is read off our own runs on an H100, which its host binds.
OUR_HOST_FACTOR = 1.7
# Calls are summed where their work for each byte is within this factor, which costs the price under 1%.
INTENSITY_STEP = 1.25


class Call(NamedTuple):
    part: str
    operator: str
    unit: str
    work: float
    bytes: float


class Operations(NamedTuple):
    """The totals of calls that are alike, in their work for each byte too."""

    part: str
    operator: str
    unit: str
    calls: int
    work: float
    bytes: float


def totals(counts: Iterable[tuple[Call, float]]) -> list[Operations]:
    sums: dict[tuple[str, str, str, int], list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
    for (part, operator, unit, work, traffic), count in counts:
        total = sums[part, operator, unit, round(math.log(work / traffic, INTENSITY_STEP)) if work else 0]
        total[:] = total[0] + count, total[1] + count * work, total[2] + count * traffic
    return [Operations(*key[:3], round(calls), *rest) for key, (calls, *rest) in sums.items() if calls]


def scaled(operations: Iterable[Operations], share: float) -> list[Operations]:
    return [
        Operations(part, operator, unit, round(share * calls), share * work, share * traffic)
        for part, operator, unit, calls, work, traffic in operations
        if share
    ]


def can_price(gpu: Gpu, precision: str = "fp32") -> bool:
    return bool(gpu.bandwidth_gb_s and {"fp32", gpu.half_precision, precision} <= gpu.peak_tflops.keys())


def priced_gpus() -> list[Gpu]:
    return list(filter(can_price, catalog.gpus().values()))


def device_ms(operations: Iterable[Operations], gpu: Gpu, precision: str) -> list[float]:
    """Each takes the longer of its work and its memory traffic."""
    rates = {name: 1e9 * peak * gpu.sustained_clock for name, peak in gpu.peak_tflops.items()}
    half, fp32 = rates[gpu.half_precision], rates["fp32"]
    efficiency = FAST_PRODUCT_EFFICIENCY if half > 1e9 * FAST_TFLOPS else PRODUCT_EFFICIENCY
    work_per_ms = {
        HALF_PRODUCTS: efficiency * max(half, rates[precision]),
        FP32_PRODUCTS: efficiency * fp32,
        ATTENTION: ATTENTION_EFFICIENCY * half,
        STRIDED: fp32 / FLOPS_PER_STRIDED_ELEMENT,
        INSTRUCTIONS: fp32 / FLOPS_PER_INSTRUCTION,
        STREAMING: float("inf"),
    }
    bytes_per_ms = BANDWIDTH_EFFICIENCY * 1e6 * gpu.bandwidth_gb_s
    return [
        max(work / work_per_ms[unit], traffic / bytes_per_ms) + calls * KERNEL_MS
        for _, _, unit, calls, work, traffic in operations
    ]


def host_ms(operations: Iterable[Operations], gpu: Gpu, is_ours: bool) -> float:
    own, launches = OUR_HOST_FACTOR if is_ours else 1, 0.0
    for part, operator, _, calls, _, _ in operations:
        library = operator.partition(":")[0]
        is_our_kernel = library == "triton" and part != REST  # which the measured factor includes
        launches += calls * (own if is_our_kernel else LAUNCHED_FROM_PYTHON.get(library, own))
    return launches * (OLD_HOST_MS if gpu.is_before_ampere else HOST_MS)
