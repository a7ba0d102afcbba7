"""The only elementwise passes of a fused layer: one forward and one backward."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_TOKENS = 16
BLOCK_OUT = 256
# A backward program sums this many tokens before it writes one row of partial gain gradients.
TOKENS_PER_PARTIAL = 64
NUM_WARPS = 4


@triton.jit(do_not_specialize=["tokens"])
def compose_kernel(
    z_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    tokens: tl.tensor,
    out_features: tl.tensor,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    columns = tl.program_id(1) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    live_columns = columns < out_features
    live = (rows[:, None] < tokens) & live_columns[None, :]
    offsets = rows[:, None] * out_features + columns[None, :]

    y = tl.load(z_ptr + offsets, live).to(tl.float32) * tl.load(gain_ptr + columns, live_columns)[None, :]
    if bias_ptr is not None:
        y += tl.load(bias_ptr + columns, live_columns).to(tl.float32)[None, :]
    tl.store(y_ptr + offsets, y.to(y_ptr.dtype.element_ty), live)


def compose(z: Tensor, gain: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    tokens, out_features = z.shape
    grid = (triton.cdiv(tokens, BLOCK_TOKENS), triton.cdiv(out_features, BLOCK_OUT))
    bias = None if bias is None else bias.contiguous()
    compose_kernel[grid](
        z, gain, bias, out, tokens, out_features, BLOCK_TOKENS, BLOCK_OUT, num_warps=NUM_WARPS
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def compose_backward_kernel(
    dy_ptr: tl.tensor,
    z_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    dz_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    tokens: tl.tensor,
    out_features: tl.tensor,
    TOKENS_PER_PARTIAL: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
) -> None:
    partial = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    live_columns = columns < out_features
    gain = tl.load(gain_ptr + columns, live_columns)[None, :]

    dgain = tl.zeros((BLOCK_TOKENS, BLOCK_OUT), tl.float32)
    for start in range(0, TOKENS_PER_PARTIAL, BLOCK_TOKENS):
        rows = partial * TOKENS_PER_PARTIAL + start + tl.arange(0, BLOCK_TOKENS)
        live = (rows[:, None] < tokens) & live_columns[None, :]
        offsets = rows[:, None] * out_features + columns[None, :]
        dy = tl.load(dy_ptr + offsets, live, other=0.0).to(tl.float32)
        dgain += dy * tl.load(z_ptr + offsets, live, other=0.0).to(tl.float32)
        tl.store(dz_ptr + offsets, (dy * gain).to(dz_ptr.dtype.element_ty), live)
    tl.store(partials_ptr + partial * out_features + columns, tl.sum(dgain, axis=0), live_columns)


def compose_backward(dy: Tensor, z: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    tokens, out_features = z.shape
    grid = (triton.cdiv(tokens, TOKENS_PER_PARTIAL), triton.cdiv(out_features, BLOCK_OUT))
    dz = torch.empty_like(z)
    # Partial sums instead of atomics keep the magnitude gradient the same from run to run.
    partials = gain.new_empty(grid[0], out_features)
    compose_backward_kernel[grid](
        dy.contiguous(),
        z,
        gain,
        dz,
        partials,
        tokens,
        out_features,
        TOKENS_PER_PARTIAL,
        BLOCK_TOKENS,
        BLOCK_OUT,
        num_warps=NUM_WARPS,
    )
    return dz, partials.sum(0)
