"""Dry runs: the benchmark's own code on fake tensors, which have shapes and dtypes but no values.

They run in child processes, where PyTorch is changed to act as on CUDA. The caller needs no torch.
"""

import json
import math
import os
import subprocess
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict

from perf import processes
from perf.errors import InputError, last_error
from perf.estimate.record import DryRun, Job

# Each takes half a gigabyte, and as long to start as two implementations take to follow.
MAX_WORKERS, IMPLEMENTATIONS_A_WORKER = 2, 2


def dry_runs(jobs: Sequence[Job], *, as_cuda: bool = True) -> Generator[DryRun, None, None]:
    """In their order. Without `as_cuda` they take a CPU's path, which a real run can check."""
    names = list(dict.fromkeys(job.implementation for job in jobs))
    count = min(math.ceil(len(names) / IMPLEMENTATIONS_A_WORKER), MAX_WORKERS, os.cpu_count() or 1)
    # By implementation, so that a job's twin in the other half precision finds its trace.
    worker_of = {name: place % count for place, name in enumerate(names)}
    with ExitStack() as stack:
        shares = [[job for job in jobs if worker_of[job.implementation] == own] for own in range(count)]
        readers = [stack.enter_context(_worker(share, as_cuda)) for share in shares]
        for job in jobs:
            yield readers[worker_of[job.implementation]]()


@contextmanager
def _worker(jobs: Sequence[Job], as_cuda: bool) -> Iterator[Callable[[], DryRun]]:
    """Gives a function that waits for its next record."""
    request = {"as_cuda": as_cuda, "jobs": [(asdict(workload), name) for workload, name in jobs]}
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile() as log,
        processes.python_module("perf.bench.dry.worker", [], pipe, pipe, log) as worker,
    ):

        def read() -> DryRun:
            if worker.stdout and (line := worker.stdout.readline()):
                return DryRun.of(json.loads(line))
            status = worker.wait()
            log.seek(0)
            text = log.read().decode(errors="replace").strip()
            cause = text.rpartition("\n")[2] if status >= 0 else f"it was stopped by signal {-status}"
            raise InputError(last_error(text) or f"The dry run failed: {cause}")

        assert worker.stdin
        try:
            worker.stdin.write(f"{json.dumps(request)}\n".encode())
            worker.stdin.flush()
            yield read
        finally:
            worker.kill()
