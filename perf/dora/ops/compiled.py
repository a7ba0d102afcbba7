"""The norm as a torch.library operator, which torch.compile calls without looking inside."""

from typing import Any

import torch
from torch import Tensor

from perf.dora.ops.backends import backend_for
from perf.dora.ops.norm import Gains, layer_gains
from perf.dora.ops.torch_backend import sum_dtype
from perf.dora.state import states


# A CUDA graph would replay whatever the window held when it was captured.
@torch.library.custom_op("dorabench::row_norms", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def row_norms(
    weight: Tensor,
    sources: list[Tensor],
    adapter: str,
    scaling: float,
    dtype: torch.dtype,
    torch_only: bool,
    handle: Tensor,
    ticket: Tensor | None,
) -> Tensor:
    """`sources` are the stored weight, A, B and the magnitude. `handle` finds the layer's reuse window.

    There is a `ticket` if compiled code has opened the pass.
    """
    backend, (_, a, b, magnitude) = backend_for(torch_only, weight.device, weight.dtype, dtype), sources

    def compute() -> Gains:
        return layer_gains(backend, weight, a, b, magnitude, scaling, dtype)

    if (state := states.find(handle)) is None:
        return compute().norms
    state.record(backend.name)
    current = state.stack.compiled_pass if state.stack and ticket is not None else state.current_pass()
    # A copy, because compiled code may overwrite what an operator returns.
    return state.reused(current, (adapter, scaling, weight.dtype, dtype), sources, compute).norms.clone()


@row_norms.register_fake
def _(
    weight: Tensor, sources: list[Tensor], adapter: str, scaling: float, dtype: torch.dtype, *_: Any
) -> Tensor:
    return weight.new_empty(weight.shape[0], dtype=sum_dtype(dtype))
