"""From linear layers to the unit that computes them: one layer, several that read one input, or a gated MLP.

With a `Gate`, the last of the layers is the MLP's `down`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

from torch import Tensor

from perf.dora.layers.adapter import DISABLED, Adapter, Unsupported
from perf.dora.layers.base import UNUSUAL_INPUT, autocast_dtype, pefts_cache_is_on
from perf.dora.layers.guard import Guard
from perf.dora.ops import dropout, function, modes, norm
from perf.dora.ops.backends import backend_for, checked
from perf.dora.ops.gate import Gate
from perf.dora.ops.projections import Casts, Frozen, Parameters, Projections, Settings, casts
from perf.dora.ops.selective import hidden_from_policy, is_selective
from perf.dora.ops.units import Tensors, Unit, places_of, unit_of
from perf.dora.passes.stack import Pass
from perf.dora.profiling import LAYER_SPAN, span
from perf.dora.state import LayerState

UNLIKE = "its layers differ in method, rank, dropout, dtype or device"


class Plan(NamedTuple):
    """What was decided for a call. It serves later ones too, for as long as its guard holds."""

    settings: Sequence[Settings]  # of each group of layers that read one input
    formats: Sequence[tuple[Any, ...]]  # for each layer, the rest of its `Frozen`
    key: Any  # all that its norms and casts depend on, beside the weights
    sizes: tuple[int, ...]  # each layer's inputs and outputs
    guard: Guard | None


@dataclass
class Prepared:
    """What a reuse window keeps of a unit."""

    gains: Sequence[norm.Gains] = ()
    # These only while memory is spare.
    casts: Sequence[Casts] = ()
    call: tuple[Plan, function.Call] | None = None


def require_alike(adapters: Sequence[Adapter], gate: Gate | None) -> None:
    """Layers that read one input share their products. An MLP's `down` may have its own rank and dropout."""
    kinds = [(each.magnitude is None, each.dtype, each.device) for each in adapters]
    sizes = [(each.a.shape, each.dropout) for each in adapters[places_of(gate)[0]]]
    if any(kind != kinds[0] for kind in kinds) or any(size != sizes[0] for size in sizes):
        raise Unsupported(UNLIKE)


def run(state: LayerState, layers: Sequence[Any], x: Tensor, gate: Gate | None = None) -> Tensors:
    """For the layer or block that owns `state`. Raises `Unsupported`, before it has computed anything."""
    if layers[0]._disable_adapters:  # as in DPO's reference pass, which should not wait for a decision
        raise Unsupported(DISABLED)
    current, is_recomputed = state.current_pass(), modes.in_backward_pass()
    ready = current.calls.pop(id(state), None) if current and is_recomputed else None
    if ready and ready[0] == (x.shape, x.dtype):
        with span(LAYER_SPAN, *ready[1].sizes):
            return _run_call(state, ready[2], x, current)

    plan = state.plan
    if plan is None or (weights := plan.guard.weights_if_it_holds(layers, x)) is None:
        plan, weights = _plan(state, layers, x, gate)
    backend = plan.settings[0].backend.name
    for layer in layers:
        layer.fused_state.last_backend = backend
    if budget := current.budget if current else None:
        budget.devices.add(x.device)

    with span(LAYER_SPAN, *plan.sizes):
        if is_selective():
            with hidden_from_policy() as show_products:
                call = _prepared_call(state, plan, layers, weights, gate, current)
                with show_products:
                    return function.run(call, x, call.for_forward.draw(x), budget, may_skip_down=False)
        call = _prepared_call(state, plan, layers, weights, gate, current)
        if current and current.keeps_casts and not is_recomputed and modes.in_checkpoint():
            # The backward pass holds all of this anyway. A unit that is called twice prepares anew.
            again = (x.shape, x.dtype), plan, call._replace(for_forward=call.for_backward)
            current.calls[id(state)] = None if id(state) in current.calls else again
        return _run_call(state, call, x, current)


def _run_call(state: LayerState, call: function.Call, x: Tensor, current: Pass | None) -> Tensors:
    draw = call.for_forward.draw
    budget, padding = (current.budget, current.padding) if current else (None, None)
    # PEFT's random stream has a number for every position.
    draws_padding = state.options.dropout == "peft"
    if padding and draws_padding and padding.is_flat(x):
        padded = x.new_empty((*padding.live.shape, *x.shape[2:]))
        return function.run(call, x, list(map(padding.rows, draw(padded))), budget)
    if not (padding and padding.fits(x)):
        return function.run(call, x, draw(x), budget)
    if not padding.skips(id(state)):
        return [padding.watch(id(state), y) for y in function.run(call, x, draw(x), budget)]
    rows = padding.take(x)
    masks = list(map(padding.rows, draw(x))) if draws_padding else draw(rows)
    return list(map(padding.spread, function.run(call, rows, masks, budget)))


def _prepared_call(
    state: LayerState,
    plan: Plan,
    layers: Sequence[Any],
    weights: Sequence[Tensor],
    gate: Gate | None,
    current: Pass | None,
) -> function.Call:
    # Plain LoRA has no norm, and its casts alone are not worth a look at the weights' values.
    prepared = state.reused(current, plan.key, weights, Prepared) if plan.settings[0].is_dora else Prepared()
    has_room = bool(current and current.keeps_casts)
    if prepared.call and prepared.call[0] is plan and (has_room or not layers[0].training):
        return prepared.call[1]
    was_reused, call = bool(prepared.gains), _call(state, plan, layers, weights, gate, prepared, has_room)
    if not has_room and layers[0].training:
        prepared.casts, prepared.call = (), None
    elif was_reused and call.for_forward is call.for_backward:
        # It holds the base weights. Those that are offloaded come as new tensors, and are never reused.
        prepared.call = plan, call
    return call


