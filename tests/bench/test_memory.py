import platform
import subprocess
import sys

import pytest

# In a process of its own, whose heap has no room left over from other tests.
KEPT_MIB = """
import psutil, torch
from perf.bench import memory

def kept(mib):
    before = psutil.Process().memory_info().data
    torch.empty(mib << 20, dtype=torch.uint8)
    return (psutil.Process().memory_info().data - before) >> 20

cpu = torch.device("cpu")
memory.keep_freed_memory(cpu)
print(kept(100))
memory.stop_growing_heap(cpu)
print(kept(300))
memory.keep_freed_memory(cpu)
print(kept(300))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_freed_memory_is_kept_for_timing_but_does_not_pile_up_under_the_profiler():
    printed = subprocess.check_output([sys.executable, "-c", KEPT_MIB], text=True)
    timing, profiling, next_run = map(int, printed.split())
    assert timing > 90 and profiling == 0 and next_run > 190
