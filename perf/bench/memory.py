"""Memory during a run: the allocator's settings, and a limit in place of being killed."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from perf.host import host_bytes

M_MXFAST, M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = 1, -1, -3, -4  # glibc's malloc.h
MAPPED_FROM_BYTES, MAX_MAPPED_BLOCKS = 2**20, 2**16


def keep_freed_memory(device: torch.device) -> str:
    """Make the CPU's allocator keep freed blocks, as CUDA's does, and describe the allocator.

    Otherwise page faults on PEFT's large temporaries would count as a speedup that no GPU sees.
    """
    if device.type == "cuda":
        settings = os.environ.get("PYTORCH_ALLOC_CONF") or os.environ.get("PYTORCH_CUDA_ALLOC_CONF")
        return f"CUDA caching allocator, {settings or 'default settings'}"
    _set_malloc(M_MXFAST, 0)  # or small free blocks keep the large ones between them from joining
    if _set_malloc(M_MMAP_MAX, 0) and _set_malloc(M_TRIM_THRESHOLD, -1):
        return "glibc, freed memory kept"
    return "system default"


def stop_growing_heap(device: torch.device) -> None:
    """From here on, a large block that finds no room in the kept memory goes back to the system when freed.

    The profiler's small records settle in freed blocks, which then no longer fit a tensor of their size.
    A heap that only grows would reach ten times the live tensors.
    """
    if device.type == "cpu":
        _set_malloc(M_MMAP_THRESHOLD, MAPPED_FROM_BYTES)
        _set_malloc(M_MMAP_MAX, MAX_MAPPED_BLOCKS)


def _set_malloc(option: int, value: int) -> bool:
    return platform.libc_ver()[0] == "glibc" and bool(ctypes.CDLL(None).mallopt(option, value))


@contextmanager
def allocations_fail_when_full(device: torch.device) -> Iterator[None]:
    """Linux grants more memory than it has and kills the process later; a limit turns that into an error."""
    if device.type != "cpu" or sys.platform != "linux":
        yield
        return
    process = psutil.Process()
    before, used = process.rlimit(psutil.RLIMIT_DATA), process.memory_info()
    limit = used.data + int(0.95 * min(psutil.virtual_memory().available, host_bytes() - used.rss))
    if before[0] != psutil.RLIM_INFINITY:
        limit = min(limit, before[0])
    process.rlimit(psutil.RLIMIT_DATA, (limit, before[1]))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_DATA, before)
