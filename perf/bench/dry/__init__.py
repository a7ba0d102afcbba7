"""Dry runs: the benchmark's own code on fake tensors, which have shapes and dtypes but no values.

They run in a child process, where PyTorch is changed to act as on CUDA. The caller needs no torch.
"""

import json
import subprocess
import tempfile
from collections.abc import Generator, Sequence

from perf import processes
from perf.errors import InputError, last_error
from perf.estimate.record import DryRun
from perf.workload.settings import Workload


def dry_runs(jobs: Sequence[tuple[Workload, str]], *, as_cuda: bool = True) -> Generator[DryRun, None, None]:
    """Each job is a workload and an implementation. Without `as_cuda` they take a CPU's path."""
    request = {"as_cuda": as_cuda, "jobs": [(vars(workload), name) for workload, name in jobs]}
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile() as log,
        processes.python_module("perf.bench.dry.worker", [], pipe, pipe, log) as worker,
    ):
        assert worker.stdin and worker.stdout
        try:
            worker.stdin.write(f"{json.dumps(request)}\n".encode())
            worker.stdin.flush()
            for _ in jobs:
                if not (line := worker.stdout.readline()):
                    status = worker.wait()
                    log.seek(0)
                    text = log.read().decode(errors="replace").strip()
                    cause = text.rpartition("\n")[2] if status >= 0 else f"it was stopped by signal {-status}"
                    raise InputError(last_error(text) or f"The dry run failed: {cause}")
                yield DryRun.of(json.loads(line))
        finally:
            worker.kill()
