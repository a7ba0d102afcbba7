"""What a fused layer or block keeps beside its attributes: its options, what it ran on, and reused norms."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from operator import call, is_
from typing import Any, Literal, NamedTuple, TypeVar, get_args
from weakref import WeakValueDictionary, ref

import torch
from torch import Tensor

from perf.dora.ops.dropout import Formula
from perf.dora.ops.spare import SpareMemory

BackendChoice = Literal["auto", "torch"]
PEFTS_FORWARD = "peft"
Prepared = TypeVar("Prepared")


@dataclass(frozen=True)
class Options:
    backend: BackendChoice = "auto"
    dropout: Formula = "peft"
    blocks: bool = True

    def __post_init__(self) -> None:
        for name, kind in (("backend", BackendChoice), ("dropout", Formula)):
            if (value := getattr(self, name)) not in get_args(kind):
                raise ValueError(f"{name} must be {' or '.join(map(repr, get_args(kind)))}, not {value!r}")


class Kept(NamedTuple):
    prepared: Any
    sources: list[ref[Tensor]]  # weak, or an offloaded weight would stay on the device
    versions: list[int]


@dataclass
class Window:
    """A stretch of time in which the caller promises that weights do not change."""

    is_open: Callable[[], bool]
    kept: dict[Hashable, Kept] = field(default_factory=dict)
    # Optimizers in the middle of a step. LBFGS, for one, moves the weights between calls of its closure.
    stepping: set[int] = field(default_factory=set)


_by_handle: WeakValueDictionary[int, "LayerState"] = WeakValueDictionary()


class LayerState:
    """Shared with the layer's DataParallel replicas. A copy or a pickle takes no record of past calls."""

    def __init__(self, options: Options, spare: SpareMemory | None = None) -> None:
        self.options, self.spare = options, spare or SpareMemory()
        self.ends_checkpoint = True  # until a recomputation has gone on past it
        self.window: Window | None = None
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

    def open_window(self) -> Window | None:
        window = self.window
        if window is not None and not window.is_open():
            window.kept.clear()
            window = self.window = None
        return None if window is None or window.stepping else window

    def reused(self, key: Hashable, sources: Sequence[Tensor], compute: Callable[[], Prepared]) -> Prepared:
        """`compute` reads the weights in `sources`, and the settings in `key`.

        Another tensor, or a new version of one, proves a change. The same ones prove nothing, which is why
        there must also be a window.
        """
        if (window := self.open_window()) is None:
            return compute()
        # Tensors made in inference mode have no version, and cannot be saved for a backward pass.
        versions = [0 if source.is_inference() else source._version for source in sources]
        key = (self, key, sources[0].device, torch.is_inference_mode_enabled())
        kept = window.kept.get(key)
        if kept and kept.versions == versions and all(map(is_, map(call, kept.sources), sources)):
            return kept.prepared
        window.kept[key] = kept = Kept(compute(), list(map(ref, sources)), versions)
        return kept.prepared
