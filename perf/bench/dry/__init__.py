"""Dry runs: the benchmark's own code on fake tensors, which have shapes and dtypes but no values.

They run in a child process, where PyTorch is changed to act as on CUDA. The caller needs no torch.
"""

import atexit
import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from multiprocessing import get_context

from perf.bench import stack
from perf.errors import InputError
from perf.estimate.record import DryRun
from perf.workload.settings import Workload, model_label


def dry_runs(jobs: Sequence[tuple[Workload, str]], *, as_cuda: bool = True) -> Iterator[DryRun]:
    """Each job is a workload and an implementation. Without `as_cuda` they take a CPU's path."""
    stack.require_recent()
    with ProcessPoolExecutor(1, get_context("spawn"), _prepare, (as_cuda,)) as child:
        for job in jobs:
            try:
                yield child.submit(_follow, *job).result()
            except BrokenExecutor as error:
                raise InputError("The dry run's process was stopped, perhaps for lack of memory.") from error


def _prepare(as_cuda: bool) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a real GPU may be busy with a measurement
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # bitsandbytes would load the compiler
    sys.stdout = sys.stderr  # whatever a library prints is not a row
    warnings.simplefilter("ignore")  # they are about fake tensors, and not about the job
    logging.disable(logging.WARNING)
    from perf.bench.dry import stand_ins

    stand_ins.install(as_cuda)
    atexit.register(os._exit, 0)  # taking PyTorch down would add seconds
    gc.freeze()  # each trace starts with a collection, which need not visit the libraries


def _follow(workload: Workload, implementation: str) -> DryRun:
    from perf.bench.dry import tracing

    try:
        return tracing.dry_run(workload, implementation)
    except InputError:
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        model = model_label(vars(workload))
        raise InputError(f"{model} cannot be followed without real values: {cause}") from None
