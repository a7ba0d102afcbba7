"""The one way to lock: a file for each name, shared by all of a user's processes on this machine."""

import getpass
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout

from perf import paths

POLL_SECONDS = 0.05


@contextmanager
def holding(names: Sequence[str], on_wait: Callable[[], object] = lambda: None) -> Iterator[str]:
    """Takes whichever of `names` is free first, and yields it. A process that dies lets go of its locks."""
    locks = {
        name: FileLock(paths.locks_dir() / f"dorabench-{getpass.getuser()}-{name}.lock") for name in names
    }
    if (taken := _try(locks)) is None:
        on_wait()
    while taken is None:
        time.sleep(POLL_SECONDS)
        taken = _try(locks)
    try:
        yield taken
    finally:
        locks[taken].release()


def _try(locks: dict[str, FileLock]) -> str | None:
    for name, lock in locks.items():
        with suppress(Timeout):
            lock.acquire(blocking=False)
            return name
    return None
