"""What a machine does for a sweep: one cell, in a fresh process, on a device that it has to itself."""

import json
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from perf import locks
from perf.errors import InputError, last_error
from perf.processes import python_module
from perf.workload.request import Device

# A run's Parquet file, or why there is none.
Outcome = bytes | str


@cache
def devices() -> list[Device]:
    """The default comes first. The first call takes seconds, since a child process loads torch."""
    words = ["devices", "--format", "json"]
    process = python_module("perf", words, subprocess.DEVNULL, subprocess.PIPE, subprocess.PIPE)
    listing, complaints = process.communicate()
    if process.returncode:
        raise InputError(f"PyTorch could not list the devices:\n{complaints.decode(errors='replace')}")
    return [Device(**row) for row in json.loads(listing)]


def suited(among: Sequence[Device], gpu: str | None) -> list[Device]:
    """With no GPU model named, the GPUs, or the CPU if there is none."""
    if gpu is None:
        return [device for device in among if device.name != "cpu"] or list(among)
    return [device for device in among if gpu in (device.gpu, device.name)]


def measure(arguments: list[str], gpu: str | None, unset: Sequence[str] = ()) -> Outcome:
    """The cell's process does not inherit the environment variables in `unset`."""
    try:
        if not (candidates := suited(devices(), gpu)):
            return f"This machine has no {gpu}, only {', '.join(sorted({d.gpu for d in devices()}))}."
        names = {device.lock_name: device.name for device in candidates}
        with locks.holding(list(names)) as free, tempfile.TemporaryDirectory() as folder:
            return _run([*arguments, "--device", names[free]], Path(folder), unset)
    except (OSError, InputError) as error:
        return str(error)


def _run(arguments: list[str], folder: Path, unset: Sequence[str]) -> Outcome:
    result, log = folder / "result.parquet", folder / "log.txt"
    # The run ends itself when its standard input closes, so it cannot outlive a killed sweep or worker.
    with log.open("wb") as output:
        words = ["run", *arguments, "--output", str(result)]
        with python_module("perf", words, subprocess.PIPE, subprocess.DEVNULL, output, unset) as process:
            process.wait()
    if result.exists():
        return result.read_bytes()
    text = log.read_text(encoding="utf-8", errors="replace")
    last_line = text.strip().rpartition("\n")[2]
    return last_error(text) or f"Its process ended with status {process.returncode}, after: {last_line}"
