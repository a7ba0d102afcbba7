"""What spare memory is spent on. It needs no torch, so that an estimate can follow the library's own rule."""

from typing import NamedTuple

# Kept tensors also split the rest of the memory into pieces that are harder to use.
FRAGMENTATION = 1.25


class Sizes(NamedTuple):
    """In bytes, what a forward pass could keep that would otherwise be computed again."""

    casts: float  # of every A and B
    downs: float  # the output of every checkpointed MLP's `down`
    layer: float  # all that one checkpointed layer saves for its backward pass
    layers: int  # how many of those may go without their checkpoint


class Kept(NamedTuple):
    casts: bool = False
    downs: bool = False
    layers: int = 0


def what_to_keep(spare_bytes: float, sizes: Sizes) -> Kept:
    """In the order of the time that a byte saves."""
    left = spare_bytes / FRAGMENTATION - sizes.casts
    if not left > 0:
        return Kept()
    if left < sizes.downs:
        return Kept(casts=True)
    return Kept(True, True, min(sizes.layers, int((left - sizes.downs) // max(1, sizes.layer))))
