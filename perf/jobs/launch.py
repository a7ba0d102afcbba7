"""The `dorabench` command in a child process, which is how the dashboard stays clear of torch."""

import json
import os
import subprocess
import sys
from typing import IO

from perf import paths
from perf.bench.request import Device
from perf.errors import InputError


def launch(arguments: list[str], stdout: IO[bytes] | int, stderr: IO[bytes] | int) -> subprocess.Popen[bytes]:
    # A plain checkout is not installed, and the server may have been started from any folder.
    search = [str(paths.ROOT) if paths.IN_CHECKOUT else None, os.environ.get("PYTHONPATH")]
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "perf", *arguments],
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=stderr,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, search)), "PYTHONUTF8": "1"},
        start_new_session=True,  # stopping the server leaves its jobs running
    )


def detect_devices() -> list[Device]:
    """The default comes first."""
    process = launch(["devices", "--format", "json"], subprocess.PIPE, subprocess.PIPE)
    listing, complaints = process.communicate()
    if process.returncode:
        raise InputError(f"PyTorch could not list the devices:\n{complaints.decode(errors='replace')}")
    return [Device(**row) for row in json.loads(listing)]
