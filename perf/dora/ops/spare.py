"""Memory that buys speed, taken only where it is spare: a job that fits with stock PEFT must still fit.

Two things are optional: the casts of A and B, and what a checkpointed MLP's `down` needs in the backward
pass. Either is computed again if it was not kept, with the same results. A micro-batch keeps nothing until
one with as many tokens has been seen to leave room.
"""

import math
import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import Tensor

from perf.host import host_bytes

# Of a device's memory, for what a later micro-batch of no more tokens may need beyond an earlier one.
UNTOUCHED_SHARE = 0.1
# Of the trained parameters. Casts, gradients and optimizer state may not exist yet when we look.
COPIES_TO_COME = 5


def never_used_bytes(device: torch.device) -> float:
    """What has stayed free even at this process's peak, less a margin. Nothing where that cannot be told."""
    if device.type == "cuda":  # its allocator holds on to the peak
        free, total = torch.cuda.mem_get_info(device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(device)
        free = min(free, int(allowed) - torch.cuda.memory_reserved(device))
    elif device.type == "cpu" and sys.platform == "linux":
        import resource

        total, peak = host_bytes(), 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        free = min(total, psutil.virtual_memory().available + psutil.Process().memory_info().rss) - peak
    else:
        return 0
    return free - UNTOUCHED_SHARE * total


@dataclass
class _Ledger:
    spare_bytes: float = math.inf  # the least that any micro-batch has left
    kept_bytes: int = 0  # since the last backward pass
    is_current: bool = False  # no forward pass has run since memory was looked at


class SpareMemory:
    """One model's. A `kind` tells apart units that see other tokens, as those of a vision tower do."""

    def __init__(self, trained_bytes: float = math.inf) -> None:
        self.trained_bytes = trained_bytes
        self._ledgers: dict[torch.device, _Ledger] = {}
        self._proven: dict[Hashable, int] = {}  # the largest input that has reached a backward pass

    def __reduce__(self) -> tuple[Any, ...]:
        return SpareMemory, (self.trained_bytes,)

    def has_room(self, kind: Hashable, x: Tensor) -> bool:
        """Asked by every forward call."""
        if (ledger := self._ledgers.get(x.device)) is None:
            return False
        ledger.is_current &= torch._C._current_graph_task_id() >= 0  # a recomputation is no new pass
        return ledger.spare_bytes > 0 and x.numel() <= self._proven.get(kind, 0)

    def keep(self, tensors: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """For a unit that has room. Up to half of it is taken, since kept tensors also fragment the rest."""
        ledger = self._ledgers[tensors[0].device]
        wanted = ledger.kept_bytes + sum(tensor.nbytes for tensor in tensors)
        if 2 * wanted > ledger.spare_bytes:
            return None
        ledger.kept_bytes = wanted
        return tensors

    def in_backward_pass(self, kind: Hashable, x: Tensor) -> None:
        """The first unit to get here comes right after the loss, which often sets the peak."""
        ledger = self._ledgers.get(x.device) or _Ledger()
        if not ledger.is_current:
            spare = never_used_bytes(x.device) + ledger.kept_bytes - COPIES_TO_COME * self.trained_bytes
            self._ledgers[x.device] = _Ledger(min(ledger.spare_bytes, spare), is_current=True)
        self._proven[kind] = max(self._proven.get(kind, 0), x.numel())
