"""How far a run is: a bar on a terminal and, for the dashboard, a small file."""

import json
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import NamedTuple, Self

from rich import progress
from rich.console import Console


class ProgressState(NamedTuple):
    stage: str
    fraction: float


def read_progress(file: Path) -> ProgressState | None:
    try:
        return ProgressState(*json.loads(file.read_text(encoding="utf-8")))
    except (FileNotFoundError, ValueError):  # not yet written, or emptied by a power cut
        return None


class Progress:
    def __init__(self, file: Path | None = None) -> None:
        """With a `file`, standard error is a job's log, which gets a line for each stage."""
        self.total = 1
        self._done = 0
        self._file = file
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            auto_refresh=False,  # a drawing thread would take time from the samples
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._bar.stop()

    def advance(self, steps: int) -> None:
        """Count steps that have ended."""
        self._done += steps

    def stage(self, stage: str, steps: int = 0) -> None:
        """Announce what starts now. It accounts for `steps` of the total once the next stage starts."""
        fraction = min(1.0, self._done / self.total)
        self._done += steps
        self._bar.update(self._task, description=stage, completed=fraction, total=1, refresh=True)
        if self._bar.disable and self._file:
            self.say(f"[{'#' * round(20 * fraction):.<20}] {fraction:4.0%} {stage}")
        if self._file:
            partial = self._file.with_suffix(".partial")
            with suppress(OSError):  # a full disk may have room again when the result is ready
                partial.write_text(json.dumps(ProgressState(stage, fraction)), encoding="utf-8")
                partial.replace(self._file)

    def waiting(self) -> None:
        self.stage(text := "Waiting for another run to finish on this device")
        if self._bar.disable and not self._file:  # silence would look like a hang
            self.say(text)

    def say(self, text: str) -> None:
        with suppress(OSError):
            self._console.print(text)
