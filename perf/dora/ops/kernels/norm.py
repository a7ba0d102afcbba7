"""The terms of the factored row norm, with no [out, rank] tensor in memory."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from perf.dora.ops.kernels.launch import launch

BLOCK_OUT = 64
# Bytes of a row of B that a program takes at most: fp32 takes half the ranks, to fit the registers.
BLOCK_RANK_BYTES = 256
# Bytes of a row that one step of the sweep loads: fp32 takes half the columns, to fit shared memory.
STEP_BYTES = 128
NUM_WARPS = 8
NUM_STAGES = 3

TRITON_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@triton.jit
def norm_kernel(
    weight_ptr: tl.tensor,
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    gram_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    out_features: tl.tensor,
    stride_out: tl.tensor,
    stride_in: tl.tensor,
    scaling: tl.tensor,
    in_features: tl.constexpr,
    rank: tl.constexpr,
    OPERAND: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    # Programs that share rows of W are neighbours in the grid, so all but the first read them from L2.
    rank_block = tl.program_id(0)
    ranks = rank_block.to(tl.int64) * BLOCK_RANK + tl.arange(0, BLOCK_RANK)
    rows = tl.program_id(1).to(tl.int64) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    live_ranks = ranks[None, :] < rank
    live_rows = rows[:, None] < out_features
    step = tl.arange(0, STEP).to(tl.int64)

    # In a loop of their own. On sm_90 a tile that feeds both `tl.dot` and other arithmetic gets one pipeline
    # buffer too few, and is overwritten while the product reads it: triton-lang/triton#6691.
    if rank_block == 0:
        squares = tl.zeros((BLOCK_OUT, STEP), tl.float32)
        for start in range(0, in_features, STEP):
            own = (start + step)[None, :]
            offsets = rows[:, None] * stride_out + own * stride_in
            wide = tl.load(weight_ptr + offsets, live_rows & (own < in_features), 0.0).to(tl.float32)
            squares += wide * wide
        tl.store(terms_ptr + rows, tl.sum(squares, axis=1), rows < out_features)

    mixed = tl.zeros((BLOCK_OUT, BLOCK_RANK), tl.float32)
    for start in range(0, in_features, STEP):
        columns = start + step
        w_offsets = rows[:, None] * stride_out + columns[None, :] * stride_in
        w = tl.load(weight_ptr + w_offsets, live_rows & (columns[None, :] < in_features), other=0.0)
        a_offsets = ranks[None, :] * in_features + columns[:, None]
        a = tl.load(a_ptr + a_offsets, live_ranks & (columns[:, None] < in_features), other=0.0)
        mixed = tl.dot(w.to(OPERAND), a.to(OPERAND), mixed, input_precision="ieee")

    low_rank = tl.zeros((BLOCK_OUT, BLOCK_RANK), tl.float32)
    for start in range(0, rank, STEP):
        inner = start + step
        b_step = tl.load(
            b_ptr + rows[:, None] * rank + inner[None, :], live_rows & (inner[None, :] < rank), 0.0
        )
        gram = tl.load(
            gram_ptr + ranks[None, :] * rank + inner[:, None], live_ranks & (inner[:, None] < rank), 0.0
        )
        low_rank = tl.dot(b_step.to(OPERAND), gram.to(OPERAND), low_rank, input_precision="ieee")

    b = tl.load(b_ptr + rows[:, None] * rank + ranks[None, :], live_rows & live_ranks, other=0.0)
    added = scaling * tl.sum(b.to(tl.float32) * (2.0 * mixed + scaling * low_rank), axis=1)
    tl.store(terms_ptr + (rank_block + 1) * out_features + rows, added, rows < out_features)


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
        "BLOCK_RANK": min(BLOCK_RANK_BYTES // operand.itemsize, max(16, triton.next_power_of_2(rank))),
        "STEP": STEP_BYTES // operand.itemsize,
    }


def norm_terms(weight: Tensor, a: Tensor, b: Tensor, gram: Tensor, scaling: float) -> tuple[Tensor, Tensor]:
    """`gram` is A·Aᵀ."""
    (out_features, in_features), rank = weight.shape, a.shape[0]
    # CPU tensors mean Triton's interpreter, which cannot multiply bf16 either.
    major, minor = (0, 0) if a.is_cpu else torch.cuda.get_device_capability(a.device)
    constants = norm_constants(in_features, rank, a.dtype, 10 * major + minor)
    grid = (-(-rank // constants["BLOCK_RANK"]), -(-out_features // BLOCK_OUT), 1)
    # Row 0 is ΣW², and each block of ranks has its own row: atomics would make the sum's order vary.
    terms = weight.new_empty((1 + grid[0], out_features), dtype=torch.float32)
    tensors = weight, a.contiguous(), b.contiguous(), gram, terms
    rest = out_features, *weight.stride(), float(scaling), *constants.values()
    launch(norm_kernel, grid, tensors, (), rest, num_warps=NUM_WARPS, num_stages=NUM_STAGES)
    return terms[0], terms[1] if grid[0] == 1 else terms[1:].sum(0)
