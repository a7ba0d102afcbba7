"""A record of a whole model's iteration, from a few blocks and at most two micro-batches."""

import copy
import gc
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from importlib.metadata import version
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from perf.bench import breakdown, contenders
from perf.bench.dry.meter import Meter, Moment
from perf.bench.models import Blueprint, TransformerBlueprint, find_blueprint
from perf.bench.subject import Subject
from perf.dora import profiling
from perf.estimate.pricing import Call, totals
from perf.estimate.record import DryRun
from perf.stopwatch import MICRO_BATCHES_TO_PEAK
from perf.workload.settings import Workload, with_known_targets

FOLLOWED = ("torch", "peft", "transformers")
_FAKE = FakeTensorMode(allow_non_fake_inputs=True)


class Traced(NamedTuple):
    calls: Counter[Call]
    passes: list[list[Moment]]


def dry_run(workload: Workload, implementation: str) -> DryRun:
    """fp16 has bf16's operations and bytes, but for scaling the loss, so one trace serves both."""
    halves: dict[str, Any] = {name: "bf16" for name, value in vars(workload).items() if value == "fp16"}
    return _dry_run(replace(workload, **halves), implementation)._replace(workload=workload)


@cache
def _dry_run(workload: Workload, implementation: str) -> DryRun:
    (_, base), *larger = [
        (times, _traced(subject, implementation)) for times, subject in _small_models(workload)
    ]
    calls = Counter(base.calls)
    for times, other in larger:
        calls.update(
            {call: times * (other.calls[call] - base.calls[call]) for call in other.calls | base.calls}
        )
    versions = ", ".join(f"{name} {version(name).partition('+')[0]}" for name in FOLLOWED)
    return DryRun(
        workload, implementation, totals(calls.items()), _peak_bytes(base, larger) / 2**20, versions
    )


@lru_cache(maxsize=1)  # the implementations of one workload share them, as in a real run
def _small_models(workload: Workload) -> list[tuple[int, Subject]]:
    """A base model, then that with one more block of each kind, each with how many such blocks it lacks."""
    blueprint = find_blueprint(workload)
    blueprint.weights = "random"  # nothing is downloaded
    blueprints: list[tuple[int, Blueprint]] = [(0, blueprint)]
    if isinstance(blueprint, TransformerBlueprint):
        with_known_targets(workload, blueprint.layer_names().keys())
        blueprints = [
            (times, _of_blocks(blueprint, blocks))
            for times, blocks in _samples(blueprint, workload.layers or blueprint.depth)
        ]
    with _FAKE:
        whole = replace(workload, layers=None)
        return [(times, Subject(small, whole, torch.device("cpu"))) for times, small in blueprints]


def _samples(blueprint: TransformerBlueprint, depth: int) -> list[tuple[int, list[int]]]:
    """The first block stands apart, since its input may need no gradient."""
    kinds = _block_kinds(blueprint)[:depth]
    last_of_kind = {kind: index for index, kind in enumerate(kinds) if index}
    base, counts = [0, *sorted(last_of_kind.values())], Counter(kinds[1:])
    samples = [(0, base)]
    samples += [
        (counts[kind] - 1, [0, index, *base[1:]]) for kind, index in last_of_kind.items() if counts[kind] > 1
    ]
    # A config may place its kinds by rules of its own, which then fall differently in a shorter model.
    if all(
        _block_kinds(_of_blocks(blueprint, blocks)) == [kinds[i] for i in blocks] for _, blocks in samples
    ):
        return samples
    return [(0, list(range(depth)))]


def _of_blocks(blueprint: TransformerBlueprint, blocks: Sequence[int]) -> TransformerBlueprint:
    small = copy.copy(blueprint)
    small.config, small.depth = blueprint.config_of(blocks), len(blocks)
    return small


def _block_kinds(blueprint: TransformerBlueprint) -> list[Hashable]:
    """Blocks are alike if their weights are, and have one type in the config, such as sliding."""
    weights = defaultdict(list)
    for name, parameter in blueprint.on_meta().body.named_parameters():
        if (index := next(filter(str.isdecimal, name.split(".")), None)) is not None:
            weights[int(index)].append(parameter.shape)
    config = vars(blueprint.config.get_text_config())
    types = [kinds for name, kinds in config.items() if name.endswith("layer_types") and kinds]
    return [(*weights[index], *(kinds[index] for kinds in types)) for index in range(blueprint.depth)]


def _traced(subject: Subject, implementation: str) -> Traced:
    work = subject.workload
    gc.collect()
    with _FAKE, contenders.install(implementation, subject, "auto") as contender, breakdown.marked(subject):
        meter = Meter(subject.resident_tensors(), work.batch * work.seq_len)

        def accumulate() -> None:
            for _ in range(min(work.grad_accum, MICRO_BATCHES_TO_PEAK)):
                before = Counter(meter.calls)
                subject.micro_batch(contender.forward)
            later = max(0, work.grad_accum - MICRO_BATCHES_TO_PEAK)
            meter.calls.update({call: later * count for call, count in (meter.calls - before).items()})

        def clock(timed: Callable[[], None]) -> float:
            meter.calls.clear()
            timed()
            return 0.0

        profiling.listener = meter.span
        try:
            with meter:
                contender.iterate(subject, accumulate, clock)
        finally:
            profiling.listener = None
            subject.clear_gradients()
        if contender.backend() == "peft" and any(hasattr(layer, "fused_state") for layer in subject.layers):
            raise RuntimeError("the fused layers fell back to PEFT's forward")
    return Traced(meter.calls, meter.passes)


def _peak_bytes(base: Traced, larger: list[tuple[int, Traced]]) -> int:
    """Each moment grows with the depth at its own rate, so a small model's peak need not be a deep one's.

    A pass starts and ends alike at every depth, and the blocks in between lie between those at its ends.
    """
    peaks = []
    for own, *others in zip(base.passes, *(other.passes for _, other in larger), strict=True):
        # The first block may match a later one's operations by chance, while it holds other tensors. So a
        # block is taken to add no more than it does at either end of the pass.
        limits = [max(other[end].live_bytes - own[end].live_bytes for end in (0, -1)) for other in others]
        for direction in (1, -1):
            moments = zip(own[::direction], *(other[::direction] for other in others), strict=False)
            for first, *same in takewhile(lambda same: len({m.after for m in same}) == 1, moments):
                growth = (
                    times * min(limit, moment.live_bytes - first.live_bytes)
                    for (times, _), limit, moment in zip(larger, limits, same, strict=True)
                )
                peaks.append(first.live_bytes + sum(growth))
    return max(peaks)
