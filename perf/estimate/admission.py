"""Refusing, before anything is built, what the model or the device cannot do."""

from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from perf.errors import InputError
from perf.estimate.estimator import peak_mib
from perf.estimate.flops import flops_per_token
from perf.estimate.job import Job
from perf.estimate.search import largest
from perf.workload.implementations import IMPLEMENTATIONS
from perf.workload.models import linear_features, own_quantization
from perf.workload.request import Plan, require_runnable
from perf.workload.settings import ADAMW_8BIT, NF4, Workload, model_label, with_known_targets
from perf.workload.shape import Shape, known_shape, layer_count, shape_of

# The estimate counts tensors only, so a suggestion leaves room for the process and for fragmentation.
# On a CPU, glibc's heap grows to several times the size of PEFT's short-lived tensors.
SUGGESTED_SHARE_OF_GPU, SUGGESTED_SHARE_OF_HOST = 0.85, 0.6
# Above this share of a device's memory, what is not counted may decide whether a workload fits.
TIGHT_SHARE = 0.9
LONG_ON_A_CPU = 2e13  # FLOPs: about five minutes on two cores


def admit(plan: Plan, config: Mapping[str, Any] | None = None, layer_names: Set[str] | None = None) -> Plan:
    """The plan as it will be stored, with its notes.

    `config` is the model's, for one whose name does not give its shape. Its `layer_names` are known for
    certain only once transformers has been loaded.
    """
    on_triton = [name for name in plan.implementations if IMPLEMENTATIONS[name].needs_gpu]
    if plan.device.name == "cpu" and (on_triton or plan.workload.liger):
        name = on_triton[0] if on_triton else "--liger"
        raise InputError(f"{name} cannot run on a CPU: it is made of Triton kernels, which need a GPU.")
    plan, shape = as_stored(plan, config, layer_names), _shape(plan, config)
    notes = [*_memory_notes(plan, shape), *_cpu_notes(plan, shape)] if shape else []
    return replace(plan, notes=(*plan.notes, *notes))


def _shape(plan: Plan, config: Mapping[str, Any] | None) -> Shape | None:
    with suppress(InputError):  # an architecture that the arithmetic does not know may still run
        return shape_of(config) if config else known_shape(plan.workload.model)
    return None


def as_stored(plan: Plan, config: Mapping[str, Any] | None, layer_names: Set[str] | None = None) -> Plan:
    """`admit`, whether or not it fits."""
    workload, shape = plan.workload, _shape(plan, config)
    layers = len(shape.blocks) if shape else 0
    if config:
        with suppress(InputError):
            layers = layer_count(config)
    elif shape:
        layer_names = shape.layer_names

    if layers and (workload.layers or 0) > layers:
        raise InputError(f"{workload.model} has {layers} layers, so --layers {workload.layers} is too many.")
    if workload.layers == layers:
        workload = replace(workload, layers=None)
    if layer_names:
        workload = with_known_targets(workload, layer_names)
    plan = _with_own_quantization(replace(plan, workload=workload, notes=()), own_quantization(config))
    if plan.workload.quantization == NF4 and not find_spec("bitsandbytes"):
        raise InputError("A 4-bit base needs bitsandbytes, the nf4 extra: pip install bitsandbytes")
    if plan.workload.optimizer == ADAMW_8BIT and not find_spec("bitsandbytes"):
        raise InputError(f"{ADAMW_8BIT} needs bitsandbytes, the nf4 extra: pip install bitsandbytes")
    if plan.workload.liger and not find_spec("liger_kernel"):
        raise InputError("--liger needs Liger: pip install liger-kernel")
    for name in plan.implementations:
        if (package := IMPLEMENTATIONS[name].package) and not find_spec(package):
            raise InputError(f"{name} is imported from its own package: pip install --no-deps {package}")
    return plan


def _with_own_quantization(plan: Plan, stored_as: str | None) -> Plan:
    """Weights that are already quantized decide the workload's quantization."""
    workload = plan.workload
    if stored_as in (None, workload.quantization):
        return plan
    fact = f"The weights of {workload.model} are stored in {stored_as}"
    if stored_as != NF4 or "quantization" in plan.given:
        why = (
            "cannot be measured"
            if stored_as != NF4
            else f"--quantization {workload.quantization} cannot undo"
        )
        raise InputError(f"{fact}, which {why}. Give --model the model that they were quantized from.")
    workload = replace(workload, quantization=NF4)
    require_runnable(plan.implementations, workload)
    return replace(plan, workload=workload, notes=(f"{fact}, so that is what is measured.",))


def _memory_notes(plan: Plan, shape: Shape) -> list[str]:
    """Refuses unless some implementation fits: that another runs out of memory is a result."""
    peaks, capacity = _peaks(plan, plan.workload, shape), plan.device.memory_mib
    available = f"{plan.device.gpu} has {capacity / 1024:,.1f} GiB"
    if (need := min(peaks.values())) > capacity:
        raise InputError(
            f"{model_label(vars(plan.workload))} cannot fit: it needs an estimated {need / 1024:,.1f} GiB, "
            f"and {available}. {_advice(plan, shape)}"
        )
    if (need := max(peaks.values())) > TIGHT_SHARE * capacity:
        name = max(peaks, key=peaks.__getitem__)
        risk = f"{name} may run out of memory: it needs an estimated {need / 1024:,.1f} GiB, and {available}."
        return [f"{risk} {_advice(plan, shape)}"]
    return []


def _cpu_notes(plan: Plan, shape: Shape) -> list[str]:
    if plan.device.name != "cpu":
        return []
    work, notes = plan.workload.with_padding(), []
    if work.precision != plan.device.precision == "fp32":
        notes.append(
            f"This CPU only emulates {work.precision}, which is many times slower and distorts the ratios. "
            "--precision fp32 avoids that."
        )
    flops = flops_per_token(shape, work.phase, work.seq_len, work.rank, work.loss_tokens, work.layers)
    tokens = work.tokens * (1 if plan.until else plan.repeats) * len(plan.implementations)
    if flops.model * tokens > LONG_ON_A_CPU:
        notes.append(
            f"This is {flops.model * tokens / 1e12:,.0f} TFLOP or more, which takes a CPU minutes or "
            "hours. --layers and --seq-len shorten it."
        )
    return notes


def _peaks(plan: Plan, workload: Workload, shape: Shape) -> dict[str, float]:
    own_shape = known_shape(workload.model) if linear_features(workload.model) else None
    return {name: peak_mib(Job(own_shape or shape, workload, name)) for name in plan.implementations}


def _advice(plan: Plan, shape: Shape) -> str:
    """The most layers with which every implementation fits, after whatever else must shrink for one to."""
    share = SUGGESTED_SHARE_OF_HOST if plan.device.name == "cpu" else SUGGESTED_SHARE_OF_GPU
    room = share * plan.device.memory_mib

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
