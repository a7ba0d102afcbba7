"""Layers such as q, k and v, in a forward that stays the model's own: the first call computes them all."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from perf.dora.layers import plan
from perf.dora.layers.adapter import Unsupported
from perf.dora.state import LayerState


class Together:
    """For one call of the block."""

    def __init__(self, state: LayerState, layers: Sequence[nn.Module]) -> None:
        self.state, self.layers = state, layers
        self.ready: tuple[Tensor | None, list[Tensor | None]] = (None, [])

    def output(self, layer: nn.Module, x: Tensor) -> Tensor | None:
        """None if the layer must run by itself."""
        place = [each is layer for each in self.layers].index(True)
        if place == 0 and self.ready[0] is None:
            try:
                self.ready = x, list(plan.run(self.state, self.layers, x))
            except Unsupported as obstacle:
                if not torch.compiler.is_compiling():
                    self.state.record_obstacle(str(obstacle))
        read, outputs = self.ready
        if read is not x:
            return None
        y, outputs[place] = outputs[place], None
        return y


class Rewired:
    """Stands in for the block under torch.compile, which allows no change to a module inside a checkpoint."""

    def __init__(self, block: nn.Module, together: Together) -> None:
        self.block, self.together = block, together

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.block, name)
        return partial(self._call, found) if any(found is each for each in self.together.layers) else found

    def _call(self, layer: nn.Module, x: Tensor) -> Tensor:
        y = self.together.output(layer, x)
        return layer(x) if y is None else y
