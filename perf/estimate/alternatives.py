"""One job by PEFT's DoRA, ours and LoRA, on the chosen GPU and on the others."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from perf import catalog
from perf.estimate import jobs, timing, wording
from perf.estimate.evidence import Evidence
from perf.estimate.memory import peak_mib
from perf.estimate.question import Question
from perf.estimate.record import Job
from perf.workload.implementations import FULL_TRAINING, IMPLEMENTATIONS
from perf.workload.settings import NF4, model_label

HALF_PRECISIONS = ("bf16", "fp16")


@dataclass(frozen=True)
class Alternative:
    """Its time is of this very job, measured or dry-run: another job's rate would not tell methods apart."""

    implementation: str
    gpu: str
    precision: str
    peak_mib: float
    capacity_mib: float
    fits: bool
    time_source: str | None
    step_ms: float | None
    hours: float | None
    cost: float | None


def side_by_side(question: Question, store: Evidence) -> list[Alternative]:
    """Empty where no adapters are planned for."""
    return [_alternative(one, store) for one in _by_each_method(question)]


def timings(question: Question, store: Evidence) -> list[timing.Timing]:
    """The evidence behind `side_by_side`."""
    return [time for one in _by_each_method(question) if (time := timing.of_this_job(one, store))]


def on_each_gpu(question: Question, store: Evidence) -> list[list[Alternative]]:
    """The catalog's GPUs on which some DoRA fits, the smallest first."""
    cards = sorted(catalog.gpus().values(), key=lambda gpu: (gpu.memory_mib, gpu.name))
    every = (side_by_side(_on(gpu, question), store) for gpu in cards)
    return [found for found in every if any(one.fits and one.implementation != jobs.LORA for one in found)]


def missing_dry_runs(question: Question, store: Evidence) -> list[Job]:
    """With their twins in the other half precision, which take no time and serve the other GPUs."""
    questions = [*_by_each_method(question), *[question] * (question.mfu is None)]
    lacking = [one for one in questions if timing.can_estimate(one) and not timing.of_this_job(one, store)]
    usual = {gpu.half_precision: gpu for gpu in jobs.priced_gpus()}
    twins = [_on(gpu, one) for one in lacking for gpu in usual.values()]
    return list(dict.fromkeys(filter(None, map(timing.job_of, [*lacking, *twins]))))


def _by_each_method(question: Question) -> list[Question]:
    scenario = question.scenario
    if scenario.implementation == FULL_TRAINING or not scenario.shape.blocks:
        return []
    names = jobs.side_by_side(scenario.workload)
    return [replace(question, scenario=replace(scenario, implementation=name)) for name in names]


def _on(gpu: catalog.Gpu, question: Question) -> Question:
    """In that GPU's own half precision, and without the price, which was another's."""
    if gpu == question.gpu:
        return question
    work = question.scenario.workload
    halves: dict[str, Any] = {
        name: gpu.half_precision for name, value in vars(work).items() if value in HALF_PRECISIONS
    }
    scenario = replace(question.scenario, workload=replace(work, **halves))
    return replace(question, scenario=scenario, gpu=gpu, price=None)


def _alternative(question: Question, store: Evidence) -> Alternative:
    scenario, gpu, time = question.scenario, question.gpu, timing.of_this_job(question, store)
    peak, totals = peak_mib(scenario), timing.totals(question, time)
    return Alternative(
        implementation=scenario.implementation,
        gpu=gpu.name,
        precision=scenario.workload.precision,
        peak_mib=peak,
        capacity_mib=gpu.memory_mib,
        fits=peak <= gpu.memory_mib,
        time_source=time.source if time else None,
        step_ms=time.step_ms if time else None,
        hours=totals["hours"],
        cost=totals["cost"],
    )


def baseline_and_ours(found: Sequence[Alternative]) -> tuple[Alternative, Alternative]:
    """Of our two dropout formulas, the faster."""
    return found[0], [one for one in found if IMPLEMENTATIONS[one.implementation].own_backend][-1]


def sentence(question: Question, found: Sequence[Alternative]) -> str:
    peft, ours = baseline_and_ours(found)
    work, layout = question.scenario.workload, question.scenario.layout
    job = ", ".join([model_label(vars(work)), *["4-bit"] * (work.quantization == NF4), f"rank {work.rank}"])
    where = f"{layout.num_gpus} × {ours.gpu}" if layout.num_gpus > 1 else ours.gpu
    room = f"an estimated {ours.peak_mib / 1024:,.1f} of {ours.capacity_mib / 1024:,.1f} GiB"
    if not ours.fits:
        return f"{job} on {where}: it does not fit, and needs {room}."
    text = f"{job} on {where}: it fits{' only when fused' * (not peft.fits)}, in {room}."
    if not ours.step_ms:
        return text
    about = "an estimated " * (timing.ESTIMATED in (ours.time_source, peft.time_source))
    unit = "step" if work.phase == "step" else "pass"
    text += f" A {unit} of {work.tokens:,} tokens takes {about}{wording.duration(ours.step_ms / 1000)} fused"
    if not (peft.fits and peft.step_ms):
        return f"{text}."
    text += f", against {wording.duration(peft.step_ms / 1000)} with PEFT's DoRA."
    if question.tokens and peft.hours and ours.hours and (saved := peft.hours - ours.hours) > 0:
        money = f", which would cost {peft.cost - ours.cost:,.2f}" if peft.cost and ours.cost else ""
        budget = wording.count(question.tokens)
        text += f" Over {budget} tokens, fusing saves {wording.duration(3600 * saved)}{money}."
    return text
