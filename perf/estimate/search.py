"""The ways to run a job: their time and cost, the best few, and the edges of what fits."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

from perf.errors import InputError
from perf.estimate.estimator import Estimate, estimate, estimate_on
from perf.estimate.job import MAX_GPUS, SFT, Job, Layout
from perf.estimate.question import Question
from perf.workload.configs.lines import change_without_logits, config_lines
from perf.workload.implementations import ANY_DORA
from perf.workload.lengths import FULL_LENGTH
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
    run_id: str | None  # that the time is from
    estimated_ms: float | None  # beside a time from another source too
    layers_kept: int  # that go without their checkpoint


class Way(NamedTuple):
    row: Row
    changes: Mapping[str, Any]
    lines: list[str]  # of the config


class Known(NamedTuple):
    """A time that is not the arithmetic's."""

    step_ms: float
    source: str
    run_id: str | None = None


def row_of(found: Estimate, question: Question, known: Known | None = None) -> Row:
    job, gpu = found.job, found.gpu
    step_ms, source, run_id = known or (found.step_ms, ESTIMATED if found.step_ms else None, None)
    rate = step_ms and 1000 * job.tokens / step_ms / job.layout.sharers
    gpu_hours = question.tokens / rate / 3600 if rate and question.tokens else None
    price = question.prices.get(gpu.name)
    return Row(
        implementation=job.contender.name,
        gpu=gpu.name,
        precision=job.workload.precision,
        peak_mib=found.peak_mib,
        needed_mib=found.needed_mib,
        capacity_mib=gpu.memory_mib,
        fits=found.fits,
        time_source=source,
        step_ms=step_ms,
        step_range_ms=None if known else found.step_range_ms,
        tokens_per_s_per_gpu=rate,
        hours=gpu_hours and gpu_hours / job.layout.num_gpus,
        cost=None if gpu_hours is None or price is None else gpu_hours * price,
        run_id=run_id,
        estimated_ms=found.step_ms,
        layers_kept=found.kept.layers,
    )


def known_time(
    found: Estimate, question: Question, measurements: Sequence[Measurement], notes: set[str]
) -> Known | None:
    """An MFU, or a stored result of this very job. `notes` hears what became of stored results."""
    job, gpu = found.job, found.gpu
    peak, gflop = gpu.peak_tflops.get(job.workload.precision), job.gflop / job.layout.sharers
    if question.mfu:
        is_own = job.contender == question.job.contender
        return Known(gflop / (question.mfu * peak), BY_MFU) if peak and is_own else None
    for measured, name, row in measurements:
        if name != gpu.name or _essence(measured) != _essence(job):
            continue
        step_ms = 1000 * job.tokens / row["tokens_per_s_per_gpu"] / job.layout.sharers
        passed_over = f"Run {row['run_id']} is of this job, but was passed over: it is"
        if peak and gflop / step_ms > peak:
            notes.add(f"{passed_over} faster than the peak of {name}, as a whole cluster's rate is.")
        elif found.step_range_ms and step_ms > IMPLAUSIBLE * found.step_range_ms[1]:
            notes.add(f"{passed_over} over {IMPLAUSIBLE} times slower than {name} should be.")
        else:
            if row["implementation"] == ANY_DORA:
                notes.add("Your imported DoRA is taken to be PEFT's.")
            lacks_step = measured.workload.phase != job.workload.phase == "step"
            notes.add(f"Run {row['run_id']} is of this job{', without the optimizer' * lacks_step}.")
            return Known(step_ms, row["source"], row["run_id"])
    return None


def _essence(job: Job) -> tuple[Any, ...]:
    """Without its names, and without an adapter's optimizer, which takes next to no time."""
    contender, work = job.contender.on(job.workload), job.workload
    batches = work.examples.micro_batches if work.lengths != FULL_LENGTH else None
    work = replace(job.timed(False).workload, model="")
    if work.rank and work.phase == "step":
        work = replace(work, phase="gradient", optimizer=None)
    is_whole = job.layout.num_gpus == 1 and job.can_fuse  # ZeRO's first stages then shard nothing
    return job.shape, work, batches, contender, Layout() if is_whole else job.layout, job.objective


def _ways(question: Question, changes: Mapping[str, Any]) -> list[Way]:
    """One for each of the question's GPUs. They are all estimates, so that they compare."""
    changes = {name: new for name, new in changes.items() if new != getattr(question.job.workload, name)}
    found = []
    for each in estimate_on(question.changed(changes).job, question.gpus):
        # A card without bf16 is planned in fp16, which the config must then say.
        precision = each.job.workload.precision
        needed = {"precision": precision} if precision != question.job.workload.precision else {}
        found.append(Way(row_of(each, question), changes, config_lines(question.tool, changes | needed)))
    return found


def ways(question: Question) -> list[Way]:
    """Those that fit at the same examples a step, the cheapest first. Of several GPUs, each has its best."""
    work, found = question.job.workload, []
    sequences = work.batch * work.grad_accum
    batches = {work.batch} | {n for n in range(1, LARGEST_BATCH + 1) if sequences % n == 0}
    # Where checkpoints are left out as memory allows, turning them off gains nothing more.
    choices = (True,) if question.job.options.recompute == "auto" and work.checkpointing else (True, False)
    for batch, checkpointing in product(sorted(batches), (False,) if work.phase == "inference" else choices):
        changes = {"batch": batch, "grad_accum": sequences // batch, "checkpointing": checkpointing}
        with suppress(InputError):  # more micro-batches than a job may have
            found += [way for way in _ways(question, changes) if way.row.fits]
    found.sort(key=lambda way: _rank(way, question))
    if question.chooses:
        best = {way.row.gpu: way for way in reversed(found)}
        found = [way for way in found if way is best[way.row.gpu]]
    return found


def _rank(way: Way, question: Question) -> tuple[float, ...]:
    """By the cost of a token, then by its time. Of equals, the smaller change and GPU come first."""
    rate, price = way.row.tokens_per_s_per_gpu, question.prices.get(way.row.gpu)
    seconds = 1 / rate if rate else math.inf
    return math.inf if price is None else price * seconds, seconds, len(way.changes), way.row.capacity_mib


def changes(question: Question) -> list[Way]:
    """What saves memory, but makes it another job: each change alone, and then all of them."""
    work, offers = question.job.workload, list[dict[str, Any]]()
    if work.upcast:
        offers.append({"upcast": False})
    has_logits = work.loss == PLAIN_LOSS and work.loss_tokens and work.phase != "inference"
    if has_logits and question.job.objective == SFT and (change := change_without_logits(question.tool)):
        offers.append(change)
    if work.quantization == UNQUANTIZED and work.rank:
        offers.append({"quantization": NF4})
    if len(offers) > 1:
        offers.append({name: value for offer in offers for name, value in offer.items()})
    return [way for offer in offers for way in _ways(question, offer)]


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
