"""The squared norm of each row of W + sBA. Each tile of that sum is formed in registers, and never stored.

That is as much arithmetic as the factored norm's W·Aᵀ, and keeps its digits where B·A cancels.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from perf.dora.ops.kernels.launch import launch

BLOCK_OUT = 64
BLOCK_IN = 128
# Bytes of a row of B that one step loads at most: fp32 takes half the ranks, to fit the registers.
STEP_BYTES = 64
NUM_WARPS = 8
NUM_STAGES = 3

TRITON_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@triton.jit
def norm_kernel(
    weight_ptr: tl.tensor,
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    out_features: tl.tensor,
    stride_out: tl.tensor,
    stride_in: tl.tensor,
    scaling: tl.tensor,
    in_features: tl.constexpr,
    rank: tl.constexpr,
    OPERAND: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    column_block = tl.program_id(0).to(tl.int64)
    columns = column_block * BLOCK_IN + tl.arange(0, BLOCK_IN)[None, :]
    own_rows = tl.program_id(1).to(tl.int64) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    rows = own_rows[:, None]
    live_rows, live_columns = rows < out_features, columns < in_features

    update = tl.zeros((BLOCK_OUT, BLOCK_IN), tl.float32)
    for start in range(0, rank, STEP):
        ranks = start + tl.arange(0, STEP).to(tl.int64)
        b = tl.load(b_ptr + rows * rank + ranks[None, :], live_rows & (ranks[None, :] < rank), 0.0)
        a = tl.load(
            a_ptr + ranks[:, None] * in_features + columns, live_columns & (ranks[:, None] < rank), 0.0
        )
        update = tl.dot(b.to(OPERAND), a.to(OPERAND), update, input_precision="ieee")

    weight = tl.load(weight_ptr + rows * stride_out + columns * stride_in, live_rows & live_columns, 0.0)
    adapted = weight.to(tl.float32) + scaling * update
    sums = tl.sum(adapted * adapted, axis=1)
    tl.store(partials_ptr + column_block * out_features + own_rows, sums, own_rows < out_features)


@cache
def norm_constants(in_features: int, rank: int, dtype: torch.dtype, capability: int) -> dict[str, Any]:
    """In the order of the kernel's arguments."""
    # Triton uses no matrix units before Ampere, where half-precision tiles would spill out of the registers.
    operand = dtype if capability >= 80 else torch.float32
    return {
        "in_features": in_features,
        "rank": rank,
        "OPERAND": TRITON_DTYPES[operand],
        "BLOCK_OUT": BLOCK_OUT,
        "BLOCK_IN": BLOCK_IN,
        "STEP": min(STEP_BYTES // operand.itemsize, max(16, triton.next_power_of_2(rank))),
    }


@cache
def _capability(device: torch.device) -> int:
    """CPU tensors mean Triton's interpreter, which cannot multiply bf16 either."""
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    return 10 * major + minor


def squared_norms(weight: Tensor, a: Tensor, b: Tensor, scaling: float) -> Tensor:
    (out_features, in_features), rank = weight.shape, a.shape[0]
    constants = norm_constants(in_features, rank, a.dtype, _capability(a.device))
    grid = (-(-in_features // BLOCK_IN), -(-out_features // BLOCK_OUT), 1)
    # Each block of columns has its own row: atomics would make the sum's order vary.
    partials = weight.new_empty((grid[0], out_features), dtype=torch.float32)
    tensors = weight, a.contiguous(), b.contiguous(), partials
    rest = out_features, *weight.stride(), float(scaling), *constants.values()
    launch(norm_kernel, grid, tensors, (), rest, num_warps=NUM_WARPS, num_stages=NUM_STAGES)
    return partials.sum(0)
