"""Dry runs that are kept in the user's store, with those of their own measurements, which calibrate them."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

from perf import locks
from perf.bench.dry import dry_runs
from perf.bench.progress import ProgressState
from perf.errors import InputError
from perf.estimate.jobs import can_follow
from perf.estimate.record import DryRun, Job
from perf.store import estimates
from perf.store.database import Store
from perf.workload.implementations import IMPLEMENTATIONS, RUNNABLE
from perf.workload.settings import Workload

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


class _StoppedError(Exception):
    pass


class Background:
    """`follow` in a thread, for a page that polls it."""

    STARTING = ProgressState("Starting", 0)

    def __init__(
        self, jobs: Sequence[Job], gpu: str, store: Store, prepare: Callable[[], object] | None = None
    ) -> None:
        self.jobs, self.progress = jobs, self.STARTING
        self.problem: str | None = None
        self._stopped = False
        self._thread = threading.Thread(target=self._follow, args=(gpu, store, prepare), daemon=True)
        self._thread.start()

    def has_ended(self) -> bool:
        return not self._thread.is_alive()

    def stop(self) -> None:
        """After the job that it is at, which is kept."""
        self._stopped = True

    def _follow(self, gpu: str, store: Store, prepare: Callable[[], object] | None) -> None:
        try:
            if prepare:
                prepare()
            follow(self.jobs, [gpu], store, self._hear)
        except (InputError, OSError) as error:
            self.problem = str(error)
        except _StoppedError:
            pass

    def _hear(self, progress: ProgressState) -> None:
        if self._stopped:
            raise _StoppedError
        self.progress = progress


def _in_turn(jobs: Sequence[Job], on_progress: Callable[[ProgressState], object]) -> Iterator[DryRun]:
    """A dry run keeps a core busy, which would spoil a benchmark of the CPU."""
    waiting = ProgressState("Waiting for a benchmark of the CPU to finish", 0)
    with locks.holding(["cpu"], lambda: on_progress(waiting)), closing(dry_runs(jobs)) as records:
        for index, job in enumerate(jobs):
            stage = f"Following {IMPLEMENTATIONS[job.implementation].title}"
            on_progress(ProgressState(stage, (index + 0.5) / (len(jobs) + 0.5)))
            yield next(records)
