"""A lower bound on a workload's memory: enough to refuse what clearly cannot fit."""

from dataclasses import dataclass, replace

from perf.bench.workload import Workload, linear_features

BYTES = {"fp32": 4, "bf16": 2, "fp16": 2}
# The bound leaves out temporaries, so a suggestion has to stay well under the capacity.
SUGGESTED_SHARE = 0.5


@dataclass(frozen=True)
class ModelShape:
    """A whole model. Its layers are taken to be alike."""

    layers: int
    params: int
    linears: tuple[tuple[int, int], ...]  # (in, out) of every adapted layer
    vocab: int = 0

    @classmethod
    def of_linear(cls, in_features: int, out_features: int) -> "ModelShape":
        return cls(1, in_features * out_features, ((in_features, out_features),))


def least_bytes(workload: Workload, shape: ModelShape) -> float:
    layers = workload.layers or shape.layers
    kept = layers / shape.layers
    size = BYTES[workload.precision]
    inputs, outputs = (sum(side) for side in zip(*shape.linears, strict=True))

    weights = size * (shape.params - (1 - kept) * sum(i * o for i, o in shape.linears))
    copies = {"inference": 1, "gradient": 2, "step": 3}[workload.phase]  # values, gradients, momentum
    adapters = copies * BYTES[workload.adapter_precision] * kept * workload.rank * (inputs + outputs)
    per_token: float = max(i + o for i, o in shape.linears)
    if workload.checkpointing:
        per_token += (layers - 1) * min(i for i, _ in shape.linears)
    elif workload.phase != "inference":
        per_token = max(per_token, kept * min(inputs, outputs))
    logits = shape.vocab * (workload.loss_tokens or 0)
    return weights + adapters + size * workload.batch * (workload.seq_len * per_token + logits)


def smaller_workload(workload: Workload, shape: ModelShape, capacity: float) -> Workload | None:
    """Halve whatever saves most until the workload should fit. None if no halving gets there."""

    def need(candidate: Workload) -> float:
        features = linear_features(candidate.model)
        return least_bytes(candidate, ModelShape.of_linear(*features) if features else shape)

    while need(workload) > SUGGESTED_SHARE * capacity:
        best = min(_halvings(workload, shape), key=need)
        if need(best) >= need(workload):
            return None
        workload = best
    return workload


def _halvings(workload: Workload, shape: ModelShape) -> list[Workload]:
    def half(value: int) -> int:
        return max(1, value // 2)

    seq_len = half(workload.seq_len)
    loss_tokens = workload.loss_tokens and min(workload.loss_tokens, seq_len)
    if features := linear_features(workload.model):
        smaller_model = replace(workload, model=f"linear-{half(features[0])}x{half(features[1])}")
    else:
        smaller_model = replace(workload, layers=half(workload.layers or shape.layers))
    return [
        smaller_model,
        replace(workload, batch=half(workload.batch)),
        replace(workload, seq_len=seq_len, loss_tokens=loss_tokens),
        replace(workload, rank=half(workload.rank)),
    ]
