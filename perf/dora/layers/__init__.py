"""The classes that fused PEFT layers take on, one kind a file."""

from torch import nn

from perf.dora.layers.base import Fused
from perf.dora.layers.conv import FusedConv1d, FusedConv2d, FusedConv3d
from perf.dora.layers.embedding import FusedEmbedding
from perf.dora.layers.linear import FusedLinear

_BY_STOCK_CLASS: dict[type[nn.Module], type[Fused]] = {
    kind.stock: kind for kind in (FusedLinear, FusedEmbedding, FusedConv1d, FusedConv2d, FusedConv3d)
}


def fused_class(layer: nn.Module) -> type[Fused] | None:
    """For PEFT's own classes only: a subclass may compute something else."""
    if f"{type(layer).__module__}.{type(layer).__name__}" == "peft.tuners.lora.bnb.Linear4bit":
        from perf.dora.layers.four_bit import FusedLinear4bit

        return FusedLinear4bit
    return _BY_STOCK_CLASS.get(type(layer))
