"""FLOPs per token, by one convention: Megatron-LM's, extended to frozen weights. See docs/results.md."""

from typing import NamedTuple

from perf.workload.shape import Shape

CONVENTIONS = ("megatron", "deepspeed")


class Flops(NamedTuple):
    model: float  # what the mathematics needs
    recomputed: float  # what activation checkpointing adds, where it is on


def flops_per_token(
    shape: Shape,
    phase: str,
    seq_len: int,
    rank: int | None = None,
    loss_tokens: int | None = None,
    layers: int | None = None,
    targets: str | None = None,
) -> Flops:
    """A rank means adapters on a frozen base. DoRA's norm is overhead, and is not counted."""
    # Multi-token prediction is a part of full training only. Each of its blocks ends in the head again.
    ahead = () if rank or phase == "inference" else shape.mtp_blocks
    blocks = [*shape.block_counts(layers).items(), *((block, 1) for block in ahead)]
    weights = sum(n * m.inputs * m.outputs * m.used for block, n in blocks for m in block.linears)
    weights = weights or round(shape.stated_active_params)
    adapters = (rank or 0) * sum(n * (m.inputs + m.outputs) for b, n in blocks for m in b.adapted(targets))
    # Scores and weighted values are two products, of which a causal mask needs half.
    attention = seq_len * sum(n * block.attention_width for block, n in blocks)
    head = (1 + len(ahead)) * shape.hidden * shape.vocab * (loss_tokens or seq_len) / seq_len

    forward = 2 * (weights + adapters + attention)
    if phase == "inference":
        return Flops(forward + 2 * head, 0)
    # A frozen weight passes a gradient on, but gets none itself.
    return Flops((4 if rank else 6) * (weights + head) + 6 * (adapters + attention), forward)


def deepspeed_flops_per_token(shape: Shape, seq_len: int, checkpointing: bool) -> float:
    """What Megatron-DeepSpeed counted before August 2024: recomputation, and the whole attention square."""
    layers, hidden, passes = len(shape.blocks), shape.hidden, 4 if checkpointing else 3
    return (
        24 * passes * layers * hidden**2 * (1 + seq_len / (6 * hidden) + shape.vocab / (16 * layers * hidden))
    )
