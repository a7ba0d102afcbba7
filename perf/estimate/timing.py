"""How long an iteration takes on a GPU, by the best evidence that there is."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from perf.catalog import Gpu
from perf.estimate import evidence, jobs, pricing, wording
from perf.estimate.flops import flops_per_token
from perf.estimate.layout import Layout
from perf.estimate.memory import Scenario, peak_parts
from perf.estimate.question import Question
from perf.estimate.record import Job
from perf.workload.implementations import IMPLEMENTATIONS
from perf.workload.setting import Row
from perf.workload.settings import ADAMW, ADAMW_BF16, describe

# Beside these, a result of this very job goes by its own source: measured, published or imported.
ESTIMATED, BY_MFU, BY_NEAREST = "estimated", "mfu", "nearest"
# Fused AdamW reads a weight, its gradient and two moments, and writes three of them back.
ADAMW_PASSES = 7


@dataclass(frozen=True)
class Timing:
    source: str
    step_ms: float  # of one iteration on one GPU
    basis: str  # completes "The time is from"
    run_id: str | None = None
    implementation: str | None = None  # that was timed
    error: Mapping[str, float] | None = None
    notes: tuple[str, ...] = ()


def best(question: Question, store: evidence.Evidence) -> Timing | None:
    return _by_mfu(question) or of_this_job(question, store) or _by_nearest(question, store)


def job_of(question: Question) -> Job | None:
    """As `run` and a dry run would name it, if they can."""
    work, name = question.scenario.workload, question.scenario.implementation
    if question.runnable_model and work.phase in IMPLEMENTATIONS[name].phases and "fp8" not in work.precision:
        return Job(replace(work, model=question.runnable_model), name)
    return None


def can_estimate(question: Question) -> bool:
    job, gpu = job_of(question), question.gpu
    return bool(
        job and jobs.can_follow(job.implementation) and pricing.can_price(gpu, job.workload.precision)
    )


def of_this_job(question: Question, store: evidence.Evidence) -> Timing | None:
    """A measurement, else a dry run. A step with a fused AdamW is its gradient phase and one pass more."""
    if not (job := job_of(question)):
        return None
    gpu, candidates = question.gpu, [(job, 0.0)]
    if job.workload.optimizer in (ADAMW, ADAMW_BF16) and pricing.can_price(gpu):
        gradient = replace(job.workload, phase="gradient", optimizer=None)
        adapters = 2**20 * peak_parts(replace(question.scenario, layout=Layout()))["adapters"]
        candidates.append(
            (job._replace(workload=gradient), ADAMW_PASSES * adapters / pricing.bytes_per_ms(gpu))
        )

    for candidate, more_ms in candidates:
        if row := store.measurement(candidate, gpu.name):
            basis = f"the {row['source']} result of this job (run {row['run_id']})"
            basis += f", with an estimated {more_ms:.1f} ms for AdamW" * bool(more_ms)
            return Timing(row["source"], row["time_ms"] + more_ms, basis, row["run_id"], job.implementation)
    for candidate, more_ms in candidates:
        if row := store.estimate(candidate, gpu.name):
            basis = row["basis"][0].lower() + row["basis"][1:].rstrip(".")
            error = {
                "median_percent": row["time_error_percent"],
                "worst_percent": row["worst_time_error_percent"],
            }
            notes = [wording.checked_error(row), *[wording.HOST_BOUND] * (row["host_ms"] > row["device_ms"])]
            return Timing(
                ESTIMATED, row["time_ms"] + more_ms, basis, None, job.implementation, error, tuple(notes)
            )
    return None


def _by_mfu(question: Question) -> Timing | None:
    if not (question.mfu and (peak := question.gpu.peak_tflops.get(question.scenario.workload.precision))):
        return None
    basis = f"an MFU of {100 * question.mfu:g}% of {peak:,g} TFLOP/s, as you set it"
    return Timing(BY_MFU, _step_gflop(question.scenario) / (question.mfu * peak), basis)


def _by_nearest(question: Question, store: evidence.Evidence) -> Timing | None:
    scenario = question.scenario
    target = asdict(scenario.workload) | asdict(scenario.layout) | {"implementation": scenario.implementation}
    rates = [row for row in store.rates(question.gpu.name) if _is_possible(row, question.gpu)]
    if not (row := evidence.nearest(target, scenario.shape.params, rates)):
        return None
    error, timed = evidence.summary(evidence.time_errors(target, rates)), row["implementation"]
    notes = [f"No such result of {scenario.implementation} itself is stored for {question.gpu.name}."]
    notes *= timed != scenario.implementation
    notes.append(
        f"Predicting stored times from other models' in this way {wording.off_by(error)}."
        if error
        else "Unchecked: no second model of this kind is stored for this GPU."
    )
    basis = f"the {row['source']} result of {timed} for {describe(row)} (run {row['run_id']})"
    step_ms = _step_gflop(scenario) / row["useful_tflops"]
    return Timing(BY_NEAREST, step_ms, basis, row["run_id"], timed, error, tuple(notes))


def impossible_runs(gpu: Gpu, store: evidence.Evidence) -> Sequence[str]:
    return list(dict.fromkeys(row["run_id"] for row in store.rates(gpu.name) if not _is_possible(row, gpu)))


def _is_possible(row: Row, gpu: Gpu) -> bool:
    """Most often a rate above the peak is a whole cluster's."""
    peak = gpu.peak_tflops.get(row["precision"]) or max(gpu.peak_tflops.values(), default=float("inf"))
    return bool(row["useful_tflops"] <= peak)


def totals(question: Question, timing: Timing | None) -> dict[str, Any]:
    """What an iteration's time comes to over the token budget. GPUs are taken to scale perfectly."""
    scenario = question.scenario
    rate = timing and 1000 * scenario.workload.tokens / timing.step_ms
    gpu_hours = question.tokens / rate / 3600 if rate and question.tokens else None
    return {
        "tflops_per_gpu": timing and _step_gflop(scenario) / timing.step_ms,
        "tokens_per_s_per_gpu": rate,
        "tokens": question.tokens,
        "hours": gpu_hours and gpu_hours / scenario.layout.num_gpus,
        "gpu_hours": gpu_hours,
        "cost": None if gpu_hours is None or question.price is None else gpu_hours * question.price,
    }


def _step_gflop(scenario: Scenario) -> float:
    """Over milliseconds it is TFLOP/s."""
    work = scenario.workload
    flops = flops_per_token(
        scenario.shape,
        work.phase,
        work.seq_len,
        work.rank,
        work.loss_tokens,
        work.layers,
        work.target_modules,
    )
    return flops.model * work.tokens / 1e9
