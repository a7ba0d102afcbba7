"""One implementation's passes over the subject, and the verdict that lets it be timed."""

import gc
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from perf import stopwatch
from perf.bench import breakdown, check, contenders, timing, tuning
from perf.bench.models import DTYPES
from perf.bench.progress import Progress
from perf.bench.subject import Subject
from perf.bench.trace import Trace
from perf.store.schema import time_columns
from perf.workload.implementations import IMPLEMENTATIONS, LINEUPS
from perf.workload.models import linear_features
from perf.workload.settings import NF4

# Rounding falls differently on every batch, so a complaint is settled by the best of five.
MAJORITY = 3


@dataclass
class Trial:
    implementation: str
    requested_backend: str = "auto"
    status: str = "ok"
    message: str | None = None
    backend: str | None = None
    errors: check.Errors = field(default_factory=dict)
    complaint: str | None = None
    peak_mib: float | None = None
    samples_ms: list[float] = field(default_factory=list)
    utilization: timing.Utilization = field(default_factory=timing.Utilization)
    profile: breakdown.Profile | None = None
    matmul_tflops: float | None = None
    tags: dict[str, str] = field(default_factory=dict)

    @contextmanager
    def recording_failure(self) -> Iterator[None]:
        """One implementation's failure is its result, and the others go on."""
        try:
            yield
        except Exception as error:
            self.status = "oom" if stopwatch.is_out_of_memory(error) else "error"
            self.message = _one_line(error)
        if self.status != "ok":
            gc.collect()  # the traceback held the tensors
            torch.cuda.empty_cache()

    def compare(self, subject: Subject, exact: check.Observation) -> None:
        self.errors = {}
        with self._installed(subject) as contender, contender.window():
            method = IMPLEMENTATIONS[self.implementation]
            if method.own_backend and method.options.skip_padding:
                check.let_it_watch(subject, contender.forward)
            self.errors = check.relative_errors(check.observe(subject, contender.forward), exact)

    def measure_memory(self, subject: Subject) -> None:
        """Also the warm-up."""
        method = IMPLEMENTATIONS[self.implementation]
        micro_batches = min(subject.workload.grad_accum, stopwatch.MICRO_BATCHES_TO_PEAK)
        once = partial(
            self._iterate, subject, micro_batches, lambda work: stopwatch.elapsed_ms(work, subject.device)
        )

        def timed(way: tuning.Way) -> float:
            subject.ways[method.name] = way
            return once()

        def work() -> None:
            # Only after a first micro-batch does the library skip padding and take spare memory.
            for _ in range(2 if micro_batches == 1 and method.own_backend else 1):
                once()

        if method.tuned:
            subject.ways[method.name] = tuning.fastest(subject, timed)
            self.tags["tuned"] = str(subject.ways[method.name])
        self.peak_mib = stopwatch.peak_mib(work, subject.device, subject.resident_tensors())

    def take_sample(self, subject: Subject) -> None:
        def clock(work: Callable[[], None]) -> float:
            if linear_features(subject.workload.model):
                timing.evict_cache(subject.device)
            with self.utilization.watching(subject.device):
                return stopwatch.elapsed_ms(work, subject.device)

        self.samples_ms.append(self._iterate(subject, subject.workload.grad_accum, clock))

    def explain(self, subject: Subject, trace: Trace | None = None) -> None:
        """After the samples, so that a profiler which cannot run here costs no measurement."""
        try:
            dtype = DTYPES[subject.workload.precision]
            self.matmul_tflops = timing.matmul_tflops(
                subject.device, dtype, "widened" in (self.backend or "")
            )
            if not IMPLEMENTATIONS[self.implementation].compiled:  # its kernels mix the parts
                with self._installed(subject) as contender:
                    self.profile = breakdown.profiled(subject, contender, self.implementation, trace)
        except Exception as error:
            self.message = f"{self.message or ''} Not profiled: {_one_line(error)}".strip()

    @contextmanager
    def _installed(self, subject: Subject) -> Iterator[contenders.Contender]:
        try:
            with contenders.install(self.implementation, subject, self.requested_backend) as contender:
                yield contender
                self.backend = contender.backend()
        finally:
            subject.clear_gradients()

    def _iterate(self, subject: Subject, micro_batches: int, clock: contenders.Clock) -> float:
        with self._installed(subject) as contender:

            def repeat() -> None:
                for index in range(micro_batches):
                    subject.micro_batch(contender.forward, index)

            return contender.iterate(subject, repeat, clock)

    def outcome(self) -> dict[str, Any]:
        samples = self.samples_ms if self.status == "ok" else []
        gradient_errors = [error for kind, error in self.errors.items() if kind != "output"]
        return {
            "implementation": self.implementation,
            "backend": self.backend,
            "status": self.status,
            "message": self.message,
            **time_columns(samples),
            "peak_mib": self.peak_mib if samples else None,
            **(self.profile._asdict() if self.profile else {}),
            "utilization_percent": self.utilization.percent() if samples else None,
            "matmul_tflops": self.matmul_tflops,
            "output_error": _finite(self.errors.get("output", math.inf)),
            "gradient_error": _finite(max(gradient_errors, default=math.inf)),
        }


