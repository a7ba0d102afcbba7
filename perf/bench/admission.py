"""Refusing, before anything is built, what the model or the device clearly cannot do."""

from dataclasses import replace

from perf.bench.request import Plan
from perf.bench.workload import model_label
from perf.errors import InputError
from perf.estimate.memory import ModelShape, least_bytes, smaller_workload

GIB = 2**30


def admit(plan: Plan, shape: ModelShape) -> Plan:
    """The plan as it will be stored: keeping every layer is the whole model."""
    workload = plan.workload
    if not shape.linears:
        raise InputError(f"{workload.model} has no linear layer to adapt.")
    if (workload.layers or 0) > shape.layers:
        raise InputError(
            f"{workload.model} has {shape.layers} layers, so --layers {workload.layers} is too many."
        )
    if workload.layers == shape.layers:
        workload = replace(workload, layers=None)

    need, capacity = least_bytes(workload, shape), plan.device.memory_mib * 2**20
    if need > capacity:
        smaller = smaller_workload(workload, shape, capacity)
        advice = replace(plan, workload=smaller).command() if smaller else "--model SmolLM2-135M"
        raise InputError(
            f"{model_label(vars(workload))} cannot fit: it needs an estimated {need / GIB:,.1f} GiB "
            f"or more, and {plan.device.gpu} has {capacity / GIB:,.1f} GiB. Try: {advice}"
        )
    return replace(plan, workload=workload)
