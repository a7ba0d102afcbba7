"""When and how padding is skipped, and what spare memory is spent on. An estimate follows these rules too."""

from typing import NamedTuple

# Taking and spreading rows costs some launches for each layer, and a few passes over every position.
MIN_SECONDS_SAVED, MIN_SHARE = 1e-3, 0.1
FLOPS_PER_WEIGHT = 6  # forward, again under checkpointing, and backward
# Their decoder layers mix positions in attention alone, and so run on one row of all live tokens.
FLAT_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# Of a device's memory, for what a micro-batch may need beyond an earlier one of its size.
UNTOUCHED_SHARE = 0.1
# Of the trained parameters. Gradients and optimizer state may not exist yet when the library looks.
COPIES_TO_COME = 4
# Kept tensors also split the rest of the memory into pieces that are harder to use.
FRAGMENTATION = 1.25


def skipping_pays(skipped: float, positions: float, layer_weights: float, flops_per_second: float) -> bool:
    """By sizes and not by a clock, so that a run can be repeated."""
    saved = skipped * FLOPS_PER_WEIGHT * layer_weights / flops_per_second
    return saved >= MIN_SECONDS_SAVED and skipped >= max(1, MIN_SHARE * positions)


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
