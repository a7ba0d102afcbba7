"""What a fused layer or block keeps beside its attributes: its options, what it ran on, and reused norms."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from perf.dora.ops.handles import Handles
from perf.dora.passes.stack import Pass, Stack
from perf.dora.window import Prepared, Window
from perf.options import Options

PEFTS_FORWARD = "peft"


states: Handles["LayerState"] = Handles()


class LayerState:
    """Shared with the layer's DataParallel replicas. A copy or a pickle takes no record of past calls."""

    def __init__(self, options: Options, _pickled_by_0_3: object = None) -> None:
        self.options = options
        self.stack: Stack | None = None
        self.ends_checkpoint = True  # until a recomputation has gone on past it
        self.window: Window | None = None
        self.on_new_adapter: Callable[[Any], None] | None = None  # takes the layer
        self.plan: Any = None  # the latest: see layers/plan.py
        self.last_backend: str | None = None
        self.backends: set[str] = set()
        self.obstacles: set[str] = set()  # why calls went to PEFT's forward
        self.filled_pefts_cache = False
        self.handle = states.new(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return LayerState, (self.options,)

    def current_pass(self) -> Pass | None:
        return self.stack.current() if self.stack else None

    def record(self, backend: str) -> None:
        self.last_backend = backend
        self.backends.add(backend)

    def record_obstacle(self, reason: str) -> None:
        self.last_backend = PEFTS_FORWARD
        self.obstacles.add(reason)

    def reused(
        self, current: Pass | None, key: Hashable, sources: Sequence[Tensor], compute: Callable[[], Prepared]
    ) -> Prepared:
        """`compute` reads the weights in `sources`, and the settings in `key`."""
        if (window := self.window) is None:
            return compute()
        # Outside a stack, each call is a pass of its own.
        looks = current.values if current else None if self.stack else {}
        return window.reused(looks, (self, key), sources, compute)
