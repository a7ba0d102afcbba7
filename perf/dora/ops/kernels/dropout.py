"""Dropout in one pass. The mask never reaches memory: the backward pass draws it again from the seed."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024
NUM_WARPS = 4


@triton.jit(do_not_specialize=["dropped_levels"])
def drop_kernel(
    x_ptr: tl.tensor,
    dropped_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    elements: tl.tensor,
    dropped_levels: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64)
    # One call of the generator gives 128 bits, which decide eight elements.
    r0, r1, r2, r3 = tl.randint4x(tl.load(seed_ptr), block * (BLOCK // 8) + tl.arange(0, BLOCK // 8))
    words = tl.interleave(tl.interleave(r0, r1), tl.interleave(r2, r3))
    levels = tl.interleave(words & 0xFFFF, (words >> 16) & 0xFFFF).to(tl.int32)
    kept = levels >= dropped_levels

    offsets = block * BLOCK + tl.arange(0, BLOCK)
    live = offsets < elements
    x = tl.load(x_ptr + offsets, live)
    tl.store(dropped_ptr + offsets, tl.where(kept, x, tl.zeros_like(x)), live)
    if gradient_ptr is not None:
        gradient = tl.load(gradient_ptr + offsets, live)
        tl.store(gradient_ptr + offsets, tl.where(kept, gradient, tl.zeros_like(gradient)), live)


def drop(seed: Tensor, dropped_levels: int, x: Tensor, gradient: Tensor | None) -> Tensor:
    x = x.contiguous()
    dropped = torch.empty_like(x)
    drop_kernel[(triton.cdiv(x.numel(), BLOCK),)](
        x, dropped, gradient, seed, x.numel(), dropped_levels, BLOCK, num_warps=NUM_WARPS
    )
    return dropped
