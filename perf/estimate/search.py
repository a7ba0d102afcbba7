"""The ways to run a job: their time and cost, the best few, and the edges of what fits."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

from perf.catalog import Gpu
from perf.errors import InputError
from perf.estimate.estimator import Estimate, estimate, estimate_on
from perf.estimate.job import BASELINE, LORA, MAX_GPUS, SFT, Job, Layout
from perf.estimate.question import Question
from perf.workload.configs.lines import config_lines, loss_without_logits
from perf.workload.implementations import ANY_DORA
from perf.workload.setting import Row as StoredRow
from perf.workload.settings import NF4, PLAIN_LOSS, UNQUANTIZED, WORKLOAD_SETTINGS

# Beside these, a result of this very job goes by its own source: measured, published or imported.
ESTIMATED, BY_MFU = "estimated", "mfu"
# A stored time that is so many times the estimate for a slow host is of something else.
IMPLAUSIBLE = 5
WAYS_SHOWN, LARGEST_BATCH = 5, 256
TENSOR_WAYS = (1, 2, 4, 8)  # beyond one node's GPUs it is too slow to recommend
PIPELINE_WAYS = (1, 2, 4, 8, 16)


class Measurement(NamedTuple):
    job: Job
    gpu: str
    row: StoredRow


@dataclass(frozen=True)
class Row:
    implementation: str
    gpu: str
    precision: str
    peak_mib: float
    needed_mib: float
    capacity_mib: float
    fits: bool
    time_source: str | None
    step_ms: float | None
    step_range_ms: tuple[float, float] | None
    tokens_per_s_per_gpu: float | None
    hours: float | None
    cost: float | None
    run_id: str | None  # that the time is from, or was scaled to

    @property
    def is_scaled(self) -> bool:
        """Whether its time is an estimate on the scale of stored times."""
        return bool(self.run_id) and self.time_source == ESTIMATED


class Way(NamedTuple):
    row: Row
    changes: Mapping[str, Any]
    lines: list[str]  # of the config


class Known(NamedTuple):
    """A time that is not the arithmetic's."""

    step_ms: float
    source: str
    run_id: str | None = None


def projected(estimate_ms: float, known: Mapping[str, float], estimated: Mapping[str, float]) -> float:
    """An estimate on the scale of the `known` times, which are by implementation, as their estimates are.

    From PEFT's DoRA and LoRA alone, only the gap between them is scaled, so that what they share, such as
    loading data, stays. Otherwise it goes in proportion to the first.
    """
    has_a_gap = known.keys() == {BASELINE, LORA} and all(ms[BASELINE] > ms[LORA] for ms in (known, estimated))
    if not has_a_gap:
        first = next(iter(known))
        return estimate_ms * known[first] / estimated[first]
    stretch = (known[BASELINE] - known[LORA]) / (estimated[BASELINE] - estimated[LORA])
    # Never a larger lead over LoRA than the estimate's own, however wide the known gap.
    floor = known[LORA] * min(1, estimate_ms / estimated[LORA])
    return max(floor, known[LORA] + stretch * (estimate_ms - estimated[LORA]))


class Timer:
    """Gives an answer's rows. Where the job's time on a GPU is known, its variants are scaled to that."""

    def __init__(self, question: Question, measurements: Sequence[Measurement] = ()) -> None:
        self.question, self._measurements = question, measurements
        self.notes: set[str] = set()  # on the stored results
        # By GPU: the first run that has a time, and by implementation the known and the estimated times.
        self._anchors: dict[str, tuple[str | None, dict[str, float], dict[str, float]]] = {}
        with_known_time = [
            g for g in question.gpus if question.mfu or any(m.gpu == g.name for m in measurements)
        ]
        for job in [question.job, *question.job.side_by_side()]:
            for timed in estimate_on(question.at_mean_length(job), with_known_time):
                if timed.step_ms and (known := self._known(timed)):
                    _, times, estimates = self._anchors.setdefault(timed.gpu.name, (known.run_id, {}, {}))
                    times[job.implementation], estimates[job.implementation] = known.step_ms, timed.step_ms

    def rows(self, job: Job, gpus: Sequence[Gpu]) -> list[Row]:
        longest, mean = estimate_on(job, gpus), self.question.at_mean_length(job)
        return list(map(self._row, longest, longest if mean == job else estimate_on(mean, gpus)))

    def _row(self, longest: Estimate, timed: Estimate) -> Row:
        question, gpu, step_ms, step_range = self.question, timed.gpu, timed.step_ms, timed.step_range_ms
        source, run_id = ESTIMATED if step_ms else None, None
        if known := self._known(timed):
            (step_ms, source, run_id), step_range = known, None
        elif step_ms and gpu.name in self._anchors:
            run_id, times, estimates = self._anchors[gpu.name]
            step_ms, step_range = projected(step_ms, times, estimates), None
            source = BY_MFU if question.mfu else ESTIMATED
        rate = step_ms and 1000 * timed.job.tokens / step_ms
        gpu_hours = question.tokens / rate / 3600 if rate and question.tokens else None
        price = question.prices.get(gpu.name)
        return Row(
            implementation=timed.job.implementation,
            gpu=gpu.name,
            precision=timed.job.workload.precision,
            peak_mib=longest.peak_mib,
            needed_mib=longest.needed_mib,
            capacity_mib=gpu.memory_mib,
            fits=longest.fits,
            time_source=source,
            step_ms=step_ms,
            step_range_ms=step_range,
            tokens_per_s_per_gpu=rate,
            hours=gpu_hours and gpu_hours / timed.job.layout.num_gpus,
            cost=None if gpu_hours is None or price is None else gpu_hours * price,
            run_id=run_id,
        )

    def _known(self, timed: Estimate) -> Known | None:
        job, gpu, mfu = timed.job, timed.gpu, self.question.mfu
        peak = gpu.peak_tflops.get(job.workload.precision)
        if mfu:
            is_own = job == self.question.at_mean_length(self.question.job).on(gpu)
            return Known(job.gflop / (mfu * peak), BY_MFU) if peak and is_own else None
        for measured, name, row in self._measurements:
            if name != gpu.name or _essence(measured) != _essence(job):
                continue
            step_ms, own = 1000 * job.tokens / row["tokens_per_s_per_gpu"], estimate(measured, gpu)
            passed_over = f"Run {row['run_id']} is of this job, but was passed over: it is"
            if peak and job.gflop / step_ms > peak:
                self.notes.add(f"{passed_over} faster than the peak of {name}, as a whole cluster's rate is.")
            elif own.step_range_ms and step_ms > IMPLAUSIBLE * own.step_range_ms[1]:
                self.notes.add(f"{passed_over} over {IMPLAUSIBLE} times slower than {name} should be.")
            else:
                if row["implementation"] == ANY_DORA:
                    self.notes.add("Your imported DoRA is taken to be PEFT's.")
                added = (timed.step_ms or 0) - (own.step_ms or 0)
                return Known(step_ms + added, row["source"], row["run_id"])
        return None

    def ways(self, question: Question, changes: Mapping[str, Any]) -> list[Way]:
        """One for each of the question's GPUs."""
        changes = {name: new for name, new in changes.items() if new != getattr(question.job.workload, name)}
        rows = self.rows(question.changed(changes).job, question.gpus)
        return [Way(row, changes, config_lines(question.tool, changes)) for row in rows]


