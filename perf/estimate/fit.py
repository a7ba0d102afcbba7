"""The edges of what fits: the fewest GPUs, the largest rank and the longest sequence."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

from perf.errors import InputError
from perf.estimate.layout import MAX_GPUS, Layout
from perf.estimate.memory import Scenario, peak_mib
from perf.workload.request import SETTINGS

TENSOR_WAYS = (1, 2, 4, 8)  # beyond one node's GPUs it is too slow to recommend
PIPELINE_WAYS = (1, 2, 4, 8, 16)


def fewest_gpus(scenario: Scenario, capacity_mib: float, fixed: Mapping[str, int]) -> Layout | None:
    """Doubling the count. What is not `fixed` is searched, the least tensor and pipeline sharding first."""
    given = {name: value for name, value in fixed.items() if name != "num_gpus"}
    free = not given.keys() & {"tp", "pp", "ep"}
    candidates = [
        replace(Layout(tp=tp, pp=pp, zero=3 if free else scenario.layout.zero), **given)
        for pp, tp in (product(PIPELINE_WAYS, TENSOR_WAYS) if free else [(1, 1)])
    ]
    count = candidates[0].tp * candidates[0].pp * candidates[0].cp
    while count <= MAX_GPUS:
        for candidate in candidates:
            layout = replace(candidate, num_gpus=count)
            with suppress(InputError):
                layout.check(scenario.shape)
                if peak_mib(replace(scenario, layout=layout)) <= capacity_mib:
                    return layout
        count *= 2
    return None


def largest_rank(scenario: Scenario, capacity_mib: float) -> int | None:
    def at(rank: int) -> Scenario:
        return replace(scenario, workload=replace(scenario.workload, rank=rank))

    return largest(lambda n: peak_mib(at(n)) <= capacity_mib, SETTINGS["rank"].maximum)


def longest_sequence(scenario: Scenario, capacity_mib: float) -> int | None:
    """A loss over the whole sequence grows with it; a shorter one stays."""
    work = scenario.workload
    loss_tokens = None if work.loss_tokens == work.seq_len else work.loss_tokens

    def at(seq_len: int) -> Scenario:
        return replace(scenario, workload=replace(work, seq_len=seq_len, loss_tokens=loss_tokens))

    return largest(lambda n: peak_mib(at(n)) <= capacity_mib, SETTINGS["seq_len"].maximum)


def largest(fits: Callable[[int], bool], maximum: Any) -> int | None:
    """From 1 to `maximum`, where whatever is below a number that fits also fits."""
    return bisect_left(range(1, maximum + 1), True, key=lambda n: not fits(n)) or None
