"""A gated MLP's only elementwise passes of its own width: one forward and one backward."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from perf.dora.ops.gate import Gate
from perf.dora.ops.kernels.dropout import is_kept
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
from perf.dora.ops.torch_backend import MASK_LEVELS


@triton.jit
def opening(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each activation is x times a share between 0 and 1. This gives that share, and its derivative."""
    if ACTIVATION == "silu":
        share = tl.sigmoid(x)
        slope = share * (1.0 - share)
    elif ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)  # 1 / √2
        slope = tl.exp(-0.5 * x * x) * 0.3989422804014327  # 1 / √(2π)
    else:  # (1 + tanh u) / 2 is the sigmoid of 2u, and the factor is 2·√(2 / π)
        share = tl.sigmoid(1.5957691216057308 * x * (1.0 + 0.044715 * x * x))
        slope = share * (1.0 - share) * 1.5957691216057308 * (1.0 + 3 * 0.044715 * x * x)
    return share, slope


@triton.jit
def rounded(x: tl.tensor, like_ptr: tl.tensor) -> tl.tensor:
    """As the unfused MLP rounds what passes through memory, so that a fresh adapter changes nothing."""
    return x.to(like_ptr.dtype.element_ty).to(tl.float32)


@triton.jit
def own_gain(gain_ptr: tl.tensor, first: tl.tensor, width: tl.tensor) -> tl.tensor:
    gain = 1.0
    if gain_ptr is not None:
        gain = load_wide(gain_ptr + first + own_columns(), own_columns() < width)
    return gain


@triton.jit(do_not_specialize=["tokens", "dropped_levels"])
def activate_kernel(
    z_gate_ptr: tl.tensor,
    z_up_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    h_ptr: tl.tensor,
    dropped_ptr: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    z_stride: tl.tensor,
    first_of_gate: tl.tensor,
    dropped_levels: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> None:
    columns = own_columns()
    gain_gate, gain_up = (
        own_gain(gain_ptr, first_of_gate, width),
        own_gain(gain_ptr, width - first_of_gate, width),
    )
    for start in range(0, PROGRAM_TOKENS, BLOCK_TOKENS):
        rows = own_rows(start)
        live = (rows < tokens) & (columns < width)
        in_z, in_h = rows * z_stride + columns, rows * width + columns
        gate = rounded(gain_gate * load_wide(z_gate_ptr + in_z, live), h_ptr)
        up = rounded(gain_up * load_wide(z_up_ptr + in_z, live), h_ptr)
        h = rounded(gate * opening(gate, ACTIVATION)[0], h_ptr) * up
        tl.store(h_ptr + in_h, h, live)
        if mask_ptr is not None:
            kept = is_kept(mask_ptr, rows, live, width, dropped_levels)
            tl.store(dropped_ptr + in_h, tl.where(kept, h, 0.0), live)


def _constants(gate: Gate, zs: Sequence[Tensor], width: int, p: float) -> tuple[int | str, ...]:
    return width, zs[0].shape[1], 0 if gate.is_first else width, round(p * MASK_LEVELS), gate.name


def activate(
    gate: Gate, zs: Sequence[Tensor], gain: Tensor | None, mask: Tensor | None, p: float, h: Tensor
) -> Tensor:
    (tokens, width), dropped = h.shape, h if mask is None else torch.empty_like(h)
    tensors = *gate.split(zs), gain, mask, h, None if mask is None else dropped
    launch(activate_kernel, tiles(h), tensors, (tokens,), _constants(gate, zs, width, p))
    return dropped


@triton.jit(do_not_specialize=["tokens", "dropped_levels"])
def activate_backward_kernel(
    z_gate_ptr: tl.tensor,
    z_up_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    dh_ptr: tl.tensor,
    ddropped_ptr: tl.tensor,
    dz_gate_ptr: tl.tensor,
    dz_up_ptr: tl.tensor,
    dropped_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    z_stride: tl.tensor,
    first_of_gate: tl.tensor,
    dropped_levels: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> None:
    columns = own_columns()
    gain_gate, gain_up = (
        own_gain(gain_ptr, first_of_gate, width),
        own_gain(gain_ptr, width - first_of_gate, width),
    )
    dgain_gate = tl.zeros((BLOCK_TOKENS, BLOCK_COLUMNS), tl.float32)
    dgain_up = tl.zeros((BLOCK_TOKENS, BLOCK_COLUMNS), tl.float32)
    for start in range(0, PROGRAM_TOKENS, BLOCK_TOKENS):
        rows = own_rows(start)
        live = (rows < tokens) & (columns < width)
        in_z, in_h = rows * z_stride + columns, rows * width + columns
        z_gate, z_up = load_wide(z_gate_ptr + in_z, live), load_wide(z_up_ptr + in_z, live)
        gate, up = rounded(gain_gate * z_gate, dropped_ptr), rounded(gain_up * z_up, dropped_ptr)
        share, slope = opening(gate, ACTIVATION)
        opened = rounded(gate * share, dropped_ptr)

        dropped, dh = opened * up, load_wide(dh_ptr + in_h, live)
        if mask_ptr is not None:
            kept = is_kept(mask_ptr, rows, live, width, dropped_levels)
            dropped = tl.where(kept, dropped, 0.0)
            dh += tl.where(kept, load_wide(ddropped_ptr + in_h, live), 0.0)
        tl.store(dropped_ptr + in_h, dropped, live)
        dgate, dup = dh * up * (share + gate * slope), dh * opened
        dgain_gate += dgate * z_gate
        dgain_up += dup * z_up
        tl.store(dz_gate_ptr + in_z, dgate * gain_gate, live)
        tl.store(dz_up_ptr + in_z, dup * gain_up, live)
    if gain_ptr is not None:
        partials = partials_ptr + tl.program_id(0).to(tl.int64) * 2 * width + columns
        tl.store(partials + first_of_gate, tl.sum(dgain_gate, 0, keep_dims=True), columns < width)
        tl.store(partials + (width - first_of_gate), tl.sum(dgain_up, 0, keep_dims=True), columns < width)


def activate_backward(
    gate: Gate,
    zs: Sequence[Tensor],
    gain: Tensor | None,
    mask: Tensor | None,
    p: float,
    dh: Tensor,
    ddropped: Tensor | None,
) -> tuple[Sequence[Tensor], Tensor | None, Tensor]:
    (tokens, width), grid = dh.shape, tiles(dh)
    dzs, dropped = [torch.empty_like(z) for z in zs], torch.empty_like(dh)
    partials = None if gain is None else gain.new_empty((grid[0], 2 * width))
    tensors = *gate.split(zs), gain, mask, dh, ddropped, *gate.split(dzs), dropped, partials
    launch(activate_backward_kernel, grid, tensors, (tokens,), _constants(gate, zs, width, p))
    return dzs, None if partials is None else partials.sum(0), dropped
