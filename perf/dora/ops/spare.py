"""Memory that buys speed, taken only where it is spare: a job that fits with stock PEFT must still fit.

All that `perf/keeping.py` may keep is optional, and is otherwise computed again with the same results. This
file finds out how much is spare for a forward pass, from what earlier passes were seen to need.
"""

import math
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

from perf.host import host_bytes
from perf.keeping import COPIES_TO_COME, UNTOUCHED_SHARE, Sizes, what_to_keep

# Passes whose sizes are within this factor count as alike.
SIZE_STEP = 1.2


class Usage(NamedTuple):
    """In bytes."""

    used: float
    peak: float  # the most that this process has ever used


def usage(device: torch.device) -> Usage:
    if device.type == "cuda":
        allocated = torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]
        return Usage(allocated["current"], allocated["peak"])
    if device.type == "cpu" and sys.platform == "linux":
        import resource

        # A process's size includes what it has freed, so all of its peak is put down to the pass.
        return Usage(0, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    return Usage(0, math.inf)


def capacity(device: torch.device) -> float:
    """The bytes that this process could have, less a margin. Asking is slow, so an answer lasts a second."""
    return _capacity(device, int(time.monotonic()))


@lru_cache(maxsize=16)
def _capacity(device: torch.device, _second: int) -> float:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(device)
        return min(free + torch.cuda.memory_reserved(device), allowed) - UNTOUCHED_SHARE * total
    total, within_reach = host_bytes(), psutil.virtual_memory().available + psutil.Process().memory_info().rss
    return min(total, within_reach) - UNTOUCHED_SHARE * total


class Size(NamedTuple):
    """Of a forward pass."""

    positions: int
    computed: int  # all but the padding that is skipped
    length: int

    def growth_from(self, other: "Size") -> float:
        """At worst. Attention's scores grow with the length too, and some tensors never shrink."""
        tokens = max(1, self.positions / other.positions, self.computed / other.computed)
        return tokens * max(1, self.length / other.length)

    def rounded(self) -> tuple[int, ...]:
        return tuple(round(math.log(each, SIZE_STEP)) for each in self)


class Bound:
    """The most bytes that something takes in a pass of a given size, going by the passes so far."""

    def __init__(self) -> None:
        self._seen: dict[tuple[int, ...], tuple[Size, float]] = {}

    def knows(self, size: Size) -> bool:
        return size.rounded() in self._seen

    def at(self, size: Size) -> float:
        alike = self._seen.get(size.rounded())
        seen = [alike] if alike else self._seen.values()
        return min((count * size.growth_from(other) for other, count in seen), default=math.inf)

    def learn(self, size: Size, count: float) -> None:
        self._seen[size.rounded()] = size, count


class SpareMemory:
    """What has been seen of the passes through one stack of layers."""

    def __init__(self, trained_bytes: float = math.inf) -> None:
        self.trained_bytes = trained_bytes
        self.devices: set[torch.device] = set()  # on which its fused layers run
        self.needs: dict[torch.device, Bound] = defaultdict(Bound)  # beside what is kept
        self.downs, self.layer = Bound(), Bound()
        self.checkpoints = 0  # in a pass, of those that may be left out


class Budget:
    """One pass's. With nothing seen so far, it keeps nothing."""

    def __init__(self, spare: SpareMemory, size: Size, device: torch.device) -> None:
        self.spare, self.size = spare, size
        self.devices: set[torch.device] = set()
        self._before = {each: usage(each) for each in spare.devices or {device}}
        self.kept = what_to_keep(
            min(map(self._spare_bytes, self._before)),
            Sizes(spare.trained_bytes, spare.downs.at(size), spare.layer.at(size), spare.checkpoints),
        )
        # Counting what layers save takes time, so it is done once for each size.
        self.counts_layers = not spare.layer.knows(size)
        self.checkpoints = self.layers_kept = 0
        self.largest_layer = self.held_bytes = self._down_bytes = 0

    def _spare_bytes(self, device: torch.device) -> float:
        needed = self.spare.needs[device].at(self.size) + COPIES_TO_COME * self.spare.trained_bytes
        return capacity(device) - self._before[device].used - needed

    def keep_down(self, tensors: Sequence[Tensor]) -> Sequence[Tensor] | None:
        count = sum(tensor.nbytes for tensor in tensors)
        self._down_bytes += count
        self.held_bytes += count * self.kept.downs
        return tensors if self.kept.downs else None

    def keep_layer(self) -> bool:
        """Asked by each checkpoint in turn. The last are kept, since a backward pass frees those first."""
        self.checkpoints += 1
        keeps = 0 <= self.spare.checkpoints - self.checkpoints < self.kept.layers
        self.layers_kept += keeps
        return keeps

    def learn(self) -> None:
        """Once the backward pass has ended."""
        spare, size = self.spare, self.size
        spare.devices, spare.checkpoints = self.devices, self.checkpoints
        if self.largest_layer:
            spare.layer.learn(size, self.largest_layer)
        if not self.layers_kept:
            spare.downs.learn(size, self._down_bytes)
        knows_what_it_held = len(self.devices) == 1 and (self.counts_layers or not self.layers_kept)
        for device in self.devices & self._before.keys():
            before, peak = self._before[device], usage(device).peak
            if peak < before.peak:  # someone has reset it
                continue
            # A peak from earlier says only that this pass needed no more.
            needed = max(0, peak - before.used - self.held_bytes * knows_what_it_held)
            if not (peak > before.peak and knows_what_it_held):
                needed = min(needed, spare.needs[device].at(size))
            spare.needs[device].learn(size, needed)