def _one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:500]


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def judge(subject: Subject, trials: list[Trial], progress: Progress) -> None:
    progress.stage("Computing the reference", 1)
    positions = check.POSITIONS_ON_A_CPU if subject.device.type == "cpu" else None
    if subject.examples:
        subject.draw_batch(0, positions)
    passed: Counter[str] = Counter()
    failed: Counter[str] = Counter()
    undecided, batch = trials, 0
    while undecided:
        _compare(subject, undecided, progress, first=batch == 0)
        batch += 1
        for trial in undecided:
            (failed if trial.complaint else passed)[trial.implementation] += 1
            if failed[trial.implementation] == MAJORITY and trial.status == "ok":
                trial.status, trial.message = "mismatch", trial.complaint
        undecided = [
            trial
            for trial in undecided
            if trial.status == "ok"
            and failed[trial.implementation]
            and passed[trial.implementation] < MAJORITY
        ]
        if undecided:
            subject.draw_batch(batch, positions)
    if subject.examples:
        subject.draw_batch(0)
        subject.fused.clear()  # so that each watches a batch of the real size, within its peak


def _compare(subject: Subject, trials: list[Trial], progress: Progress, first: bool) -> None:
    """Sets each trial's errors and complaint on the current batch. Without a reference they stand."""
    # Stock PEFT's own error is the yardstick, whether or not it is to be timed.
    stock = {name: Trial(name) for name in map(_yardstick_of, trials)}
    stock |= {trial.implementation: trial for trial in trials if trial.implementation in stock}
    groups = {name: [trial] for name, trial in stock.items()}
    for trial in trials:
        if trial.implementation not in stock:
            # Other masks need a reference of their own. On NF4, PEFT's DoRA may draw for another dtype.
            method, work = IMPLEMENTATIONS[trial.implementation], subject.workload
            apart = work.dropout and (
                method.options.dropout != "peft" or (method.own_backend and work.quantization == NF4)
            )
            groups.setdefault(trial.implementation if apart else _yardstick_of(trial), []).append(trial)

    for name, group in groups.items():
        reference = Trial("reference")
        with reference.recording_failure():
            exact = check.observe_reference(subject, name, group[0].requested_backend)
        subject.clear_gradients()
        if reference.status != "ok":
            _leave_unchecked(group, reference)
            continue
        for trial in group:
            progress.stage(f"Checking {trial.implementation}", int(first and trial in trials))
            with trial.recording_failure():
                trial.compare(subject, exact)
            yardstick = stock[_yardstick_of(trial)]
            trial.complaint = check.complaint(trial.errors, yardstick.errors, subject.workload.precision)


def _yardstick_of(trial: Trial) -> str:
    return LINEUPS[IMPLEMENTATIONS[trial.implementation].method].stock


def _leave_unchecked(trials: list[Trial], reference: Trial) -> None:
    for trial in trials:
        if trial.status == "ok":
            # The reference needs the most memory, so the others may still fit.
            trial.status = "ok" if reference.status == "oom" else "error"
            trial.message = f"Not checked, because the reference failed: {reference.message}"
