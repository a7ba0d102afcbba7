"""This package in a child process, which is how the dashboard stays clear of torch."""

import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from typing import IO, Any

from perf import paths

Stream = IO[bytes] | int | None


def python_module(
    module: str,
    arguments: list[str],
    stdin: Stream,
    stdout: Stream,
    stderr: Stream,
    unset: Sequence[str] = (),
) -> subprocess.Popen[bytes]:
    # A plain checkout is not installed, and the server may have been started from any folder.
    search = [str(paths.ROOT) if paths.IN_CHECKOUT else None, os.environ.get("PYTHONPATH")]
    inherited = {name: value for name, value in os.environ.items() if name not in unset}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        env={**inherited, "PYTHONPATH": os.pathsep.join(filter(None, search)), "PYTHONUTF8": "1"},
        start_new_session=True,  # stopping the server leaves its jobs running
    )


def do_without_pandas() -> None:
    """Where it is installed, Arrow loads it only to ask whether a value is one of its own, which takes as
    long as opening a store does.
    """

    class Missing(MetaPathFinder):
        def find_spec(self, name: str, *_: Any, **__: Any) -> None:
            if name == "pandas":
                raise ModuleNotFoundError(name=name)

    sys.meta_path.insert(0, Missing())


def exit_with_parent() -> None:
    """For a child whose standard input is a pipe that its parent only holds open."""

    def wait() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
