"""A job's time and memory on a GPU, by arithmetic: no torch and no store."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from perf import keeping
from perf.catalog import Gpu
from perf.estimate import memory, pricing
from perf.estimate.job import Job
from perf.estimate.pricing import Operations
from perf.estimate.terms import BLOCK, Term, terms_of
from perf.workload.implementations import NORM


@dataclass(frozen=True)
class Estimate:
    """Of one iteration. GPUs that share a model share its time perfectly."""

    job: Job
    gpu: Gpu
    memory_mib: Mapping[str, float]  # without what is kept only because there is room
    operations: Sequence[Operations]
    recomputed: Sequence[Operations] = ()  # those of them that repeat the forward pass
    kept: keeping.Kept = field(default_factory=keeping.Kept)
    skips_padding: bool = False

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
        times = pricing.device_ms(self.operations, self.gpu, self.job.workload.precision)
        return [ms / self.job.layout.pp for ms in times]

    @property
    def device_ms(self) -> float:
        return sum(self._times_ms)

    @cached_property
    def host_ms(self) -> float:
        return pricing.host_ms(self.operations, self.gpu, self.job.contender.own_backend) / self.job.layout.pp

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

    def work_shares(self) -> dict[str, float]:
        """Of the FLOPs that it executes."""

        def flops(operations: Iterable[Operations], is_norm: bool) -> float:
            own = (each for each in operations if (each.part == NORM) == is_norm)
            return sum(each.work for each in own if each.unit in pricing.IN_FLOPS)

        job, recomputed = self.job, flops(self.recomputed, False)
        once = flops(self.operations, False) - recomputed
        useful = min(once, 1e9 * job.gflop / (job.layout.tp * job.layout.cp))
        padding = 0 if self.skips_padding else min(once - useful, once * job.workload.examples.padding)
        parts = {"useful": useful, "padding": padding, "recomputing": recomputed}
        parts |= {"the norm": flops(self.operations, True), "other products": once - useful - padding}
        return {name: count / sum(parts.values()) for name, count in parts.items()}


class _Counted(NamedTuple):
    """What does not depend on a GPU's memory."""

    memory_mib: dict[str, float]
    once: list[Operations]
    layers: list[Operations]  # that the layers' checkpoints repeat
    downs: list[Operations]  # that they repeat unless `down` is kept
    sizes: keeping.Sizes


def estimate(job: Job, gpu: Gpu, flash_attention: bool | None = None) -> Estimate:
    job, contender = job.on(gpu), job.contender
    if flash_attention is None:
        flash_attention = not gpu.is_before_ampere and job.workload.precision != "fp32"
    skips = _skips_padding(job, gpu)
    timed = _count(job.timed(skips), flash_attention, job.shape.family)
    # The library's first pass computes every position.
    fullest = _count(job.fullest(), flash_attention, job.shape.family)
    kept = _kept(job, gpu, timed, fullest)

    share = 1 - kept.layers / max(1, timed.sizes.layers)
    recomputed = pricing.scaled([*timed.layers, *(() if kept.downs else timed.downs)], share)
    operations = [*timed.once, *recomputed] if contender.estimated == "time and memory" else []
    return Estimate(job, gpu, fullest.memory_mib, operations, recomputed, kept, skips or contender.tuned)


def estimate_on(job: Job, gpus: Iterable[Gpu]) -> list[Estimate]:
    return [estimate(job, gpu) for gpu in gpus]


def peak_mib(job: Job) -> float:
    """Of its usual batch, as a benchmark runs it."""
    return sum(_count(job.timed(False), True, job.shape.family).memory_mib.values())


def _skips_padding(job: Job, gpu: Gpu) -> bool:
    if not (job.contender.own_backend and job.options.skip_padding and job.shape.blocks):
        return False
    work, weights = job.workload, sum(m.inputs * m.outputs for m in job.shape.blocks[0].adapted())
    positions = work.examples.positions / work.grad_accum
    flops = 1e12 * gpu.peak_tflops.get(gpu.half_precision, 1) * pricing.PRODUCT_EFFICIENCY
    return keeping.skipping_pays(positions * work.examples.padding, positions, weights, flops)


def _kept(job: Job, gpu: Gpu, timed: _Counted, fullest: _Counted) -> keeping.Kept:
    """The expert turns checkpointing off for good, or not at all. The library decides for each batch."""
    may_keep_layers = job.options.recompute == "auto" and job.layout.zero < 3
    if not job.contender.own_backend:
        peak = sum(fullest.memory_mib.values()) + (fullest.sizes.layers - 1) * fullest.sizes.layer / 2**20
        is_off = may_keep_layers and memory.needed_mib(peak) <= gpu.memory_mib
        return keeping.Kept(True, True, timed.sizes.layers * is_off)
    reachable = (1 - keeping.UNTOUCHED_SHARE) * gpu.memory_mib - memory.CONTEXT_MIB
    needed = 2**20 * sum(timed.memory_mib.values()) + keeping.COPIES_TO_COME * timed.sizes.casts
    sizes = timed.sizes if may_keep_layers else timed.sizes._replace(layers=0)
    return keeping.what_to_keep(2**20 * reachable - needed, sizes)


@lru_cache(maxsize=2048)
def _count(job: Job, flash_attention: bool, _family: str) -> _Counted:
    """Equal shapes may be of two families."""
    terms = terms_of(job, flash_attention)
    blocks = [term for term in terms if term.name == BLOCK and job.workload.checkpointing]
    memory_mib = memory.peak_parts(job, terms)
    sizes = keeping.Sizes(
        casts=2**20 * memory_mib["adapters"],
        downs=sum(term.count * term.down_bytes for term in blocks) / job.layout.pp,
        layer=max((term.saved for term in blocks), default=0),
        layers=round(sum(term.count for term in blocks) / job.layout.pp),
    )

    def total(calls: str, of: Sequence[Term]) -> list[Operations]:
        return pricing.totals((call, t.count * n) for t in of for call, n in getattr(t, calls).items())

    once = total("calls", [t if t.name == BLOCK else replace(t, calls=t.calls + t.repeated) for t in terms])
    return _Counted(memory_mib, once, total("repeated", blocks), total("down", blocks), sizes)
