"""How busy the device is during a sample, and how fast it is at best."""

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache

import psutil
import torch

from perf.dora.ops.backends import TORCH, WIDENED
from perf.stopwatch import elapsed_ms

# A process's CPU time advances in ticks of 10 ms.
MIN_SECONDS = 0.2
CPU_CACHE_BYTES = 2**26  # PyTorch does not tell the size of the last level
PRODUCT_SIDES = {"cpu": 1024, "cuda": 8192}
PRODUCT_TRIES, PRODUCT_BUDGET_MS = 30, 1000


def evict_cache(device: torch.device) -> None:
    """A model's other layers push a layer's weights out of the cache. A single layer needs it done for it."""
    on_gpu = device.type == "cuda"
    cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size if on_gpu else CPU_CACHE_BYTES
    # Read and written, since a plain fill may bypass the cache.
    torch.empty(2 * cache_bytes, dtype=torch.uint8, device=device).add_(1)


@dataclass
class Utilization:
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    gpu_percents: list[int] = field(default_factory=list)

    @contextmanager
    def watching(self, device: torch.device) -> Iterator[None]:
        """Reads counters before and after: a sampling thread would take time from the work."""
        process = psutil.Process()
        started, cpu_before = time.time(), sum(process.cpu_times()[:2])
        yield
        if device.type == "cuda":
            self.gpu_percents += _nvml_percents(device, since=started)
        else:
            self.seconds += time.time() - started
            self.cpu_seconds += sum(process.cpu_times()[:2]) - cpu_before

    def percent(self) -> float | None:
        """NVML's figure, or the busy share of PyTorch's threads. None if the work was too short to tell."""
        if self.gpu_percents:
            return statistics.fmean(self.gpu_percents)
        if self.seconds < MIN_SECONDS:
            return None
        return min(100.0, 100 * self.cpu_seconds / self.seconds / torch.get_num_threads())


def _nvml_percents(device: torch.device, since: float) -> list[int]:
    import pynvml

    with suppress(pynvml.NVMLError):  # no driver library, a MIG slice, or no sample yet
        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
        _, samples = pynvml.nvmlDeviceGetSamples(card, pynvml.NVML_GPU_UTILIZATION_SAMPLES, int(since * 1e6))
        return [sample.sampleValue.uiVal for sample in samples[1:]]  # the first began before the work
    return []


@cache
def matmul_tflops(device: torch.device, dtype: torch.dtype, widened: bool) -> float:
    """The best of a few large square products."""
    side, backend = PRODUCT_SIDES[device.type], WIDENED if widened else TORCH
    left, right = torch.randn(2, side, side, device=device, dtype=dtype)
    times: list[float] = []
    while len(times) < PRODUCT_TRIES and sum(times) < PRODUCT_BUDGET_MS:
        times.append(elapsed_ms(lambda: backend.product(left, right.T), device))
    return 2 * side**3 / min(times) / 1e9
