"""How time and peak memory are taken, in the benchmark and by `measure`."""

import gc
import os
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import TypeVar

import psutil
import torch
from torch.profiler import ProfilerActivity, profile

Contender = TypeVar("Contender")
# By the second micro-batch gradients exist beside activations; later ones peak no higher.
MICRO_BATCHES_TO_PEAK = 2
# Fewer rounds can give a narrow interval by luck.
MIN_ROUNDS = 5
# Of our threads' time. The system counts in ticks, which say little of a shorter span.
BUSY_SHARE, MIN_WATCHED_SECONDS = 0.1, 2.0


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


class OtherWork:
    """What other programs, or other guests of a virtual machine's host, take of the cores from now on."""

    def __init__(self, device: torch.device) -> None:
        self._threads = torch.get_num_threads() if device.type == "cpu" else 1
        self._start = self._now()

    @staticmethod
    def _now() -> tuple[float, float]:
        times = psutil.cpu_times()
        busy = sum(getattr(times, kind, 0.0) for kind in ("user", "nice", "system", "steal"))
        return time.monotonic(), busy - time.process_time()

    def warning(self) -> str:
        """Empty unless they left our threads short of cores."""
        seconds, others = (now - then for now, then in zip(self._now(), self._start, strict=True))
        share = (others / seconds - max(0, (psutil.cpu_count() or 1) - self._threads)) / self._threads
        if seconds < MIN_WATCHED_SECONDS or share < BUSY_SHARE:
            return ""
        return f"The machine was busy: other work took {min(1, share):.0%} of the cores that were timed."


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

    gc.collect()  # the profiler warns of memory that is freed without its having seen it taken
    before = sum({tensor.data_ptr(): tensor.nbytes for tensor in resident}.values())
    # The profiler hears from the allocator itself, so it sees inside operators and compiled code too.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = profiler.profiler.kineto_results.events()
    changes = sorted((event for event in events if event.name() == "[memory]"), key=lambda e: e.start_ns())
    return (before + max(accumulate((event.nbytes() for event in changes), initial=0))) / 2**20
