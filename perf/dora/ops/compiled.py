"""The eager code as torch.library operators, which torch.compile calls without looking inside.

Each costs tens of microseconds of Python, so eager calls do not go through them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from perf.dora.ops.backends import backend_for, checked
from perf.dora.ops.dropout import Dropout
from perf.dora.ops.function import bias_gradient
from perf.dora.ops.gate import Gate
from perf.dora.ops.norm import Gains, layer_gains
from perf.dora.ops.projections import Casts, Dtypes, Frozen, Projections, Settings
from perf.dora.ops.torch_backend import joined, sum_dtype
from perf.dora.ops.units import Unit, places_of, unit_of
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


# An operator takes only lists of tensors and of numbers. These have an entry for each layer, `down` last.
# A layer without a bias has an empty one.
UNIT = """Tensor x, Tensor[] weights, Tensor[] biases, Tensor[] a, Tensor[] b, Tensor[] gains,
    Tensor[] masks, float[] scalings, float[] dropouts, str formula, str activation, bool gate_is_first,
    ScalarType output_dtype, bool torch_only"""


def _unit(x: Tensor, *arguments: Any, is_real: bool = True) -> Unit:
    weights, biases, a, b, gain, _, scalings, dropouts, formula, activation, *rest = arguments
    gate_is_first, output_dtype, torch_only = rest
    backend = backend_for(torch_only or not is_real, x.device, x.dtype, a[0].dtype)
    dtypes = Dtypes(x.dtype, a[0].dtype, x.dtype, output_dtype)

    def group(own: slice) -> Projections:
        dropout = Dropout(p, formula, x.dtype) if (p := dropouts[own][0]) else None
        widths = tuple(weight.shape[0] for weight in weights[own])
        settings = Settings(
            backend, dtypes, a[own][0].shape[0], widths, tuple(scalings[own]), dropout, bool(gain)
        )
        each = [part.contiguous() for part in gain[own]]
        # Autograd divides the gains' gradients by the norms, outside the operator.
        own_gains = Gains(x.new_empty(0), joined(each), each) if gain else None
        own_biases = [bias if bias.numel() else None for bias in biases[own]]
        return Projections(
            settings, list(map(Frozen, weights[own])), own_biases, Casts(a[own], b[own]), own_gains
        )

    gate = Gate(activation, gate_is_first) if activation else None
    groups = [group(own) for own in places_of(gate)]
    settings = checked(
        [each.settings for each in groups], gate, x, [b for each in groups for b in each.biases]
    )
    return unit_of([each._replace(settings=own) for each, own in zip(groups, settings, strict=True)], gate)


@torch.library.custom_op("dorabench::unit", mutates_args=(), schema=f"({UNIT}, Tensor[] handles) -> Tensor[]")
def unit(x: Tensor, *arguments: Any) -> list[Tensor]:
    """The outputs, and then what is saved. `handles` find the records of the layers and their block."""
    *arguments_, handles = arguments
    own = _unit(x, *arguments_)
    for state in filter(None, map(states.find, handles)):
        state.record(own.groups[0].settings.backend.name)
    outputs, saved = own.allocate(x, for_backward=True)
    own.forward(x, arguments[5], outputs, saved)
    return [*outputs, *saved]


@unit.register_fake
def _(x: Tensor, *arguments: Any) -> list[Tensor]:
    outputs, saved = _unit(x, *arguments[:-1], is_real=False).allocate(x, for_backward=True)
    return [*outputs, *saved]


@torch.library.custom_op(
    "dorabench::unit_backward",
    mutates_args=(),
    schema=f"(Tensor[] dys, Tensor[] saved, bool needs_dx, {UNIT}) -> Tensor[]",
)
def unit_backward(
    dys: Sequence[Tensor], saved: Sequence[Tensor], needs_dx: bool, x: Tensor, *arguments: Any
) -> list[Tensor]:
    """The gradient of x, which is empty unless it is needed, and those of each A, B, gain and bias."""
    own = _unit(x, *arguments)
    dx, groups = own.backward(x, arguments[5], saved, dys, needs_dx)
    da, db, dgain, dbias = list[Tensor](), list[Tensor](), list[Tensor](), list[Tensor]()
    for layers, (joined_da, upstream) in zip(own.groups, groups, strict=True):
        widths = layers.settings.widths
        da += joined_da.chunk(len(widths))
        db += upstream.db.to(joined_da.dtype).split(widths)
        dgain += () if upstream.dgain is None else upstream.dgain.split(widths)
        pairs = zip(layers.biases, upstream.dys, strict=True)
        dbias += [bias_gradient(dy).to(bias.dtype) for bias, dy in pairs if bias is not None]
    # Copies, because no output of an operator may be a view of another.
    parts = [each.clone() for each in (*da, *db, *dgain, *dbias)]
    return [x.new_empty(0) if dx is None else dx.to(x.dtype).view(x.shape), *parts]


@unit_backward.register_fake
def _(
    dys: Any, saved: Any, needs_dx: bool, x: Tensor, _weights: Any, biases: Any, *rest: Any
) -> list[Tensor]:
    trained = [*rest[0], *rest[1], *rest[2], *(bias for bias in biases if bias.numel())]
    return [x.new_empty(x.shape if needs_dx else 0), *(each.new_empty(each.shape) for each in trained)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, weights, biases, a, b, gain, masks, *ctx.settings, handles = inputs
    ctx.outputs = 1 if ctx.settings[3] else len(weights)
    lists = [x], output[ctx.outputs :], weights, biases, a, b, gain, masks
    ctx.lengths, ctx.handles = list(map(len, lists)), len(handles)
    ctx.save_for_backward(*(each for tensors in lists for each in tensors))
    ctx.mark_non_differentiable(*output[ctx.outputs :])


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    flat, needs_dx = iter(ctx.saved_tensors), ctx.needs_input_grad[0]
    (x,), saved, *lists = ([next(flat) for _ in range(length)] for length in ctx.lengths)
    weights, biases, a, b, gain, masks = lists
    dx, *rest = unit_backward(gradients[: ctx.outputs], saved, needs_dx, x, *lists, *ctx.settings)
    found = iter(rest)
    da, db, dgain, dbias = (
        [next(found) if t.numel() else None for t in kind] for kind in (a, b, gain, biases)
    )
    unused = [None] * len(ctx.settings)
    dweights, dmasks, dhandles = ([None] * length for length in (len(weights), len(masks), ctx.handles))
    return dx if needs_dx else None, dweights, dbias, da, db, dgain, dmasks, *unused, dhandles


unit.register_autograd(_backward, setup_context=_save)
