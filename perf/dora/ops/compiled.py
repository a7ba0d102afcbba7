"""The eager code as torch.library operators, which torch.compile calls without looking inside.

Each costs tens of microseconds of Python, so eager calls do not go through them.
"""

from typing import Any

import torch
from torch import Tensor

from perf.dora.ops import linear as eager
from perf.dora.ops.backends import backend_for
from perf.dora.ops.dropout import Dropout
from perf.dora.ops.norm import prepare
from perf.dora.ops.torch_backend import sum_dtype
from perf.dora.state import LayerState


# A CUDA graph would replay whatever the window held when it was captured.
@torch.library.custom_op("dorabench::row_norms", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def row_norms(
    weight: Tensor,
    sources: list[Tensor],
    scaling: float,
    dtype: torch.dtype,
    torch_only: bool,
    handle: Tensor,
) -> Tensor:
    """`sources` are the stored weight, A, B and the magnitude. `handle` finds the layer's reuse window."""
    backend, (_, a, b, magnitude) = backend_for(torch_only, weight.device, weight.dtype, dtype), sources

    def compute() -> Any:
        return prepare(backend, weight, a, b, magnitude, scaling, dtype)

    if (state := LayerState.with_handle(handle)) is None:
        return compute().norms
    state.record(backend.name)
    # A copy, because compiled code may overwrite what an operator returns.
    return state.reused(sources, scaling, weight.dtype, dtype, compute).norms.clone()


@row_norms.register_fake
def _(weight: Tensor, sources: list[Tensor], scaling: float, dtype: torch.dtype, *_: Any) -> Tensor:
    return weight.new_empty(weight.shape[0], dtype=sum_dtype(dtype))


def _call(
    x: Tensor, a: Tensor, b: Tensor, gain: Tensor, mask: Tensor | None, *settings: Any
) -> eager.LayerCall:
    scaling, p, formula, output_dtype, torch_only = settings
    backend = backend_for(torch_only, x.device, x.dtype, a.dtype)
    dropout = None if mask is None else Dropout(mask, p, formula)
    return eager.LayerCall(backend, a, b, gain.contiguous(), scaling, dropout, output_dtype)


@torch.library.custom_op("dorabench::linear", mutates_args=())
def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    a: Tensor,
    b: Tensor,
    gain: Tensor,
    mask: Tensor | None,
    scaling: float,
    p: float,
    formula: str,
    output_dtype: torch.dtype,
    torch_only: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    call = _call(x, a, b, gain, mask, scaling, p, formula, output_dtype, torch_only)
    return eager.forward(x, weight, bias, call)


@linear.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    tokens, out_features, output_dtype = x.numel() // x.shape[-1], weight.shape[0], rest[-2]
    y = x.new_empty((*x.shape[:-1], out_features), dtype=output_dtype)
    return y, a.new_empty(tokens, a.shape[0]), a.new_empty(tokens, out_features)


@torch.library.custom_op("dorabench::linear_backward", mutates_args=())
def linear_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    hidden: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    gain: Tensor,
    mask: Tensor | None,
    scaling: float,
    p: float,
    formula: str,
    output_dtype: torch.dtype,
    torch_only: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Without `weight`, the gradient of x is empty."""
    call = _call(x, a, b, gain, mask, scaling, p, formula, output_dtype, torch_only)
    dx, da, db, dgain = eager.backward(dy, x, weight, hidden, z, call)
    return x.new_empty(0) if dx is None else dx.to(x.dtype), da, db.to(b.dtype), dgain


@linear_backward.register_fake
def _(dy: Tensor, x: Tensor, weight: Tensor | None, hidden: Tensor, z: Tensor, *rest: Any) -> Any:
    dx = x.new_empty(0 if weight is None else x.shape)
    return dx, *(tensor.new_empty(tensor.shape) for tensor in rest[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    (x, weight, _, a, b, gain, mask, *ctx.settings), (_, hidden, z) = inputs, output
    ctx.save_for_backward(x, weight if x.requires_grad else None, hidden, z, a, b, gain, mask)
    ctx.mark_non_differentiable(hidden, z)


def _backward(ctx: Any, dy: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    dx, da, db, dgain = linear_backward(dy, *ctx.saved_tensors, *ctx.settings)
    needs_x, _, needs_bias, *_ = ctx.needs_input_grad
    dbias = eager.bias_gradient(dy) if needs_bias else None
    return dx if needs_x else None, None, dbias, da, db, dgain, None, *(None for _ in ctx.settings)


linear.register_autograd(_backward, setup_context=_save)
