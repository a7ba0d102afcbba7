"""How time and peak memory are taken, in the benchmark and by `measure`."""

import gc
import os
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import TypeVar

import torch
from torch.profiler import ProfilerActivity, profile

Contender = TypeVar("Contender")
# By the second micro-batch gradients exist beside activations; later ones peak no higher.
MICRO_BATCHES_TO_PEAK = 2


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


def in_turn(contenders: Sequence[Contender], round_index: int) -> list[Contender]:
    """A rotating start spreads drift, and the state that the previous contender left, over all."""
    first = round_index % len(contenders)
    return [*contenders[first:], *contenders[:first]]


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA's caching allocator has an exception class for it.
    signs = ("can't allocate memory", "cannot allocate memory", "bad_alloc", "out of memory", "alloc_failed")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        s in str(error).lower() for s in signs
    )


def peak_mib(work: Callable[[], object], device: torch.device, resident: Iterable[torch.Tensor]) -> float:
    """The most bytes of tensors alive at once during `work`, with those that were there before."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would announce each start and stop
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        work()
        return torch.cuda.max_memory_allocated(device) / 2**20

    before = sum({tensor.data_ptr(): tensor.nbytes for tensor in resident}.values())
    # The profiler hears from the allocator itself, so it sees inside operators and compiled code too.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = profiler.profiler.kineto_results.events()
    changes = sorted((event for event in events if event.name() == "[memory]"), key=lambda e: e.start_ns())
    return (before + max(accumulate((event.nbytes() for event in changes), initial=0))) / 2**20
