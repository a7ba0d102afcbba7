"""The estimate that answers a question, with the evidence for it."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from perf.estimate import evidence, fit
from perf.estimate.flops import flops_per_token
from perf.estimate.memory import TIGHT_SHARE, peak_parts
from perf.estimate.question import Question
from perf.spec.implementations import FULL_TRAINING
from perf.spec.models import linear_features
from perf.spec.workload import describe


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
    result |= _duration(question, result, store)
    return result | {"notes": _notes(question, result)}


def _duration(question: Question, target: Mapping[str, Any], store: evidence.Evidence) -> dict[str, Any]:
    scenario, work = question.scenario, question.scenario.workload
    peak = question.gpu.peak_tflops.get(work.precision)
    tflops, basis, run, measured, errors = None, None, None, None, []
    if question.mfu and peak:
        tflops = question.mfu * peak
        basis = f"an MFU of {100 * question.mfu:g}% of {peak:,g} TFLOP/s, as you set it"
    else:
        rates = store.rates(question.gpu.name)
        if row := evidence.nearest(target, scenario.shape.params, rates):
            tflops, run, errors = row["useful_tflops"], row["run_id"], evidence.time_errors(target, rates)
            measured = row["implementation"]
            basis = f"the {row['source']} result of {measured} for {describe(row)} (run {run})"

    flops = flops_per_token(
        scenario.shape,
        work.phase,
        work.seq_len,
        work.rank,
        work.loss_tokens,
        work.layers,
        work.target_modules,
    )
    rate = tflops and 1e12 * tflops / flops.model
    gpu_hours = question.tokens / rate / 3600 if rate and question.tokens else None
    return {
        "tflops_per_gpu": tflops,
        "tokens_per_s_per_gpu": rate,
        "tokens": question.tokens,
        "hours": gpu_hours and gpu_hours / scenario.layout.num_gpus,
        "gpu_hours": gpu_hours,
        "cost": None if gpu_hours is None or question.price is None else gpu_hours * question.price,
        "time_basis": basis,
        "time_basis_run_id": run,
        "time_basis_implementation": measured,
        "time_error": evidence.summary(errors),
    }


def _notes(question: Question, result: Mapping[str, Any]) -> list[str]:
    scenario, notes = question.scenario, []
    if result["peak_is_lower_bound"]:
        notes.append("Only this model's parameter count is known, so adapters and activations are left out.")
    if error := result["memory_error"]:
        stored = f"{scenario.implementation} on {result['memory_checked_on']}"
        notes.append(f"Against stored peaks of {stored}, the memory estimate {_off_by(error)}.")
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
    return [*question.notes, *notes, *_time_notes(question, result), *_recipe_notes(question)]


def _time_notes(question: Question, result: Mapping[str, Any]) -> list[str]:
    no_peak = f"No dense {result['precision']} peak is known for {result['gpu']}, so an MFU cannot be used."
    has_peak = result["precision"] in question.gpu.peak_tflops
    if not result["time_basis"]:
        advice = "Set an MFU to get a time." if has_peak else no_peak
        return [f"No stored measurement of this kind of work is from {result['gpu']}. {advice}"]
    notes = [f"The time is from {result['time_basis']}, and takes GPUs to scale perfectly."]
    if result["time_basis_implementation"] not in (None, result["implementation"]):
        notes.append(f"No such result of {result['implementation']} itself is stored for {result['gpu']}.")
    if error := result["time_error"]:
        notes.append(f"Predicting stored times from other models' in this way {_off_by(error)}.")
    elif result["time_basis_run_id"]:
        notes.append("Unchecked: no second model of this kind is stored for this GPU.")
    return notes + ([no_peak] if question.mfu and not has_peak else [])


def _recipe_notes(question: Question) -> list[str]:
    if not (recipe := question.recipe):
        return []
    notes = [
        "The recipe is NVIDIA Megatron-Bridge's. ZeRO-1 and checkpointing are assumed, unless you set them."
    ]
    if recipe["alias_of"]:
        notes.append(f"It is an alias of {recipe['alias_of']}, and has no measurement on {recipe['gpu']}.")
    return notes + ([f"{question.gpu.name}: {question.gpu.note}."] if question.gpu.note else [])


def _off_by(error: Mapping[str, float]) -> str:
    return (
        f"is off by {error['median_percent']:+.1f}% in the median and {error['worst_percent']:+.1f}% at "
        f"worst, over {error['count']} results"
    )


def sentence(question: Question, result: Mapping[str, Any]) -> str:
    need = f"{'at least ' * result['peak_is_lower_bound']}{result['peak_mib'] / 1024:,.1f} GiB"
    verdict = "fits" if result["fits"] else "does not fit"
    if result["fits"] and result["peak_is_lower_bound"]:
        verdict = "fits so far"
    how = "full training" if result["implementation"] == FULL_TRAINING else result["implementation"]
    text = (
        f"Estimate: {result['model']} with {how}, {result['phase']} phase, needs {need} per GPU and "
        f"{verdict} on {result['gpu']} ({result['capacity_mib'] / 1024:,.1f} GiB; "
        f"{question.scenario.layout.label()})."
    )
    if result["hours"]:
        cost = "" if result["cost"] is None else f" and cost {result['cost']:,.2f}"
        would = "take" if result["fits"] else "would, if it did, take"
        text += f" {result['tokens']:,.0f} tokens {would} {result['hours']:,.1f} hours{cost}."
    return text
