"""The estimate that answers a question, with the evidence for it."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from perf.estimate import evidence, fit, timing, wording
from perf.estimate.memory import TIGHT_SHARE, peak_parts
from perf.estimate.question import Question
from perf.workload.implementations import FULL_TRAINING, IMPLEMENTATIONS
from perf.workload.models import linear_features


def memory_checks(question: Question, store: evidence.Evidence) -> list[dict[str, Any]]:
    """Models are checked against models, and single layers against single layers."""
    scenario = question.scenario
    single = linear_features(scenario.workload.model) is not None
    return evidence.memory_checks(store.peaks(scenario.implementation, single))


def answer(question: Question, store: evidence.Evidence) -> dict[str, Any]:
    scenario, capacity = question.scenario, question.gpu.memory_mib
    parts = peak_parts(scenario)
    peak, complete = sum(parts.values()), bool(scenario.shape.blocks)
    adapters = scenario.implementation != FULL_TRAINING
    fewest = fit.fewest_gpus(scenario, capacity, question.fixed_layout)
    sharding = ", ".join(sorted(scenario.layout.kinds()))
    checks = [check for check in memory_checks(question, store) if check["sharding"] == sharding]
    errors = [check["error_percent"] for check in checks]
    result = {
        "kind": "estimate",
        **asdict(scenario.workload),
        "rank": scenario.workload.rank or None,
        "implementation": scenario.implementation,
        "gpu": question.gpu.name,
        **asdict(scenario.layout),
        "recipe": question.recipe and question.recipe["name"],
        "parameters": round(scenario.shape.params),
        "peak_mib": peak,
        "peak_is_lower_bound": not complete,
        "capacity_mib": capacity,
        "fits": peak <= capacity,
        **{f"{part}_mib": mib if mib or complete else None for part, mib in parts.items()},
        "fewest_gpus": fewest and fewest.num_gpus,
        "fewest_gpus_layout": fewest and fewest.label(),
        "largest_rank": fit.largest_rank(scenario, capacity) if complete and adapters else None,
        "longest_seq_len": fit.longest_sequence(scenario, capacity) if complete else None,
        "memory_checked": bool(errors),
        "memory_error": evidence.summary(errors),
        "memory_checked_on": ", ".join(sorted({str(check["gpu"]) for check in checks})) or None,
    }
    time = timing.best(question, store)
    result |= timing.totals(question, time) | {
        "time_basis": time and time.basis,
        "time_basis_run_id": time and time.run_id,
        "time_basis_implementation": time and time.implementation,
        "time_error": time and time.error,
        "time_source": time and time.source,
        "step_ms": time and time.step_ms,
    }
    notes = [*_memory_notes(question, result), *_time_notes(question, time, store), *_recipe_notes(question)]
    return result | {"notes": [*question.notes, *notes]}


def _memory_notes(question: Question, result: Mapping[str, Any]) -> list[str]:
    scenario, notes = question.scenario, []
    if result["peak_is_lower_bound"]:
        notes.append("Only this model's parameter count is known, so adapters and activations are left out.")
    if error := result["memory_error"]:
        stored = f"{scenario.implementation} on {result['memory_checked_on']}"
        notes.append(f"Against stored peaks of {stored}, the memory estimate {wording.off_by(error)}.")
    elif kinds := scenario.layout.kinds():
        notes.append(
            f"Unchecked: no stored peak of {scenario.implementation} has {' with '.join(sorted(kinds))}."
        )
    else:
        notes.append(f"Unchecked: no peak of {scenario.implementation} is stored.")
    if result["fits"] and result["peak_mib"] > TIGHT_SHARE * result["capacity_mib"]:
        notes.append("It is tight: the CUDA context and fragmentation, which are not counted, may decide it.")
    if result["phase"] == "gradient":
        notes.append("The gradient phase has no optimizer state; the step phase adds it.")
    if scenario.shape.experts > 1 and scenario.implementation != FULL_TRAINING:
        notes.append("Routed experts are not adapted.")
    if 0 < (result["loss_tokens"] or 0) < result["seq_len"] and result["phase"] != "inference":
        notes.append(f"The loss is on only {result['loss_tokens']:,} of {result['seq_len']:,} tokens.")
    return notes


def _time_notes(question: Question, time: timing.Timing | None, store: evidence.Evidence) -> list[str]:
    gpu, precision = question.gpu, question.scenario.workload.precision
    no_peak = f"No dense {precision} peak is known for {gpu.name}, so an MFU cannot be used."
    has_peak, notes = precision in gpu.peak_tflops, []
    if time:
        scaled = ", and takes GPUs to scale perfectly" * (question.scenario.layout.num_gpus > 1)
        notes += [f"The time is from {time.basis}{scaled}.", *time.notes]
        notes += [no_peak] * bool(question.mfu and not has_peak)
    elif not timing.can_estimate(question):
        advice = "Set an MFU to get a time." if has_peak else no_peak
        notes.append(f"No stored measurement of this kind of work is from {gpu.name}. {advice}")
    if runs := timing.impossible_runs(gpu, store):
        notes.append(
            f"Passed over, as faster than the peak of {gpu.name}: run {', '.join(runs[:3])}"
            f"{' and others' * (len(runs) > 3)}. Such a rate is often a whole cluster's."
        )
    return notes


def _recipe_notes(question: Question) -> list[str]:
    if not (recipe := question.recipe):
        return []
    notes = [
        "The recipe is NVIDIA Megatron-Bridge's. ZeRO-1 and checkpointing are assumed, unless you set them."
    ]
    if recipe["alias_of"]:
        notes.append(f"It is an alias of {recipe['alias_of']}, and has no measurement on {recipe['gpu']}.")
    return notes + ([f"{question.gpu.name}: {question.gpu.note}."] if question.gpu.note else [])


def sentence(question: Question, result: Mapping[str, Any]) -> str:
    need = f"{'at least ' * result['peak_is_lower_bound']}{result['peak_mib'] / 1024:,.1f} GiB"
    verdict = "fits" if result["fits"] else "does not fit"
    if result["fits"] and result["peak_is_lower_bound"]:
        verdict = "fits so far"
    how = IMPLEMENTATIONS[result["implementation"]].title
    text = (
        f"Estimate: {result['model']} ({how}, {result['phase']} phase) needs {need} per GPU and "
        f"{verdict} on {result['gpu']} ({result['capacity_mib'] / 1024:,.1f} GiB; "
        f"{question.scenario.layout.label()})."
    )
    if result["hours"]:
        cost = "" if result["cost"] is None else f" and cost {result['cost']:,.2f}"
        would = "take" if result["fits"] else "would, if it did, take"
        text += f" {result['tokens']:,.0f} tokens {would} {result['hours']:,.1f} hours{cost}."
    return text
