"""A run from plan to rows: build, check, warm up, then time in interleaved rounds."""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from datetime import UTC, datetime

import pyarrow as pa
import torch

from perf import intervals, stopwatch
from perf.bench import check, machine, memory
from perf.bench.models import Blueprint, find_blueprint
from perf.bench.progress import Progress
from perf.bench.subject import Subject
from perf.bench.trace import Trace
from perf.bench.trial import Trial, judge
from perf.errors import InputError
from perf.estimate.admission import admit
from perf.record_format import new_run_id
from perf.store.schema import to_table
from perf.workload.implementations import IMPLEMENTATIONS, RIVALS
from perf.workload.request import Plan
from perf.workload.settings import Workload
from perf.workload.shape import shape_text, target_names


def run(
    plan: Plan,
    progress: Progress,
    on_times: Callable[[pa.Table], object] = lambda _: None,
    trace: Trace | None = None,
    tags: Mapping[str, str] | None = None,
) -> pa.Table:
    """`on_times` gets the rows before they are profiled, which may take minutes, or crash."""
    blueprint = find_blueprint(plan.workload)
    config = blueprint.own_config()
    plan = admit(plan, config, blueprint.layer_names().keys() if config else None)
    for note in plan.notes:
        progress.say(note)
    device = torch.device(plan.device.name)
    trials = [Trial(name, plan.backend) for name in plan.implementations]
    progress.total = 3 + len(trials) * (3 + plan.repeats)

    @contextmanager
    def on_device() -> Iterator[None]:
        """Rows are made outside it, where they cannot run into the limit on memory."""
        with (
            torch.cuda.device(device if device.type == "cuda" else -1),
            memory.allocations_fail_when_full(device),
        ):
            yield

    started = datetime.now(UTC).replace(tzinfo=None)
    with on_device():
        subject = _checked_subject(blueprint, plan, trials, progress)
        if blueprint.why_random:
            progress.say(blueprint.why_random)
        # Only now, or the check's and the build's temporaries would leave the heap full of holes.
        allocator = memory.keep_freed_memory(device)
        busy = _time(subject, trials, plan, progress) if subject else ""
    run_id = new_run_id(started)
    shared = {
        "run_id": run_id,
        "created_at": started,
        "stored_at": datetime.now(UTC).replace(tzinfo=None),
        "source": "measured",
        "command": plan.command(),
        "num_gpus": 1,
        "padding": plan.workload.examples.padding,
        "shape": config and shape_text(config),
        "allocator": allocator,
        **asdict(plan.workload),
        **machine.environment(plan.device),
    }
    shared_tags = {**(tags or {}), "weights": blueprint.weights, **({"warning": busy} if busy else {})}

    def table() -> pa.Table:
        return to_table(shared | trial.outcome() | {"tags": shared_tags | trial.tags} for trial in trials)

    on_times(table())
    memory.stop_growing_heap(device)
    with on_device():
        for trial in trials:
            progress.stage(f"Profiling {trial.implementation}", 1)
            if subject and trial.status == "ok":
                trial.explain(subject, trace)
    if trace:
        trace.keep(run_id)
    return table()


def _checked_subject(
    blueprint: Blueprint, plan: Plan, trials: list[Trial], progress: Progress
) -> Subject | None:
    """The subject to time, once the trials have been judged on its first layers. None if it does not fit."""

    def build(workload: Workload, stage: str) -> Subject | None:
        progress.stage(stage, 1)
        try:
            return Subject(blueprint, workload, torch.device(plan.device.name))
        except (RuntimeError, MemoryError, OSError, ValueError) as error:
            if not stopwatch.is_out_of_memory(error):
                raise InputError(f"{workload.model} could not be loaded: {error}") from error
        for trial in trials:
            if trial.status == "ok":
                trial.status, trial.message = "oom", "Out of memory while building the model."
        return None

    checked = _layers_to_check(blueprint, plan.workload)
    deep = (plan.workload.layers or blueprint.depth) > checked
    if deep:
        try:
            subject = build(replace(plan.workload, layers=checked), "Building the model's first layers")
        except InputError:  # some models, such as Gemma 3n, have weights whose shape depends on the depth
            deep = False
    if not deep:
        subject = build(plan.workload, "Building the model")
    if subject:
        judge(subject, trials, progress)
    if not (subject and deep):
        return subject
    del subject  # or it would count in every peak
    if any(IMPLEMENTATIONS[trial.implementation].compiled for trial in trials):
        torch.compiler.reset()
    gc.collect()
    return build(plan.workload, "Building the model")


def _layers_to_check(blueprint: Blueprint, workload: Workload) -> int:
    """A hybrid model's first blocks may lack some kinds of layer, even all that are adapted."""
    targets = target_names(workload.target_modules)
    depths = [depth for name, depth in blueprint.layer_names().items() if not targets or name in targets]
    return max([check.CHECKED_LAYERS, *depths])


def _time(subject: Subject, trials: list[Trial], plan: Plan, progress: Progress) -> str:
    """Returns a warning if the machine was busy."""
    for trial in trials:
        progress.stage(f"Warming up {trial.implementation} and measuring its memory", 1)
        if trial.status == "ok":
            with trial.recording_failure():
                trial.measure_memory(subject)

    rounds = f"up to {plan.repeats}" if plan.until else plan.repeats
    other_work = stopwatch.OtherWork(subject.device)
    for round_index in range(plan.repeats):
        for trial in stopwatch.in_turn(trials, round_index):
            progress.stage(
                f"Round {round_index + 1} of {rounds}: {trial.implementation}",
                1,
            )
            if trial.status == "ok":
                with trial.recording_failure():
                    trial.take_sample(subject)
        if plan.until and round_index + 1 >= stopwatch.MIN_ROUNDS and _are_narrow(trials, plan.until):
            progress.advance(len(trials) * (plan.repeats - round_index - 1))
            break
    else:
        if plan.until:
            progress.say(f"After {plan.repeats} rounds, not every speedup is known to within {plan.until}.")
    return other_work.warning()


def _are_narrow(trials: list[Trial], until: str) -> bool:
    timed = [trial for trial in trials if trial.status == "ok"]
    baselines = [trial for trial in timed if trial.implementation in RIVALS] or timed
    speedups = (intervals.speedup(base.samples_ms, own.samples_ms) for base in baselines for own in timed)
    return all(each.is_within(float(until.removesuffix("%")) / 100) for each in speedups)
