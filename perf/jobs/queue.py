"""Jobs, each a process and its folder. There is no daemon: each waits for the earlier ones on its device."""

import json
import shutil
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import psutil

from perf import locks, paths
from perf.bench.progress import read_progress
from perf.errors import InputError, last_error
from perf.processes import python_module
from perf.workload.request import Plan

State = Literal["queued", "running", "finished", "failed", "cancelled"]

RECORD, LOG, ROWS, PROGRESS, CANCELLED = "job.json", "log.txt", "rows.json", "progress.json", "cancelled"
ENDED = "ended"
STORED_RUN = "run_id"  # written once a run's times are stored, which is before it is profiled
POLL_SECONDS = 0.5
KILL_SECONDS = 5
MAX_ACTIVE_JOBS = 20
EVERY_DEVICE = "every device"
SUBMISSIONS = "queue"  # the name of its lock


@dataclass(frozen=True)
class Job:
    """Its state is read off the process and the folder, so no crash can leave it stale."""

    folder: Path
    pid: int
    title: str
    device: str
    arguments: list[str]
    command: str = "run"

    @classmethod
    def load(cls, folder: Path) -> "Job":
        return cls(folder, **json.loads((folder / RECORD).read_text(encoding="utf-8")))

    @property
    def id(self) -> str:
        """Ids sort in order of submission."""
        return self.folder.name

    def submitted_at(self) -> datetime:
        return datetime.fromtimestamp(int(self.id) / 1e9, UTC)

    def ended_at(self) -> datetime:
        """Its last sign of life, if no server was there to see it end."""
        moments = [self.submitted_at()]
        for name in (LOG, ROWS, CANCELLED, ENDED):
            with suppress(OSError):
                moments.append(datetime.fromtimestamp((self.folder / name).stat().st_mtime, UTC))
        return max(moments)

    def process(self) -> psutil.Process | None:
        try:
            process = psutil.Process(self.pid)
            words = process.cmdline()
        except psutil.Error:  # gone, a zombie, or someone else's
            return None
        # A pid gets reused. The command line is empty for an instant while a process starts.
        return process if not words or str(self.folder) in words else None

    def state(self) -> State:
        if self.process():
            return "running" if self.progress() else "queued"
        if (rows := self.rows()) and not self.error():  # a run that could not be stored prints its rows too
            return "failed" if self.failures() == len(rows) else "finished"
        return "cancelled" if (self.folder / CANCELLED).exists() else "failed"

    def progress(self) -> tuple[str, float] | None:
        return read_progress(self.folder / PROGRESS)

    def rows(self) -> list[dict[str, Any]]:
        """What the run printed at its end."""
        try:
            return list(json.loads((self.folder / ROWS).read_bytes()))
        except (OSError, ValueError):
            return []

    def run_ids(self) -> list[str]:
        """What it has stored. A run that ended early, while it was profiled, has stored its times."""
        with suppress(OSError):
            return [(self.folder / STORED_RUN).read_text(encoding="utf-8")]
        return list(dict.fromkeys(row["run_id"] for row in self.rows() if row["run_id"]))

    def failures(self) -> int:
        """How many of a sweep's cells, or of a run's implementations, went wrong."""
        if self.command == "sweep":
            return sum(bool(line["message"]) for line in self.rows())
        return sum(row["status"] != "ok" for row in self.rows())

    def log(self) -> str:
        try:
            return (self.folder / LOG).read_text(encoding="utf-8", errors="replace")
        except FileNotFoundError:
            return ""

    def error(self) -> str | None:
        """Why the run was refused or could not be stored, in its own words."""
        return last_error(self.log())


def jobs() -> list[Job]:
    """The newest first."""
    found = []
    for record in sorted(paths.jobs_dir().glob(f"*/{RECORD}"), reverse=True):
        with suppress(OSError, ValueError):  # deleted just now, or emptied by a power cut
            if record.parent.name.isdecimal():  # not somebody's copy of a folder
                found.append(Job.load(record.parent))
    return found


def active_jobs() -> list[Job]:
    return [job for job in jobs() if job.process()]


def submit(plan: Plan, title: str) -> Job:
    """Queue the plan, unless it is queued or running already: a double click makes one job."""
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


def resubmit(job: Job) -> Job:
    return submit_command(job.command, job.arguments, job.title, job.device)


def _start(record: dict[str, Any]) -> Job:
    folder = paths.jobs_dir() / str(time.time_ns())
    folder.mkdir(parents=True)
    with (folder / ROWS).open("wb") as rows, (folder / LOG).open("wb") as log:
        words = [record["command"], *record["arguments"], "--format", "json", "--job", str(folder)]
        process = python_module("perf", words, subprocess.DEVNULL, rows, log)
    threading.Thread(target=_reap, args=(process, folder), daemon=True).start()

    try:
        partial = folder / f"{RECORD}.partial"
        partial.write_text(json.dumps({**record, "pid": process.pid}), encoding="utf-8")
        partial.replace(folder / RECORD)
    except OSError:  # without a record nobody could see or cancel it
        process.kill()
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return Job.load(folder)


def _reap(process: subprocess.Popen[bytes], folder: Path) -> None:
    """Or it would linger as a zombie. A killed process cannot note its own end."""
    process.wait()
    with suppress(OSError):
        (folder / ENDED).touch()


def wait_for_turn(folder: Path) -> None:
    """Called by the job itself, before it loads PyTorch, which would disturb the run ahead."""
    with locks.holding([SUBMISSIONS]):  # the record is written under this lock
        own = Job.load(folder)
    ahead = ahead_of(own, active_jobs())
    while any(job.process() for job in ahead):
        time.sleep(POLL_SECONDS)


def ahead_of(own: Job, active: list[Job]) -> list[Job]:
    return [
        job
        for job in active
        if job.id < own.id and (job.device == own.device or EVERY_DEVICE in (job.device, own.device))
    ]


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
