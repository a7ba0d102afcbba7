"""Dry runs: the benchmark's own code on fake tensors, which have shapes and dtypes but no values.

They run in a child process, where PyTorch is changed to act as on CUDA. The caller needs no torch.
"""

import json
import subprocess
import tempfile
from collections.abc import Generator, Sequence
from dataclasses import asdict

from perf import processes
from perf.errors import InputError, last_error
from perf.estimate.record import DryRun, Job


def dry_runs(jobs: Sequence[Job], *, as_cuda: bool = True) -> Generator[DryRun, None, None]:
    """Each as soon as it is done. Without `as_cuda` they take a CPU's path, which a real run can check."""
    if not jobs:
        return
    request = {"as_cuda": as_cuda, "jobs": [(asdict(workload), name) for workload, name in jobs]}
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile() as log,
        processes.python_module("perf.bench.dry.worker", [], pipe, pipe, log) as worker,
    ):
        assert worker.stdin and worker.stdout
        try:
            worker.stdin.write(f"{json.dumps(request)}\n".encode())
            worker.stdin.flush()
            yield from (DryRun.of(json.loads(line)) for line in worker.stdout)
            failed = worker.wait()
        finally:
            worker.kill()
        if failed:
            log.seek(0)
            text = log.read().decode(errors="replace").strip()
            cause = text.rpartition("\n")[2] if failed > 0 else f"it was stopped by signal {-failed}"
            raise InputError(last_error(text) or f"The dry run failed: {cause}")
