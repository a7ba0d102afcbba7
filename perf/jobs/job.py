"""One job: a process and its folder. The state is read off both, so no crash can leave it stale."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import psutil

from perf.bench.progress import read_progress
from perf.errors import last_error

State = Literal["queued", "running", "finished", "failed", "cancelled"]

RECORD, LOG, ROWS, PROGRESS, CANCELLED = "job.json", "log.txt", "rows.json", "progress.json", "cancelled"


@dataclass(frozen=True)
class Job:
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
        if self.rows() and not self.error():  # a run that could not be stored prints its rows too
            return "finished"
        return "cancelled" if (self.folder / CANCELLED).exists() else "failed"

    def progress(self) -> tuple[str, float] | None:
        return read_progress(self.folder / PROGRESS)

    def rows(self) -> list[dict[str, Any]]:
        """What the run printed at its end."""
        try:
            return list(json.loads((self.folder / ROWS).read_bytes()))
        except (OSError, ValueError):
            return []

    def log(self) -> str:
        try:
            return (self.folder / LOG).read_text(encoding="utf-8", errors="replace")
        except FileNotFoundError:
            return ""

    def error(self) -> str | None:
        """Why the run was refused or could not be stored, in its own words."""
        return last_error(self.log())