def _essence(job: Job) -> Job:
    """Without its name, and without what changes the time so little that the arithmetic can add it."""
    phase = "gradient" if job.workload.phase == "step" else job.workload.phase
    if job.layout.num_gpus == 1 and job.can_fuse:  # ZeRO's first stages then shard nothing
        job = replace(job, layout=Layout())
    return job.with_settings(model="", phase=phase, optimizer=None, upcast=False)


def ways(question: Question, timer: Timer) -> list[Way]:
    """Those that fit at the same tokens a step, the cheapest first. Of several GPUs, each has its best."""
    work, found = question.job.workload, []
    sequences = work.batch * work.grad_accum
    batches = {work.batch} | {n for n in range(1, LARGEST_BATCH + 1) if sequences % n == 0}
    for batch, checkpointing in product(
        sorted(batches), (False,) if work.phase == "inference" else (True, False)
    ):
        changes = {"batch": batch, "grad_accum": sequences // batch, "checkpointing": checkpointing}
        with suppress(InputError):  # more micro-batches than a job may have
            found += [way for way in timer.ways(question, changes) if way.row.fits]
    found.sort(key=lambda way: _rank(way, question))
    if question.chooses:
        best = {way.row.gpu: way for way in reversed(found)}
        found = [way for way in found if way is best[way.row.gpu]]
    return found[:WAYS_SHOWN]


def _rank(way: Way, question: Question) -> tuple[float, ...]:
    """By the cost of a token, then by time. Of equals, the smaller change and the smaller GPU come first."""
    step_ms, price = way.row.step_ms or math.inf, question.prices.get(way.row.gpu)
    cost = math.inf if price is None else price * step_ms
    return cost, step_ms, len(way.changes), way.row.capacity_mib


def changes(question: Question, timer: Timer) -> list[Way]:
    """What saves memory, but makes it another job."""
    work, offers = question.job.workload, list[dict[str, Any]]()
    has_logits = work.loss == PLAIN_LOSS and work.loss_tokens and work.phase != "inference"
    if has_logits and question.job.objective == SFT and (loss := loss_without_logits(question.tool)):
        offers.append({"loss": loss})
    if work.quantization == UNQUANTIZED and work.rank:
        offers.append({"quantization": NF4})
    if len(offers) == 2:
        offers.append(offers[0] | offers[1])
    return [way for offer in offers for way in timer.ways(question, offer)]


def fewest_gpus(question: Question) -> Layout | None:
    """Doubling the count. What the question leaves open is searched, the least sharding of layers first."""
    job, given = question.job, {name: n for name, n in question.fixed_layout.items() if name != "num_gpus"}
    free = not given.keys() & {"tp", "pp", "ep"}
    candidates = [
        replace(Layout(tp=tp, pp=pp, zero=3 if free else job.layout.zero), **given)
        for pp, tp in (product(PIPELINE_WAYS, TENSOR_WAYS) if free else [(1, 1)])
    ]
    if job.layout.num_gpus == 1 and estimate(job, question.gpu).fits:
        return job.layout
    count = candidates[0].tp * candidates[0].pp * candidates[0].cp
    while count <= MAX_GPUS:
        for layout in (replace(candidate, num_gpus=count) for candidate in candidates):
            with suppress(InputError):
                layout.check(job.shape)
                if estimate(replace(job, layout=layout), question.gpu).fits:
                    return layout
        count *= 2
    return None


def largest_setting(question: Question, name: str) -> int | None:
    def fits(value: int) -> bool:
        with suppress(InputError):  # more tokens than an iteration may have
            return estimate(question.changed({name: value}).job, question.gpu).fits
        return False

    return largest(fits, WORKLOAD_SETTINGS[name].maximum or 1)


def largest(fits: Callable[[int], bool], maximum: int) -> int | None:
    """From 1 to `maximum`, where whatever is below a number that fits also fits."""
    return bisect_left(range(1, maximum + 1), True, key=lambda n: not fits(n)) or None
