"""Users' own SQL, in a process that is killed when a query takes too much time or memory.

DuckDB's own limits are not enough: one call of `repeat` or `range` escapes both.
"""

import os
import pickle
import subprocess
import sys
import threading
import time
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import psutil
import pyarrow as pa

from perf.errors import InputError
from perf.processes import do_without_pandas, python_module

OUT_OF_TIME, OUT_OF_MEMORY = 71, 72
WATCH_SECONDS = 0.01
# The answer is copied to the caller, and then into Python's objects.
ANSWER_SHARE_OF_MEMORY = 1 / 8


class Caps(NamedTuple):
    rows: int
    seconds: float
    memory_mib: int


class Answer(NamedTuple):
    table: pa.Table
    truncated: bool
    problems: dict[Path, str]


class Sandbox:
    """The process has a store of its own, and stays for the next query. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def query(self, sql: str, caps: Caps, until: datetime | None = None) -> Answer:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._process = python_module(__name__, [], subprocess.PIPE, subprocess.PIPE, None)
            process = self._process
            assert process.stdin and process.stdout
            try:
                process.stdin.write(pickle.dumps((sql, tuple(caps), until)))
                process.stdin.flush()
                reply = pickle.load(process.stdout)
            except (EOFError, OSError, pickle.UnpicklingError):
                reply = {
                    OUT_OF_TIME: f"The query was stopped at its time limit of {caps.seconds:g} s.",
                    OUT_OF_MEMORY: f"The query was stopped at its memory limit of {caps.memory_mib:,} MiB.",
                }.get(process.wait(), "The query crashed DuckDB.")
        if isinstance(reply, str):
            raise InputError(reply)
        return Answer(*reply)

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()


def _serve() -> None:
    from perf.store.database import Store

    # Whatever DuckDB prints must not end up among the replies.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    store = Store()
    requests = os.fdopen(sys.stdin.fileno(), "rb")
    while requests.peek(1):
        sql, limits, until = pickle.load(requests)
        caps = Caps(*limits)
        store.refresh()
        store.prepare_for(sql)
        done = threading.Event()
        threading.Thread(target=_watch, args=(caps, done), daemon=True).start()
        try:
            table = store.query(sql, until=until, max_rows=caps.rows + 1)
            if table.nbytes > ANSWER_SHARE_OF_MEMORY * caps.memory_mib * 2**20:
                raise InputError(
                    f"The answer takes {table.nbytes >> 20:,} MiB, over an eighth of the memory limit of "
                    f"{caps.memory_mib:,} MiB. Select fewer rows or columns."
                )
            reply: object = (table.slice(0, caps.rows), len(table) > caps.rows, store.problems)
        except InputError as error:
            reply = str(error)
        done.set()
        pickle.dump(reply, replies)
        replies.flush()


def _watch(caps: Caps, done: threading.Event) -> None:
    process = psutil.Process()
    deadline, ceiling = time.monotonic() + caps.seconds, process.memory_info().rss + caps.memory_mib * 2**20
    while not done.wait(WATCH_SECONDS):
        if time.monotonic() > deadline:
            os._exit(OUT_OF_TIME)
        if process.memory_info().rss > ceiling:
            os._exit(OUT_OF_MEMORY)


if __name__ == "__main__":
    do_without_pandas()
    _serve()
