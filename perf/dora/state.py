"""What a fused layer or block keeps beside its attributes: its options, what it ran on, and reused norms."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from perf.dora.ops.dropout import Formula
from perf.dora.ops.spare import SpareMemory
from perf.dora.window import Prepared, Window

BackendChoice = Literal["auto", "torch"]
PEFTS_FORWARD = "peft"


@dataclass(frozen=True)
class Options:
    backend: BackendChoice = "auto"
    dropout: Formula = "peft"
    blocks: bool = True

    def __post_init__(self) -> None:
        for name, kind in (("backend", BackendChoice), ("dropout", Formula)):
            if (value := getattr(self, name)) not in get_args(kind):
                raise ValueError(f"{name} must be {' or '.join(map(repr, get_args(kind)))}, not {value!r}")


_by_handle: WeakValueDictionary[int, "LayerState"] = WeakValueDictionary()


class LayerState:
    """Shared with the layer's DataParallel replicas. A copy or a pickle takes no record of past calls."""

    def __init__(self, options: Options, spare: SpareMemory | None = None) -> None:
        self.options, self.spare = options, spare or SpareMemory()
        self.ends_checkpoint = True  # until a recomputation has gone on past it
        self.window: Window | None = None
        self.on_new_adapter: Callable[[Any], None] | None = None  # takes the layer
        self.plan: Any = None  # the latest: see layers/plan.py
        self.last_backend: str | None = None
        self.backends: set[str] = set()
        self.obstacles: set[str] = set()  # why calls went to PEFT's forward
        self.filled_pefts_cache = False
        # Names this state to an operator. As a number it would be compiled in, once for each layer.
        with torch.inference_mode(False):
            self.handle = torch.zeros(1, device="cpu")
        _by_handle[self.handle.data_ptr()] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return LayerState, (self.options, self.spare)

    @staticmethod
    def with_handle(handle: Tensor) -> "LayerState | None":
        return _by_handle.get(handle.data_ptr())

    def record(self, backend: str) -> None:
        self.last_backend = backend
        self.backends.add(backend)

    def record_obstacle(self, reason: str) -> None:
        self.last_backend = PEFTS_FORWARD
        self.obstacles.add(reason)

    def reused(self, key: Hashable, sources: Sequence[Tensor], compute: Callable[[], Prepared]) -> Prepared:
        """`compute` reads the weights in `sources`, and the settings in `key`."""
        return self.window.reused(self, key, sources, compute) if self.window else compute()