def _decide(
    state: LayerState, layers: Sequence[Any], x: Tensor, gate: Gate | None
) -> tuple[list[Adapter], Sequence[Settings]]:
    adapters = [layer.adapter_for(x) for layer in layers]
    require_alike(adapters, gate)
    if not x.ndim or x.shape[-1] != adapters[0].a.shape[1]:
        raise Unsupported(UNUSUAL_INPUT)

    settings: list[Settings] = []
    given, autocast = x.dtype, autocast_dtype(x)
    for place in places_of(gate):
        own, applied = layers[place], adapters[place]
        dtypes, *others = [
            layer.dtypes(given, autocast, each) for layer, each in zip(own, applied, strict=True)
        ]
        first = settings[0].dtypes if settings else dtypes
        products_differ = first.base != dtypes.base or first.adapter != dtypes.adapter
        if products_differ or any(other != dtypes for other in others):
            raise Unsupported(UNLIKE)
        backend = backend_for(state.options.backend == "torch", x.device, dtypes.base, dtypes.adapter)
        widths, scalings = tuple(each.b.shape[0] for each in applied), tuple(each.scaling for each in applied)
        dropped = dropout.dropout_for(applied[0].dropout, state.options.dropout, dtypes.dropout)
        rank, is_dora = applied[0].a.shape[0], applied[0].magnitude is not None
        settings.append(Settings(backend, dtypes, rank, widths, scalings, dropped, is_dora))
        given = dtypes.output
    return adapters, settings


def _plan(
    state: LayerState, layers: Sequence[Any], x: Tensor, gate: Gate | None
) -> tuple[Plan, list[Tensor]]:
    # Whether PEFT's cache takes a call is asked every time. DataParallel's replicas last for one call.
    is_kept = not (pefts_cache_is_on() or getattr(layers[0], "_is_replica", False))
    if not is_kept:
        state.plan = None
    adapters, settings = _decide(state, layers, x, gate)
    settings = checked(settings, gate, x, [layer.base().bias for layer in layers])
    frozen, names = [layer.frozen() for layer in layers], tuple(each.name for each in adapters)
    plan = Plan(
        settings,
        [each[1:] for each in frozen],
        (names, *((group.scalings, group.dtypes.base, group.dtypes.adapter) for group in settings)),
        tuple(size for each in adapters for size in (each.a.shape[1], each.b.shape[0])),
        Guard(layers, names, x) if is_kept else None,
    )
    if plan.guard:
        state.plan = plan
    for each in (state, *(layer.fused_state for layer in layers)):
        each.record(settings[0].backend.name)
    weights = (
        (each.a, each.b, each.magnitude, own.stored) for each, own in zip(adapters, frozen, strict=True)
    )
    return plan, [weight for own in weights for weight in own if weight is not None]


def _call(
    state: LayerState,
    plan: Plan,
    layers: Sequence[Any],
    weights: Sequence[Tensor],
    gate: Gate | None,
    prepared: Prepared,
    has_room: bool,
) -> function.Call:
    """Fills in what `prepared` lacks."""
    is_dora, places = plan.settings[0].is_dora, places_of(gate)
    step = 4 if is_dora else 3
    a, b, magnitudes, stored = (
        weights[::step],
        weights[1::step],
        weights[2::step] if is_dora else (),
        weights[step - 1 :: step],
    )
    frozen = unpacked = [Frozen(weight, *rest) for weight, rest in zip(stored, plan.formats, strict=True)]
    biases = [layer._modules["base_layer"].bias for layer in layers]
    parameters = [Parameters(a[own], b[own], magnitudes[own], biases[own]) for own in places]
    groups = list(zip(plan.settings, places, parameters, strict=True))

    if not prepared.casts:
        prepared.casts = [casts(own.a, own.b, settings.dtypes.adapter) for settings, _, own in groups]
    if is_dora and not prepared.gains:
        dense = [each.dense(plan.settings[0].dtypes.base) for each in frozen]
        unpacked = list(map(Frozen, dense))
        prepared.gains = [
            norm.gains(settings.backend, dense[place], used.a, used.b, own.magnitudes, settings.scalings)
            for (settings, place, own), used in zip(groups, prepared.casts, strict=True)
        ]

    def unit_with(bases: Sequence[Frozen], used: Sequence[Casts]) -> Unit:
        found = zip_longest(groups, used, prepared.gains)
        return unit_of(
            [Projections(s, bases[place], own.biases, c, g) for (s, place, own), c, g in found], gate
        )

    for_forward = for_backward = unit_with(unpacked, prepared.casts)
    if not has_room and modes.in_checkpoint():  # where stock PEFT keeps no casts either
        for_backward = unit_with(frozen, [Casts(own.a, own.b) for own in parameters])
    elif unpacked is not frozen:
        for_backward = unit_with(frozen, prepared.casts)
    return function.Call(state, parameters, for_forward, for_backward)
