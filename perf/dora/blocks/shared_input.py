"""Layers such as q, k and v, in a forward that stays the model's own: the first call computes them all."""

from collections.abc import Sequence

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
                self.state.record_obstacle(str(obstacle))
        read, outputs = self.ready
        if read is not x:
            return None
        y, outputs[place] = outputs[place], None
        return y


def hand_out(layers: Sequence[nn.Module], together: Together | None) -> None:
    for layer in layers:  # not in its state, which DataParallel's threads share
        object.__setattr__(layer, "together", together)
