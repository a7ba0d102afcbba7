"""A unit under autograd.

Only activations go through `save_for_backward`. Under checkpointing each tensor there costs three calls into
Python, and weights would not be recomputed anyway.

Non-reentrant checkpointing stops recomputing as soon as the last tensor has been saved. So a checkpointed MLP
hands its tensors to autograd first and runs `down` afterwards, which a recomputation then never reaches. The
backward pass still needs down's hidden state, and for DoRA its z. They are kept from the forward pass where
memory is spare, and otherwise computed then. Plain LoRA never repeats down's base product.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perf.dora.ops import modes
from perf.dora.ops.higher_order import backward_under_autograd
from perf.dora.ops.projections import Parameters, Projections, Results, Upstream, casts
from perf.dora.ops.spare import Budget
from perf.dora.ops.torch_backend import cast, sum_dtype
from perf.dora.ops.units import GatedMlp, Saved, Tensors, Unit, counts, flat, regrouped, unit_of
from perf.dora.state import LayerState

INPUT_CHANGED = (
    "The input of a fused layer was modified by an inplace operation, as in `h += layer(h)`, and the "
    "backward pass needs it unchanged. Write `h = h + layer(h)`, or give the layer `h.clone()`."
)
DRAWS_ANEW = (
    "This model's checkpoints do not restore the random state, as accelerate's for FSDP2 do not. Their "
    "recomputation draws other dropout masks, so the gradients are wrong, fused or not. Use "
    "transformers' gradient_checkpointing instead, or set lora_dropout to 0."
)
_version_of = attrgetter("_version")


class Call(NamedTuple):
    state: LayerState  # of the layer or block
    parameters: Sequence[Parameters]
    # The backward pass holds on to no weight that the norms had unpacked, and may have to cast A and B again.
    for_forward: Unit
    for_backward: Unit


@dataclass(slots=True)
class Memo:
    """What a backward pass needs beside its saved tensors."""

    parameters: Sequence[Parameters]
    unit: Unit
    versions: list[int]
    counts: list[tuple[int, int]]
    runs_down_late: bool
    input_version: tuple[Tensor, int] | None
    kept_down: Results | None = None


def run(call: Call, x: Tensor, masks: Tensors, budget: Budget | None, may_skip_down: bool = True) -> Tensors:
    unit, state, needs_graph = call.for_forward, call.state, torch.is_grad_enabled()
    x = cast(x, unit.groups[0].settings.dtypes.base)
    outputs, saved = unit.allocate(x, needs_graph)
    if not needs_graph:
        unit.forward(x, masks, outputs, saved)
        return outputs

    in_checkpoint = modes.in_checkpoint()
    if masks and in_checkpoint and modes.checkpoint_draws_anew():
        warnings.warn(DRAWS_ANEW, stacklevel=1)
        budget = None  # what is kept would belong to other masks than what is recomputed
    late = unit.gate is not None and may_skip_down and in_checkpoint
    version = (_counter_of(x), x._version) if modes.saving_hooks() else None
    memo = Memo(
        call.parameters, call.for_backward, _versions(call.for_backward), counts(saved), late, version
    )
    parameters = [each for group in call.parameters for kind in group for each in kind]
    outputs = _apply((unit, memo, masks, outputs, saved), x, *parameters)
    if late and isinstance(unit, GatedMlp):
        with torch.no_grad():
            unit.second_half(masks, [outputs[0].detach()], saved)
        if modes.in_backward_pass():  # it has gone on, as into Gemma's last norm, so keeping gains nothing
            state.ends_checkpoint = False
        elif state.ends_checkpoint and budget and (kept := budget.keep_down(flat(saved[1:]))):
            (memo.kept_down,) = regrouped(iter(kept), memo.counts[1:])
    return outputs


def _counter_of(x: Tensor) -> Tensor:
    """It shares x's count of changes, but not its memory. Autograd checks nothing that a hook has saved."""
    counter = x.detach()
    counter.data = x.new_empty(0)
    return counter


