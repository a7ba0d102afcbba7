"""A run from plan to rows: build, check, warm up, then time in interleaved rounds."""

import secrets
from dataclasses import asdict
from datetime import UTC, datetime

import pyarrow as pa
import torch

from perf.bench import machine, memory
from perf.bench.models import Blueprint, find_blueprint
from perf.bench.progress import Progress
from perf.bench.subject import Subject
from perf.bench.trial import Trial
from perf.bench.verdicts import judge
from perf.errors import InputError
from perf.estimate.admission import admit
from perf.spec.request import Plan
from perf.spec.shape import shape_text
from perf.store.schema import to_table


def run(plan: Plan, progress: Progress) -> pa.Table:
    blueprint = find_blueprint(plan.workload)
    plan = admit(plan, blueprint.own_config())
    device = torch.device(plan.device.name)
    environment = machine.environment(plan.device) | {"allocator": memory.keep_freed_memory(device)}
    trials = [Trial(name, plan.backend) for name in plan.implementations]
    progress.total = 2 + len(trials) * (3 + plan.repeats)

    with (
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
        "shape": shape_text(config) if (config := blueprint.own_config()) else None,
        **asdict(plan.workload),
        **environment,
    }
    return to_table(shared | trial.outcome() for trial in trials)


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
