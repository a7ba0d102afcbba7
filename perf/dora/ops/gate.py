"""What stands between the layers of a gated MLP: act(gate) ⊙ up."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

ACTIVATIONS = SILU, GELU, GELU_TANH = "silu", "gelu", "gelu_tanh"


class Gate(NamedTuple):
    name: str  # of the activation
    is_first: bool  # whether the gate's layer is called before up's, or is the first half of a joined one

    def split(self, outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The gate and up, from the outputs of two layers or of a joined one."""
        first, second = outputs if len(outputs) == 2 else outputs[0].chunk(2, -1)
        return (first, second) if self.is_first else (second, first)

    def activation(self, x: Tensor) -> Tensor:
        return functional.silu(x) if self.name == SILU else functional.gelu(x, approximate=self._approximate)

    def activation_backward(self, dy: Tensor, x: Tensor) -> Tensor:
        if self.name == SILU:
            return torch.ops.aten.silu_backward(dy, x)
        return torch.ops.aten.gelu_backward(dy, x, approximate=self._approximate)

    @property
    def _approximate(self) -> str:
        return "tanh" if self.name == GELU_TANH else "none"
