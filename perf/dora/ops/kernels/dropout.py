"""Dropout in one pass. Our own masks never reach memory: each kernel draws them again from their seed."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from perf.dora.ops.kernels.launch import (
    BLOCK_COLUMNS,
    BLOCK_TOKENS,
    PROGRAM_TOKENS,
    launch,
    own_columns,
    own_rows,
    tiles,
)
from perf.dora.ops.torch_backend import MASK_LEVELS


@triton.jit
def is_kept(
    mask_ptr: tl.tensor, rows: tl.tensor, live: tl.tensor, width: tl.tensor, dropped_levels: tl.tensor
) -> tl.tensor:
    """For a tile of these rows. `mask_ptr` has PEFT's mask, or a seed."""
    if mask_ptr.dtype.element_ty == tl.int64:
        # One call of the generator gives 128 bits, which decide eight elements.
        calls = tl.program_id(1) * (BLOCK_COLUMNS // 8) + tl.arange(0, BLOCK_COLUMNS // 8)[None, :]
        r0, r1, r2, r3 = tl.randint4x(tl.load(mask_ptr), rows * tl.cdiv(width, 8) + calls)
        words = tl.interleave(tl.interleave(r0, r1), tl.interleave(r2, r3))
        kept = tl.interleave(words & 0xFFFF, (words >> 16) & 0xFFFF).to(tl.int32) >= dropped_levels
    else:
        kept = tl.load(mask_ptr + rows * width + own_columns(), live, 0) != 0
    return kept


@triton.jit(do_not_specialize=["tokens", "dropped_levels"])
def drop_kernel(
    x_ptr: tl.tensor,
    dropped_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    dropped_levels: tl.tensor,
) -> None:
    columns = own_columns()
    for start in range(0, PROGRAM_TOKENS, BLOCK_TOKENS):
        rows = own_rows(start)
        live, offsets = (rows < tokens) & (columns < width), rows * width + columns
        kept = is_kept(mask_ptr, rows, live, width, dropped_levels)
        x = tl.load(x_ptr + offsets, live)
        tl.store(dropped_ptr + offsets, tl.where(kept, x, tl.zeros_like(x)), live)
        if gradient_ptr is not None:
            gradient = tl.load(gradient_ptr + offsets, live)
            tl.store(gradient_ptr + offsets, tl.where(kept, gradient, tl.zeros_like(gradient)), live)


def drop(mask: Tensor, p: float, x: Tensor, gradient: Tensor | None = None) -> Tensor:
    x, (tokens, width) = x.contiguous(), x.shape
    dropped = torch.empty_like(x)
    tensors = x, dropped, gradient, mask.contiguous()
    launch(drop_kernel, tiles(x), tensors, (tokens,), (width, round(p * MASK_LEVELS)))
    return dropped
