"""Starting and cancelling jobs. There is no daemon: each job waits for the earlier ones on its device."""

import json
import shutil
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from perf import locks, paths
from perf.errors import InputError
from perf.jobs.job import CANCELLED, LOG, RECORD, ROWS, Job
from perf.processes import python_module
from perf.spec.request import Plan
from perf.spec.workload import describe

POLL_SECONDS = 0.5
KILL_SECONDS = 5
MAX_ACTIVE_JOBS = 20
EVERY_DEVICE = "every device"
SUBMISSIONS = "queue"  # the name of its lock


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
    title = describe({**vars(plan.workload), "gpu": plan.device.gpu})
    return submit_command("run", plan.arguments(), title, plan.device.name)


def submit_command(command: str, arguments: list[str], title: str, device: str) -> Job:
    try:
        with locks.holding([SUBMISSIONS]):
            active = active_jobs()
            if same := [job for job in active if job.arguments == arguments]:
                return same[0]
            if len(active) >= MAX_ACTIVE_JOBS:
                raise InputError(f"The queue is full at {MAX_ACTIVE_JOBS} jobs. Wait for one, or cancel one.")
            return _start({"command": command, "arguments": arguments, "title": title, "device": device})
    except OSError as error:
        raise InputError(f"The job could not be started in {paths.jobs_dir()}: {error}") from error


def _start(record: dict[str, Any]) -> Job:
    folder = paths.jobs_dir() / str(time.time_ns())
    folder.mkdir(parents=True)
    with (folder / ROWS).open("wb") as rows, (folder / LOG).open("wb") as log:
        words = [record["command"], *record["arguments"], "--format", "json", "--job", str(folder)]
        process = python_module("perf", words, subprocess.DEVNULL, rows, log)
    threading.Thread(target=process.wait, daemon=True).start()  # or it would linger as a zombie

    try:
        partial = folder / f"{RECORD}.partial"
        partial.write_text(json.dumps({**record, "pid": process.pid}), encoding="utf-8")
        partial.replace(folder / RECORD)
    except OSError:  # without a record nobody could see or cancel it
        process.kill()
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return Job.load(folder)


def wait_for_turn(folder: Path) -> None:
    """Called by the job itself, before it loads PyTorch, which would disturb the run ahead."""
    with locks.holding([SUBMISSIONS]):  # the record is written under this lock
        own = Job.load(folder)
    ahead = [
        job
        for job in active_jobs()
        if job.id < own.id and (job.device == own.device or EVERY_DEVICE in (job.device, own.device))
    ]
    while any(job.process() for job in ahead):
        time.sleep(POLL_SECONDS)


def cancel(job: Job) -> None:
    """Killing is safe at any moment, because a result appears whole or not at all."""
    if (process := job.process()) is None:
        return
    with suppress(OSError):  # on a full disk it then shows as failed
        (job.folder / CANCELLED).touch()
    with suppress(psutil.NoSuchProcess):
        for member in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    with suppress(psutil.TimeoutExpired):
        process.wait(KILL_SECONDS)
