"""A layer's only elementwise passes: y = g ⊙ z + bias, and its gradients."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from perf.dora.ops.kernels.launch import (
    BLOCK_COLUMNS,
    BLOCK_TOKENS,
    PROGRAM_TOKENS,
    launch,
    load_wide,
    own_columns,
    own_rows,
    tiles,
)


@triton.jit(do_not_specialize=["tokens"])
def compose_kernel(
    z_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    Z_HAS_BIAS: tl.constexpr,
) -> None:
    columns = own_columns()
    gain = load_wide(gain_ptr + columns, columns < width)
    if bias_ptr is not None:
        bias = load_wide(bias_ptr + columns, columns < width)
        if Z_HAS_BIAS:
            bias *= 1.0 - gain
    for start in range(0, PROGRAM_TOKENS, BLOCK_TOKENS):
        rows = own_rows(start)
        live, offsets = (rows < tokens) & (columns < width), rows * width + columns
        y = load_wide(z_ptr + offsets, live) * gain
        if bias_ptr is not None:
            y += bias
        tl.store(y_ptr + offsets, y, live)


def compose(z: Tensor, gain: Tensor, bias: Tensor | None, out: Tensor, z_has_bias: bool = False) -> Tensor:
    tokens, width = z.shape
    launch(
        compose_kernel,
        tiles(z),
        (z, gain, bias if bias is None else bias.contiguous(), out),
        (tokens,),
        (width, z_has_bias),
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def compose_backward_kernel(
    dy_ptr: tl.tensor,
    z_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    dz_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    first_partial: tl.tensor,
    joined_width: tl.tensor,
) -> None:
    columns = own_columns()
    gain = load_wide(gain_ptr + columns, columns < width)
    bias = 0.0
    if bias_ptr is not None:
        bias = load_wide(bias_ptr + columns, columns < width)
    dgain = tl.zeros((BLOCK_TOKENS, BLOCK_COLUMNS), tl.float32)
    for start in range(0, PROGRAM_TOKENS, BLOCK_TOKENS):
        rows = own_rows(start)
        live, offsets = (rows < tokens) & (columns < width), rows * width + columns
        dy = load_wide(dy_ptr + offsets, live)
        dgain += dy * (load_wide(z_ptr + offsets, live) - bias)
        tl.store(dz_ptr + offsets, dy * gain, live)
    partials_ptr += tl.program_id(0).to(tl.int64) * joined_width + first_partial
    tl.store(partials_ptr + columns, tl.sum(dgain, 0, keep_dims=True), columns < width)


def compose_backward(
    dys: Sequence[Tensor], zs: Sequence[Tensor], gains: Sequence[Tensor], biases: Sequence[Tensor | None] = ()
) -> tuple[Sequence[Tensor], Tensor]:
    dzs, first, joined_width = [torch.empty_like(z) for z in zs], 0, sum(z.shape[1] for z in zs)
    partials = gains[0].new_empty((tiles(zs[0])[0], joined_width))
    for dy, z, gain, bias, dz in zip(dys, zs, gains, biases or [None] * len(zs), dzs, strict=True):
        tokens, width = z.shape
        tensors = dy.contiguous(), z, gain, bias if bias is None else bias.contiguous(), dz, partials
        launch(compose_backward_kernel, tiles(z), tensors, (tokens,), (width, first, joined_width))
        first += width
    return dzs, partials.sum(0)
