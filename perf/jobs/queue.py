"""Starting and cancelling jobs. There is no daemon: each job waits for the earlier ones on its device."""

import json
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
from filelock import FileLock

from perf import paths
from perf.bench.request import Plan
from perf.bench.workload import describe
from perf.errors import InputError
from perf.jobs.job import CANCELLED, LOG, RECORD, ROWS, Job
from perf.jobs.launch import launch

POLL_SECONDS = 0.5
KILL_SECONDS = 5


def jobs() -> list[Job]:
    """The newest first."""
    found = []
    for record in sorted(paths.jobs_dir().glob(f"*/{RECORD}"), reverse=True):
        with suppress(OSError, ValueError):  # deleted just now, or emptied by a power cut
            found.append(Job.load(record.parent))
    return found


def active_jobs() -> list[Job]:
    return [job for job in jobs() if job.process()]


def submit(plan: Plan) -> Job:
    """Queue the plan, unless it is queued or running already: a double click makes one job."""
    try:
        with _submissions():
            same = [job for job in active_jobs() if job.arguments == plan.arguments()]
            return same[0] if same else _start(plan)
    except OSError as error:
        raise InputError(f"The job could not be started in {paths.jobs_dir()}: {error}") from error


def _submissions() -> FileLock:
    return FileLock(paths.locks_dir() / "queue.lock")


def _start(plan: Plan) -> Job:
    folder = paths.jobs_dir() / str(time.time_ns())
    folder.mkdir(parents=True)
    with (folder / ROWS).open("wb") as rows, (folder / LOG).open("wb") as log:
        process = launch(["run", *plan.arguments(), "--format", "json", "--job", str(folder)], rows, log)
    threading.Thread(target=process.wait, daemon=True).start()  # or it would linger as a zombie

    title = describe({**vars(plan.workload), "gpu": plan.device.gpu})
    record = {"pid": process.pid, "title": title, "device": plan.device.name, "arguments": plan.arguments()}
    partial = folder / f"{RECORD}.partial"
    partial.write_text(json.dumps(record), encoding="utf-8")
    partial.replace(folder / RECORD)
    return Job.load(folder)


def wait_for_turn(folder: Path) -> None:
    """Called by the job itself, before it loads PyTorch, which would disturb the run ahead."""
    with _submissions():  # the record is written under this lock
        own = Job.load(folder)
    ahead = [job for job in active_jobs() if job.device == own.device and job.id < own.id]
    while any(job.process() for job in ahead):
        time.sleep(POLL_SECONDS)


def cancel(job: Job) -> None:
    """Killing is safe at any moment, because a result appears whole or not at all."""
    if (process := job.process()) is None:
        return
    (job.folder / CANCELLED).touch()
    with suppress(psutil.NoSuchProcess):
        for member in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    with suppress(psutil.TimeoutExpired):
        process.wait(KILL_SECONDS)
