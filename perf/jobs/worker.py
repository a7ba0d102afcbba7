"""What a machine does for a sweep: one cell, in a fresh process, on a device that it has to itself."""

import getpass
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout

from perf.bench.request import Device
from perf.errors import InputError
from perf.jobs.job import last_error
from perf.jobs.launch import detect_devices, python_module

POLL_SECONDS = 0.5

# A run's Parquet file, or why there is none.
Outcome = bytes | str


@cache
def devices() -> list[Device]:
    """The first call takes seconds."""
    return detect_devices()


def suited(among: Sequence[Device], gpu: str | None) -> list[Device]:
    """With no GPU model named, the GPUs, or the CPU if there is none."""
    if gpu is None:
        return [device for device in among if device.name != "cpu"] or list(among)
    return [device for device in among if gpu in (device.gpu, device.name)]


def measure(arguments: list[str], gpu: str | None) -> Outcome:
    try:
        if not (candidates := suited(devices(), gpu)):
            return f"This machine has no {gpu}, only {', '.join(sorted({d.gpu for d in devices()}))}."
        with _free_device(candidates) as device, tempfile.TemporaryDirectory() as folder:
            return _run([*arguments, "--device", device.name], Path(folder))
    except (OSError, InputError) as error:
        return str(error)


def _run(arguments: list[str], folder: Path) -> Outcome:
    result, log = folder / "result.parquet", folder / "log.txt"
    # The run ends itself when its standard input closes, so it cannot outlive a killed sweep or worker.
    with log.open("wb") as output:
        words = ["run", *arguments, "--output", str(result)]
        with python_module("perf", words, subprocess.PIPE, subprocess.DEVNULL, output) as process:
            process.wait()
    if result.exists():
        return result.read_bytes()
    text = log.read_text(encoding="utf-8", errors="replace")
    last_line = text.strip().rpartition("\n")[2]
    return last_error(text) or f"Its process ended with status {process.returncode}, after: {last_line}"


@contextmanager
def _free_device(candidates: Sequence[Device]) -> Iterator[Device]:
    """The locks are the machine's, since workers on it may have different stores."""
    while True:
        for device in candidates:
            lock = FileLock(
                Path(tempfile.gettempdir())
                / f"dorabench-{getpass.getuser()}-{device.uuid or device.name}.lock"
            )
            with suppress(Timeout):
                lock.acquire(blocking=False)
            if lock.is_locked:
                try:
                    yield device
                finally:
                    lock.release()
                return
        time.sleep(POLL_SECONDS)
