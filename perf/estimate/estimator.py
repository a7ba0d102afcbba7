"""A job's time and memory on a GPU, by arithmetic: no torch, no store and no cache."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from perf.catalog import Gpu
from perf.estimate import memory, pricing
from perf.estimate.job import Job
from perf.estimate.pricing import Operations
from perf.estimate.terms import terms_of
from perf.workload.implementations import REST
from perf.workload.lengths import FULL_LENGTH


@dataclass(frozen=True)
class Estimate:
    """Of one iteration. Its times are what one GPU would take for it: several scale perfectly."""

    job: Job
    gpu: Gpu
    memory_mib: Mapping[str, float]
    operations: Sequence[Operations]

    @property
    def peak_mib(self) -> float:
        """Of tensors, as a benchmark measures it."""
        return sum(self.memory_mib.values())

    @property
    def needed_mib(self) -> float:
        return memory.needed_mib(self.peak_mib)

    @property
    def fits(self) -> bool:
        return self.needed_mib <= self.gpu.memory_mib

    @property
    def launches(self) -> int:
        return sum(each.calls for each in self.operations)

    @cached_property
    def _times_ms(self) -> list[float]:
        if not (self.operations and pricing.can_price(self.gpu, self.job.workload.precision)):
            return []
        return pricing.device_ms(self.operations, self.gpu, self.job.workload.precision)

    @property
    def device_ms(self) -> float:
        return sum(self._times_ms)

    @cached_property
    def host_ms(self) -> float:
        return pricing.host_ms(self.operations, self.gpu, self.job.method.name)

    @property
    def host_bound(self) -> bool:
        return 0 < self.device_ms < self.host_ms

    @property
    def step_ms(self) -> float | None:
        """The host launches while the GPU works, so a step takes the longer of the two."""
        return max(self.device_ms, self.host_ms) if self._times_ms else None

    @property
    def step_range_ms(self) -> tuple[float, float] | None:
        """With a fast host and with a slow one."""
        fast, slow = self.host_ms / pricing.HOST_SPREAD, self.host_ms * pricing.HOST_SPREAD
        return (max(self.device_ms, fast), max(self.device_ms, slow)) if self._times_ms else None

    @property
    def profile_ms(self) -> dict[str, float]:
        """The GPU's time by part."""
        parts: dict[str, float] = defaultdict(float)
        for each, ms in zip(self.operations, self._times_ms, strict=False):
            parts[each.part] += ms
        return dict(sorted(parts.items()))

    def operators(self) -> list[dict[str, Any]]:
        """As a benchmark's profile lists them."""
        rows: dict[tuple[str, str], dict[str, Any]] = {}
        for each, ms in zip(self.operations, self._times_ms, strict=False):
            row = rows.setdefault(
                each[:2], {"operator": each.operator, "part": each.part, "calls": 0, "time_ms": 0}
            )
            row |= {"calls": row["calls"] + each.calls, "time_ms": row["time_ms"] + ms}
        return list(rows.values())


def estimate(job: Job, gpu: Gpu) -> Estimate:
    return estimate_on(job, [gpu])[0]


def estimate_on(job: Job, gpus: Iterable[Gpu]) -> list[Estimate]:
    """The terms depend on a GPU only through its attention kernel, so many cost little more than one."""
    found, estimates = {}, []
    for gpu in gpus:
        flash_attention = not gpu.is_before_ampere and job.workload.precision != "fp32"
        if flash_attention not in found:
            found[flash_attention] = count(job, flash_attention)
        estimates.append(Estimate(job.on(gpu), gpu, *found[flash_attention]))
    return estimates


def count(job: Job, flash_attention: bool) -> tuple[dict[str, float], list[Operations]]:
    """The peak by part, and the operations."""
    if job.workload.lengths != FULL_LENGTH:
        return _count_padded(job, flash_attention)
    terms, sharers = terms_of(job, flash_attention), job.layout.tp * job.layout.cp
    timed = terms if job.method.estimated == "time and memory" else []
    counts = ((call, sharers * term.count * n) for term in timed for call, n in term.calls.items())
    return memory.peak_parts(job, terms), pricing.totals(counts)


def _count_padded(job: Job, flash_attention: bool) -> tuple[dict[str, float], list[Operations]]:
    """Adapted layers may skip the padding. All else is taken to compute it, and memory to hold it."""
    work = job.workload
    longest, padded, real = (
        count(replace(job, workload=each), flash_attention)
        for each in (work.with_padding(longest=True), work.with_padding(), work.without_padding())
    )
    adapted = real if job.method.skips_padding else padded
    return longest[0], [
        *(each for each in adapted[1] if each.part != REST),
        *(each for each in padded[1] if each.part == REST),
    ]
