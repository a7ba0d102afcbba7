"""The peak on the fullest GPU: what is always there, and what the terms hold at the fullest moment."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from perf.estimate.job import Job
from perf.estimate.sketch.model import dtype_of, stored_dtype
from perf.estimate.sketch.tensors import FP32, NF4
from perf.estimate.terms import BLOCK, LOGITS, Term
from perf.workload import settings
from perf.workload.implementations import FULL_TRAINING
from perf.workload.shape import Block

MEMORY_PARTS = ("weights", "adapters", "gradients", "optimizer", "activations", "logits", "temporaries")
# Assumed: the CUDA context, cuBLAS's workspace and what the driver keeps for itself.
CONTEXT_MIB = 800
# Assumed: the share of the peak that the allocator holds in pieces too small to use.
FRAGMENTATION = 0.04


def needed_mib(peak_mib: float) -> float:
    """Of the memory that the driver shows."""
    return (1 + FRAGMENTATION) * peak_mib + CONTEXT_MIB


def peak_parts(job: Job, terms: Sequence[Term]) -> dict[str, float]:
    """In MiB."""
    layers = sum(term.count for term in terms if term.name == BLOCK) or job.layout.pp
    stage_share = math.ceil(layers / job.layout.pp) / layers
    parts = Counter(_resident(job, terms, stage_share))
    moments = _moments(job, terms, stage_share, parts["gradients"])
    parts.update(max(moments, key=lambda moment: sum(moment.values()), default={}))
    return {part: parts[part] / 2**20 for part in MEMORY_PARTS}


def _moments(
    job: Job, terms: Sequence[Term], stage_share: float, gradients: float
) -> Iterator[dict[str, float]]:
    """Each term's own peak, in its first and in its last run, on top of what was kept before."""
    work, kept, passed = job.workload, 0.0, 0.0
    # A pipeline's first stage waits for the gradients of several micro-batches.
    in_flight = stage_share * min(job.layout.pp, work.grad_accum)
    trained = sum(term.count * term.trained for term in terms) or 1
    logits = sum(term.cached for term in terms if term.name == LOGITS)
    for term in terms:
        weight = in_flight if term.name == BLOCK else 1
        for earlier in {0, term.count - 1}:
            moment = {"activations": kept + weight * earlier * term.kept, "logits": logits}
            if term.name == LOGITS:
                moment["logits"] += term.peak
            else:
                moment["activations"] += term.saved
                moment["temporaries"] = term.peak - term.saved
            if work.grad_accum == 1 and work.rank:  # the gradients come into being as the activations go
                moment["gradients"] = -gradients * (passed + earlier * term.trained) / trained
            yield moment
        kept, passed = kept + weight * term.count * term.kept, passed + term.count * term.trained


def _resident(job: Job, terms: Sequence[Term], stage_share: float) -> dict[str, float]:
    shape, work, layout = job.shape, job.workload, job.layout
    size = stored_dtype(work)
    blocks = shape.block_counts(work.layers)
    dense = stage_share * (shape.stated_params + sum(n * _weights(b)[0] for b, n in blocks.items()))
    routed = stage_share * sum(n * _weights(b)[1] for b, n in blocks.items())
    tables = (
        shape.hidden * shape.vocab * (1 if shape.tied or layout.pp > 1 else 2) + shape.per_layer_embeddings
    )

    def held(stage: int, dense_size: float = 1, size: float = 1) -> float:
        """Of the base, where that ZeRO stage shards it. bitsandbytes quantizes only dense layers."""
        unrouted = dense_size * dense + size * tables
        if layout.zero >= stage:
            return (unrouted + size * routed) * layout.pp / layout.num_gpus
        return unrouted / layout.tp + size * routed / layout.expert_ways

    parts = {"weights": held(3, NF4 if work.quantization == settings.NF4 else size, size)}
    parts["temporaries"] = stage_share * sum(t.count * t.cached for t in terms if t.name == BLOCK)
    if layout.zero == 3 and layout.replicas > 1 and blocks:  # one block gathered, and the next on its way
        widest = max(own / layout.tp + experts / layout.expert_ways for own, experts in map(_weights, blocks))
        parts["temporaries"] += 2 * size * widest
    if job.implementation == FULL_TRAINING:
        trained, moment_size = {stage: held(stage) for stage in (1, 2)}, FP32
        master_copy = FP32 if size < FP32 and work.optimizer != settings.ADAMW_BF16 else 0
    else:
        count = stage_share * sum(term.count * term.trained for term in terms) / layout.tp
        trained = {stage: count / (layout.replicas if layout.zero >= stage else 1) for stage in (1, 2, 3)}
        size = moment_size = dtype_of(work.adapter_precision)
        parts["adapters"], master_copy = size * trained[3], 0
    if work.phase != "inference":
        parts["gradients"] = size * trained[2]
    if work.optimizer:  # Adam has two moments, and Muon one
        states = {settings.ADAMW_8BIT: 2, settings.ADAMW_BF16: 2 * size, settings.MUON: moment_size}
        parts["optimizer"] = (states.get(work.optimizer, 2 * moment_size) + master_copy) * trained[1]
    return parts


def _weights(block: Block) -> tuple[int, int]:
    """Of dense layers, and of routed experts."""
    dense = sum(m.inputs * m.outputs for m in block.adapted())
    return dense, sum(m.inputs * m.outputs * m.copies for m in block.linears) - dense
