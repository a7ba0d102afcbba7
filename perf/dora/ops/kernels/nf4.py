"""A weight from bitsandbytes' NF4 format, bit for bit as bitsandbytes unpacks it, in one launch.

Its own function takes the host several times as long, and a training step calls it twice for every layer.
A byte holds two places in a table of 16 values, the high half first, and a block of them shares a scale.
Under double quantisation a scale is itself a place in a table, with a scale and an offset of its own.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from perf.dora.ops.kernels.launch import launch, load_wide

# Each thread of four warps takes four bytes at a time, and writes 16 in half precision.
STEP_BYTES = tl.constexpr(512)
STEPS = tl.constexpr(4)


@triton.jit
def nf4_kernel(
    packed_ptr: tl.tensor,
    table_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    scale_table_ptr: tl.tensor,
    outer_scales_ptr: tl.tensor,
    offset_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    elements: tl.tensor,
    pairs: tl.tensor,
    BLOCK: tl.constexpr,
    OUTER_BLOCK: tl.constexpr,
) -> None:
    for step in tl.static_range(STEPS):
        first = (tl.program_id(0).to(tl.int64) * STEPS + step) * STEP_BYTES
        in_packed = first + tl.arange(0, STEP_BYTES)
        live, blocks = in_packed < pairs, in_packed // (BLOCK // 2)
        scales = tl.load(scales_ptr + blocks, live, 0)
        if scale_table_ptr is not None:
            outer = load_wide(outer_scales_ptr + blocks // OUTER_BLOCK, live)
            scales = tl.load(scale_table_ptr + scales.to(tl.int32)) * outer + tl.load(offset_ptr)

        packed = tl.load(packed_ptr + in_packed, live, 0).to(tl.int32)
        high, low = tl.load(table_ptr + (packed >> 4)), tl.load(table_ptr + (packed & 15))
        in_weight = 2 * first + tl.arange(0, 2 * STEP_BYTES)
        tl.store(weight_ptr + in_weight, tl.interleave(high * scales, low * scales), in_weight < elements)


@cache
def _table(device: torch.device) -> Tensor:
    """bitsandbytes, too, takes no notice of the copy in a checkpoint."""
    from bitsandbytes.functional import get_4bit_type

    return get_4bit_type("nf4", device=device)


def unpack_nf4(packed: Tensor, state: Any, dtype: torch.dtype) -> Tensor:
    weight, outer = packed.new_empty(state.shape, dtype=dtype), state.state2
    elements, pairs = weight.numel(), packed.numel()
    nested = (outer.code, outer.absmax, state.offset) if outer else (None, None, None)
    launch(
        nf4_kernel,
        (-(-pairs // (STEPS.value * STEP_BYTES.value)), 1, 1),
        (packed, _table(packed.device), state.absmax, *nested, weight),
        (),
        (elements, pairs, state.blocksize, outer.blocksize if outer else 0),
        enable_fp_fusion=False,  # bitsandbytes rounds a scale before it adds the offset
    )
    return weight
