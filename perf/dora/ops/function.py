"""A unit under autograd.

Only activations go through `save_for_backward`. Under checkpointing each tensor there costs three calls into
Python, and weights would not be recomputed anyway.

Non-reentrant checkpointing stops recomputing as soon as the last tensor has been saved. So a checkpointed MLP
hands its tensors to autograd first and runs `down` afterwards, which a recomputation then never reaches. The
backward pass still needs down's hidden state, and for DoRA its z. They are kept from the forward pass where
memory is spare, and otherwise computed then. Plain LoRA never repeats down's base product.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perf.dora.ops import modes
from perf.dora.ops.higher_order import backward_under_autograd
from perf.dora.ops.projections import Parameters, Projections, Upstream, casts
from perf.dora.ops.spare import Budget
from perf.dora.ops.torch_backend import cast, sum_dtype
from perf.dora.ops.units import GatedMlp, Tensors, Unit, unit_of
from perf.dora.state import LayerState

INPUT_CHANGED = (
    "The input of a fused layer was modified by an inplace operation, as in `h += layer(h)`, and the "
    "backward pass needs it unchanged. Write `h = h + layer(h)`, or give the layer `h.clone()`."
)
_version_of = attrgetter("_version")


class Call(NamedTuple):
    state: LayerState  # of the layer or block
    parameters: Sequence[Parameters]
    # The backward pass holds on to no weight that the norms had unpacked, and may have to cast A and B again.
    for_forward: Unit
    for_backward: Unit


def run(call: Call, x: Tensor, masks: Tensors, budget: Budget | None, may_skip_down: bool = True) -> Tensors:
    unit, state, needs_graph = call.for_forward, call.state, torch.is_grad_enabled()
    x = cast(x, unit.groups[0].settings.dtypes.base)
    outputs, saved = unit.allocate(x, needs_graph)
    if not needs_graph:
        unit.forward(x, masks, outputs, saved)
        return outputs

    late = unit.gate is not None and may_skip_down and modes.in_checkpoint()
    parameters = [each for group in call.parameters for kind in group for each in kind]
    outputs = _apply((call, masks, outputs, saved, late), x, *parameters)
    if late and isinstance(unit, GatedMlp):
        with torch.no_grad():
            unit.second_half(masks, [outputs[0].detach()], saved)
        if modes.in_backward_pass():  # it has gone on, as into Gemma's last norm, so keeping gains nothing
            state.ends_checkpoint = False
        elif state.ends_checkpoint and budget and (ctx := outputs[0].grad_fn):
            ctx.kept = budget.keep_down(saved[-unit.saved_by_down :])
    return outputs


class FusedUnit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, arguments: Any, x: Tensor, *_parameters: Tensor | None) -> tuple[Tensor, ...]:
        (_, parameters, for_forward, unit), masks, outputs, saved, is_late = arguments
        if is_late:
            for_forward.first_half(x, masks, saved)
        else:
            for_forward.forward(x, masks, outputs, saved)
        seeds = masks if masks and masks[0].dtype is torch.int64 else ()  # eight bytes each
        ctx.save_for_backward(x, *saved, *masks[len(seeds) :])
        ctx.kept, ctx.rest = (
            None,
            (parameters, unit, _versions(unit), len(saved), seeds, is_late),
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        try:
            x, *tensors = ctx.saved_tensors
        except RuntimeError as error:
            if "modified by an inplace operation" in str(error):
                raise RuntimeError(INPUT_CHANGED) from error
            raise
        (parameters, unit, versions, count, seeds, is_late), kept = ctx.rest, ctx.kept
        saved, masks = tensors[:count], seeds or tensors[count:]
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.rest = ctx.kept = None  # or they would live for as long as the loss does
        if versions:
            if versions != _versions(unit):
                raise RuntimeError("An adapter was modified in place between its forward and backward pass.")
            unit = unit_of([_with_casts(layers) for layers in unit.groups], unit.gate)
        if torch.is_grad_enabled() or modes.transforms_active() or modes.is_batched(dys[0]):
            return None, *backward_under_autograd(unit, x, masks, parameters, dys)

        if kept:
            saved[-len(kept) :] = kept
        elif is_late and not saved[-unit.saved_by_down]._version:  # nothing has been written to it
            unit.second_half(masks, (), saved)
        dx, groups = unit.backward(x, masks, saved, dys, ctx.needs_input_grad[1])
        gradients = [None, dx if dx is None else dx.view(x.shape)]
        for layers, own, (da, upstream) in zip(unit.groups, parameters, groups, strict=True):
            gradients += _for_each_parameter(layers, own, da, upstream)
        return tuple(gradients)


# Straight into C++. The Python around it serves torch.func, whose transforms never come this far.
_apply = super(torch.autograd.Function, FusedUnit).apply


def _with_casts(layers: Projections) -> Projections:
    return layers._replace(casts=casts(layers.casts.a, layers.casts.b, layers.settings.dtypes.adapter))


def _versions(unit: Unit) -> list[int]:
    """Of the A and B that are used as they are, for the check that autograd makes on what it saves."""
    uncast = [layers.casts for layers in unit.groups if layers.casts.joined_a is None]
    return [_version_of(each) for casts in uncast for each in (*casts.a, *casts.b)]


def bias_gradient(dy: Tensor) -> Tensor:
    return dy.sum(0, dtype=sum_dtype(dy.dtype))


def _for_each_parameter(
    layers: Projections, parameters: Parameters, da: Tensor, upstream: Upstream
) -> list[Tensor | None]:
    """Cast while they are still joined, where autograd would cast one by one."""
    widths, dtype = layers.settings.widths, parameters.a[0].dtype
    joined = [cast(da, dtype), cast(upstream.db, dtype)]
    if layers.gains and upstream.dgain is not None:
        joined.append(cast(upstream.dgain.div_(layers.gains.norms), parameters.magnitudes[0].dtype))
    gradients: list[Tensor | None] = list(joined)
    if len(widths) > 1:
        gradients = [*joined[0].chunk(len(widths))]
        gradients += [part for each in joined[1:] for part in each.split_with_sizes(widths)]
    for bias, dy in zip(parameters.biases, upstream.dys, strict=True):
        gradients.append(bias_gradient(dy) if bias is not None and bias.requires_grad else None)
    return gradients
