"""A run from plan to rows: build, check, warm up, then time in interleaved rounds."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import UTC, datetime

import pyarrow as pa
import torch
from filelock import FileLock, Timeout

from perf import paths
from perf.bench import machine, memory
from perf.bench.admission import admit
from perf.bench.models import Blueprint, find_blueprint
from perf.bench.progress import Progress
from perf.bench.request import Plan
from perf.bench.subject import Subject
from perf.bench.trial import Trial
from perf.bench.verdicts import judge
from perf.errors import InputError
from perf.store.schema import to_table


def run(plan: Plan, progress: Progress) -> pa.Table:
    blueprint = find_blueprint(plan.workload)
    plan = admit(plan, blueprint.shape())
    device = torch.device(plan.device.name)
    environment = machine.environment(plan.device) | {"allocator": memory.keep_freed_memory(device)}
    trials = [Trial(name, plan.backend) for name in plan.implementations]
    progress.total = 2 + len(trials) * (3 + plan.repeats)

    with (
        _exclusive(plan.device.uuid or f"{environment['machine_id']}-cpu0", progress),
        torch.cuda.device(device if device.type == "cuda" else -1),
        memory.allocations_fail_when_full(device),
    ):
        started = datetime.now(UTC).replace(tzinfo=None)
        _measure(blueprint, plan, trials, progress)

    shared = {
        "run_id": f"{started:%Y%m%d-%H%M%S}-{secrets.token_hex(4)}",
        "created_at": started,
        "stored_at": datetime.now(UTC).replace(tzinfo=None),
        "source": "measured",
        "command": plan.command(),
        "num_gpus": 1,
        "tags": {"weights": blueprint.weights},
        "shape": blueprint.stored_shape(),
        **asdict(plan.workload),
        **environment,
    }
    return to_table(shared | trial.outcome() for trial in trials)


@contextmanager
def _exclusive(device_key: str, progress: Progress) -> Iterator[None]:
    """Two runs on one device would spoil each other's times."""
    lock = FileLock(paths.locks_dir() / f"{device_key}.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        progress.stage("Waiting for another run to finish on this device")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _measure(blueprint: Blueprint, plan: Plan, trials: list[Trial], progress: Progress) -> None:
    progress.stage(f"Building the model, with {blueprint.weights} weights", 1)
    try:
        subject = Subject(blueprint, plan.workload, torch.device(plan.device.name))
    except (RuntimeError, MemoryError, OSError, ValueError) as error:
        if not memory.is_out_of_memory(error):
            raise InputError(f"{plan.workload.model} could not be loaded: {error}") from error
        for trial in trials:
            trial.status, trial.message = "oom", "Out of memory while building the model."
        return

    judge(subject, trials, progress)
    for trial in trials:
        progress.stage(f"Warming up {trial.implementation} and measuring its memory", 1)
        if trial.status == "ok":
            with trial.recording_failure():
                trial.measure_memory(subject)

    for round_index in range(plan.repeats):
        # A rotating start spreads drift, and the state that the previous contender left, over all.
        first = round_index % len(trials)
        for trial in trials[first:] + trials[:first]:
            progress.stage(f"Round {round_index + 1} of {plan.repeats}: {trial.implementation}", 1)
            if trial.status == "ok":
                with trial.recording_failure():
                    trial.take_sample(subject)

    for trial in trials:
        progress.stage(f"Profiling {trial.implementation}", 1)
        if trial.status == "ok":
            trial.explain(subject)
