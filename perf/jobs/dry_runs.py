"""Dry runs that are kept in the user's store, with those of their own measurements, which calibrate them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

from perf import locks
from perf.bench.dry import dry_runs
from perf.bench.progress import ProgressState
from perf.errors import InputError
from perf.estimate.jobs import can_follow
from perf.estimate.record import DryRun, Job
from perf.spec.implementations import RUNNABLE
from perf.spec.workload import Workload
from perf.store import estimates
from perf.store.database import Store

# Each adds a few seconds, once.
MAX_CALIBRATING_JOBS = 4
NOT_YET_FOLLOWED = """
    FROM describable ANTI JOIN dry_runs USING (workload_id, implementation)
    WHERE source = 'measured' AND list_contains($gpus, gpu) AND list_contains($names, implementation)
        AND NOT starts_with(model, 'linear-')
    ORDER BY created_at DESC, implementation LIMIT $count"""


def follow(
    jobs: Sequence[Job], gpus: Sequence[str], store: Store, on_progress: Callable[[ProgressState], object]
) -> list[str]:
    """Afterwards the store's `estimates` has these jobs. Returns what the user should know."""
    names = list(filter(can_follow, RUNNABLE))
    measured = store.at(None).rows(NOT_YET_FOLLOWED, gpus=list(gpus), names=names, count=MAX_CALIBRATING_JOBS)
    wanted = list(dict.fromkeys([*jobs, *(Job(Workload.of(row), row["implementation"]) for row in measured)]))
    notes, done = [], 0
    try:
        for done, record in enumerate(_in_turn(wanted, on_progress), 1):  # noqa: B007
            try:
                estimates.keep(record)
            except OSError as error:
                store.include_dry_runs([record])
                notes.append(f"The dry runs could not be stored: {error.strerror}.")
    except InputError as error:
        if done < len(set(jobs)):
            raise
        notes.append(f"One of your measurements could not calibrate this. {error}")
    store.refresh()
    return list(dict.fromkeys(notes))


def _in_turn(jobs: Sequence[Job], on_progress: Callable[[ProgressState], object]) -> Iterator[DryRun]:
    """A dry run keeps a core busy, which would spoil a benchmark of the CPU."""
    waiting = ProgressState("Waiting for a benchmark of the CPU to finish", 0)
    with locks.holding(["cpu"], lambda: on_progress(waiting)), closing(dry_runs(jobs)) as records:
        for index, job in enumerate(jobs):
            stage = f"Following {job.implementation} through {job.workload.model}"
            on_progress(ProgressState(stage, (index + 0.5) / (len(jobs) + 0.5)))
            yield next(records)