class FusedUnit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, arguments: Any, x: Tensor, *_parameters: Tensor | None) -> tuple[Tensor, ...]:
        unit, ctx.memo, masks, outputs, saved = arguments
        if ctx.memo.runs_down_late:
            unit.first_half(x, masks, saved)
        else:
            unit.forward(x, masks, outputs, saved)
        ctx.save_for_backward(x, *flat(saved), *masks)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        x, saved, masks = _unpacked(ctx)
        memo, unit = ctx.memo, ctx.memo.unit
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.memo = None  # or it would live for as long as the loss does
        if memo.versions:
            if memo.versions != _versions(unit):
                raise RuntimeError("An adapter was modified in place between its forward and backward pass.")
            unit = unit_of([_with_casts(layers) for layers in unit.groups], unit.gate)
        if torch.is_grad_enabled() or modes.transforms_active() or modes.is_batched(dys[0]):
            return None, *backward_under_autograd(unit, x, masks, memo.parameters, dys)

        if memo.kept_down:
            saved = saved[0], memo.kept_down
        elif memo.runs_down_late and not _was_written(saved[1].hidden):
            unit.second_half(masks, (), saved)
        dx, groups = unit.backward(x, masks, saved, dys, ctx.needs_input_grad[1])
        gradients = [None, dx if dx is None else dx.view(x.shape)]
        for layers, own, (da, upstream) in zip(unit.groups, memo.parameters, groups, strict=True):
            gradients += _for_each_parameter(layers, own, da, upstream)
        return tuple(gradients)


def _unpacked(ctx: Any) -> tuple[Tensor, Saved, Tensors]:
    """The input, what the unit saved, and the masks."""
    try:
        x = next(tensors := iter(ctx.saved_tensors))
    except RuntimeError as error:
        if "modified by an inplace operation" in str(error):
            raise RuntimeError(INPUT_CHANGED) from error
        raise
    if ctx.memo.input_version:
        # A recomputation that stops before the change leaves x as it was.
        counter, version = ctx.memo.input_version
        if version != counter._version and version != x._version:
            raise RuntimeError(INPUT_CHANGED)
    return x, regrouped(tensors, ctx.memo.counts), list(tensors)


def _was_written(allocated: Tensor) -> bool:
    """Only the tensor can tell how far the recomputation that allocated it has gone."""
    return allocated._version > 0


# Straight into C++. The Python around it serves torch.func, whose transforms never come this far.
_apply = super(torch.autograd.Function, FusedUnit).apply


def _with_casts(layers: Projections) -> Projections:
    return layers._replace(casts=casts(layers.casts.a, layers.casts.b, layers.settings.dtypes.adapter))


def _versions(unit: Unit) -> list[int]:
    """Of the A and B that are used as they are, for the check that autograd makes on what it saves."""
    uncast = [layers.casts for layers in unit.groups if layers.casts.joined_a is None]
    return [_version_of(each) for casts in uncast for each in (*casts.a, *casts.b)]


def _for_each_parameter(
    layers: Projections, parameters: Parameters, da: Tensor, upstream: Upstream
) -> list[Tensor | None]:
    """Cast while they are still joined, where autograd would cast one by one."""
    widths, dtype = layers.settings.widths, parameters.a[0].dtype
    joined = [da, upstream.db]
    if da.dtype is not dtype and da.dtype is upstream.db.dtype:  # in one operation
        joined = [torch.empty_like(each, dtype=dtype) for each in joined]
        torch._foreach_copy_(joined, [da, upstream.db])
    joined = [cast(each, dtype) for each in joined]
    if layers.gains and upstream.dgain is not None:
        joined.append(cast(upstream.dgain.div_(layers.gains.norms), parameters.magnitudes[0].dtype))
    gradients: list[Tensor | None] = list(joined)
    if len(widths) > 1:
        gradients = [*joined[0].chunk(len(widths))]
        gradients += [part for each in joined[1:] for part in each.split_with_sizes(widths)]
    for bias, dy in zip(parameters.biases, upstream.dys, strict=True):
        is_trained = bias is not None and bias.requires_grad
        gradients.append(dy.sum(0, dtype=sum_dtype(dy.dtype)) if is_trained else None)
    return gradients
