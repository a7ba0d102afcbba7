"""Launching a kernel without most of Triton's Python, and the tiles that the elementwise kernels share."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# Each thread of four warps holds eight elements of a tile: one 16-byte load in half precision.
BLOCK_TOKENS = tl.constexpr(4)
BLOCK_COLUMNS = tl.constexpr(256)
# A program takes this many tokens. In a backward pass it then writes one row of partial gain gradients:
# unlike atomics, partial sums give the same magnitude gradient from run to run.
PROGRAM_TOKENS = tl.constexpr(32)

# Triton is changing its default, and warns whoever leaves the choice to it.
OPTIONS = {"enable_fp_fusion": True}

_compiled: dict[tuple[Any, ...], Any] = {}


def launch(
    kernel: Any,
    grid: tuple[int, int, int],
    tensors: tuple[Any, ...],
    tokens: tuple[int, ...],
    constants: tuple[Any, ...],
    **options: int,
) -> None:
    """The kernel takes its arguments in this order, and must not specialise on `tokens`, if it has any.

    On every call, Triton would work out anew which of its compilations suits them. Here the key holds all
    that it specialises on, so only the first such call does.
    """
    device = tensors[0].get_device()
    kinds = [t if t is None else (t.dtype, t.data_ptr() & 15) for t in tensors]
    key = (kernel.fn, device, constants, *kinds)
    previous = torch.cuda._exchange_device(device) if device >= 0 else -1  # Triton uses the current one
    try:
        if (compiled := _compiled.get(key)) is None:  # the interpreter has none to return
            _compiled[key] = kernel[grid](*tensors, *tokens, *constants, **OPTIONS | options)
        else:
            stream, no_hooks = triton.runtime.driver.active.get_current_stream(device), (None, None, None)
            head = *grid, stream, compiled.function, compiled.packed_metadata, *no_hooks
            compiled.run(*head, *tensors, *tokens, *constants)
    finally:
        if previous != device:
            torch.cuda._maybe_exchange_device(previous)


def tiles(matrix: Tensor) -> tuple[int, int, int]:
    tokens, width = matrix.shape
    return -(-tokens // PROGRAM_TOKENS.value), -(-width // BLOCK_COLUMNS.value), 1


@triton.jit
def own_columns() -> tl.tensor:
    return tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]


@triton.jit
def own_rows(start: tl.tensor) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * PROGRAM_TOKENS + start + tl.arange(0, BLOCK_TOKENS)[:, None]


@triton.jit
def load_wide(pointers: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(pointers, live, 0.0).to(tl.float32)
