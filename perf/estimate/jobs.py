"""From the flags of `run` to the jobs that are dry-run for a GPU."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from perf import catalog
from perf.errors import InputError, unknown_name
from perf.estimate import pricing
from perf.estimate.admission import as_stored
from perf.estimate.record import Job
from perf.workload.implementations import IMPLEMENTATIONS
from perf.workload.models import folder_of, own_config
from perf.workload.request import gpu_device, plan_for
from perf.workload.settings import Workload

SHIPPED_PRESETS = ("typical", "qlora", "paper")
BASELINE, LORA, OURS, OURS_WITH_DROPOUT = "peft", "lora", "fused_reuse", "fused_adapter_dropout"


def find_gpu(text: str) -> catalog.Gpu:
    if (name := catalog.gpu_name(text)) not in catalog.gpus():
        raise unknown_name("GPU", text, catalog.gpus())
    return catalog.gpus()[name]


def priced_gpus() -> list[catalog.Gpu]:
    return list(filter(pricing.can_price, catalog.gpus().values()))


def side_by_side(workload: Workload) -> list[str]:
    """Without dropout both of our formulas are the same code."""
    return [BASELINE, OURS, *[OURS_WITH_DROPOUT] * bool(workload.dropout), LORA]


def can_follow(implementation: str) -> bool:
    """A compiler's kernels, and axolotl's for its blocks, exist only on a real device."""
    method = IMPLEMENTATIONS[implementation]
    return bool(method.phases) and not (method.compiled or method.needs_gpu)


def by_shape(model: str) -> str:
    """A dry run has no weights, so a model and its -Instruct twin are one job."""
    return model if folder_of(model) else catalog.find(model) or model


def jobs_for(request: Mapping[str, Any], gpu: catalog.Gpu) -> list[Job]:
    """`request` is a `Request`."""
    if not pricing.can_price(gpu):
        raise InputError(f"No time can be estimated for {gpu.name}: {gpu.note}.")
    if request.get("backend") == "torch":
        raise InputError("A dry run follows the Triton kernels, so --backend torch does not apply.")
    plan = plan_for({"precision": gpu.half_precision, **request}, gpu_device(gpu))
    if plan.workload.precision not in gpu.peak_tflops:
        raise InputError(
            f"{gpu.name} lacks {plan.workload.precision}. Give --precision {gpu.half_precision}."
        )
    workload = as_stored(plan, own_config(plan.workload.model)).workload
    workload = replace(workload, model=by_shape(workload.model))
    names = side_by_side(workload) + ["peft_paper"] * (request.get("preset") == "paper")
    for name in (chosen := plan.implementations if "impl" in request else names):
        if not can_follow(name):
            raise InputError(f"{name} cannot be dry-run: its kernels are made on a real device.")
    return [Job(workload, name) for name in chosen]
