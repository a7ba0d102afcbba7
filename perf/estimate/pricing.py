"""What a GPU achieves, from its data sheet. The constants are the same for every GPU, model and method.

perf/store/estimates.sql applies them to a dry run, and docs/planning.md has the error that they lead to.
"""

from perf.catalog import Gpu
from perf.estimate.record import ATTENTION, FP32_PRODUCTS, HALF_PRODUCTS, INSTRUCTIONS, STREAMING, STRIDED

# Of the dense peak. FlashAttention-2 (arXiv:2307.08691) reports 72% for a whole model on an A100.
PRODUCT_EFFICIENCY = 0.72
# That paper reaches 50 to 73% on an A100, and arXiv:2407.08608 finds the same kernels at 35% on an H100.
ATTENTION_EFFICIENCY = 0.5
# Assumed: the share of the data sheet's bandwidth that a plain copy gets.
BANDWIDTH_EFFICIENCY = 0.85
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
# The host's time for an operation, with its Python and autograd. Public runs of small models, whose time does
# not grow with the sequence, show about this.
HOST_MS = 0.02
# Assumed: Triton's own launcher, which Liger's kernels go through, is Python, and takes as long again.
TRITON_HOST_MS = 2 * HOST_MS
# Ours take this many times HOST_MS, over a whole iteration. Each is the share of LoRA's host time that
# scripts/host_time.py measures, over the share of LoRA's operations that a dry run counts.
OUR_HOST_FACTORS = {
    "fused": 0.97,
    "fused_reuse": 1.01,
    "fused_layers": 1.20,
    "fused_adapter_dropout": 1.16,
    "fused_lora": 1.23,
}


def can_price(gpu: Gpu, precision: str = "fp32") -> bool:
    return bool(gpu.bandwidth_gb_s and {"fp32", gpu.half_precision, precision} <= gpu.peak_tflops.keys())


def work_per_ms(gpu: Gpu) -> dict[str, float]:
    half, fp32 = (1e9 * gpu.peak_tflops[precision] for precision in (gpu.half_precision, "fp32"))
    return {
        HALF_PRODUCTS: PRODUCT_EFFICIENCY * half,
        FP32_PRODUCTS: PRODUCT_EFFICIENCY * fp32,
        ATTENTION: ATTENTION_EFFICIENCY * half,
        STRIDED: fp32 / FLOPS_PER_STRIDED_ELEMENT,
        INSTRUCTIONS: fp32 / FLOPS_PER_INSTRUCTION,
        STREAMING: float("inf"),
    }


def bytes_per_ms(gpu: Gpu) -> float:
    return BANDWIDTH_EFFICIENCY * 1e6 * gpu.bandwidth_gb_s
