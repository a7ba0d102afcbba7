"""The one stopwatch that every implementation is timed with."""

import gc
import time
from collections.abc import Callable

import torch


def elapsed_ms(work: Callable[[], object], device: torch.device) -> float:
    # A collection would be charged to whichever implementation happened to trigger it.
    gc.disable()
    try:
        return _on_cuda(work) if device.type == "cuda" else _on_cpu(work)
    finally:
        gc.enable()


def _on_cpu(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)


def _on_cuda(work: Callable[[], object]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)
