"""Refusing, before anything is built, what the model or the device cannot do."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from perf.errors import InputError
from perf.estimate.fit import largest
from perf.estimate.memory import Scenario, peak_mib
from perf.spec.models import linear_features
from perf.spec.request import Plan
from perf.spec.shape import Shape, known_shape, layer_count, shape_of
from perf.spec.workload import Workload, model_label

# The estimate counts tensors only, so a suggestion leaves room for the process and for fragmentation.
SUGGESTED_SHARE = 0.75


def admit(plan: Plan, config: Mapping[str, Any] | None = None) -> Plan:
    """The plan as it will be stored. `config` is the model's, for one whose name does not give its shape."""
    workload = plan.workload
    shape = None if config else known_shape(workload.model)
    if config:
        with suppress(InputError):  # an architecture that the arithmetic does not know may still run
            shape = shape_of(config)

    layers = len(shape.blocks) if shape else layer_count(config or {})
    if layers and (workload.layers or 0) > layers:
        raise InputError(f"{workload.model} has {layers} layers, so --layers {workload.layers} is too many.")
    if workload.layers == layers:
        plan = replace(plan, workload=replace(workload, layers=None))
    if shape:
        _require_fit(plan, shape)
    return plan


def _require_fit(plan: Plan, shape: Shape) -> None:
    """One implementation that fits is enough: that another runs out of memory is a result."""
    need, capacity = min(_peaks(plan, plan.workload, shape).values()), plan.device.memory_mib
    if need > capacity:
        raise InputError(
            f"{model_label(vars(plan.workload))} cannot fit: it needs an estimated {need / 1024:,.1f} GiB, "
            f"and {plan.device.gpu} has {capacity / 1024:,.1f} GiB. {_advice(plan, shape)}"
        )


def _peaks(plan: Plan, workload: Workload, shape: Shape) -> dict[str, float]:
    own_shape = known_shape(workload.model) if linear_features(workload.model) else None
    return {name: peak_mib(Scenario(own_shape or shape, workload, name)) for name in plan.implementations}


def _advice(plan: Plan, shape: Shape) -> str:
    """The most layers with which every implementation fits, after whatever else must shrink for one to."""
    room = SUGGESTED_SHARE * plan.device.memory_mib

    def need(workload: Workload) -> float:
        return max(_peaks(plan, workload, shape).values())

    single_layer = linear_features(plan.workload.model)
    least = plan.workload if single_layer else replace(plan.workload, layers=1)
    if (smaller := _shrunk(least, need, room)) is None:
        return "Not even one layer would fit. Try a smaller model, such as --model SmolLM2-135M."
    if single_layer:
        return f"Try: {replace(plan, workload=smaller).command()}"
    layers = largest(lambda count: need(replace(smaller, layers=count)) <= room, len(shape.blocks))
    command = replace(plan, workload=replace(smaller, layers=layers)).command()
    fitting = f"{layers} of its {len(shape.blocks)} layers would fit"
    if smaller != least:
        fitting = f"Not even one layer would fit at this size; at a smaller one, {fitting}"
    return f"{fitting}. Try: {command}"


def _shrunk(workload: Workload, need: Callable[[Workload], float], room: float) -> Workload | None:
    """Halve whatever saves most until the workload fits. None if no halving gets there."""
    while need(workload) > room:
        best = min(_halvings(workload), key=need)
        if need(best) >= need(workload):
            return None
        workload = best
    return workload


def _halvings(workload: Workload) -> list[Workload]:
    def half(value: int) -> int:
        return max(1, value // 2)

    seq_len = half(workload.seq_len)
    loss_tokens = workload.loss_tokens and min(workload.loss_tokens, seq_len)
    halvings = [
        replace(workload, batch=half(workload.batch)),
        replace(workload, seq_len=seq_len, loss_tokens=loss_tokens),
        replace(workload, rank=half(workload.rank)),
    ]
    if features := linear_features(workload.model):
        halvings.append(replace(workload, model=f"linear-{half(features[0])}x{half(features[1])}"))
    return halvings
