"""Is it the same training? Output and gradients against the definition of DoRA, in higher precision."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from perf.bench.models import DTYPES
from perf.bench.subject import ADAPTER, Forward, Subject, dense_weight, overridden
from perf.dora import reference

# Every further layer amplifies rounding, until a whole bf16 model's error would hide a fault.
CHECKED_LAYERS = 2
# Whole gradients would take gigabytes at high ranks.
SAMPLED_ELEMENTS = 4096
GRADIENT_KINDS = {
    "lora_A": "A gradient",
    "lora_B": "B gradient",
    "lora_magnitude_vector": "magnitude gradient",
}
# An error passes below the floor, where ratios to PEFT's are noise, and fails above the ceiling.
ERROR_FLOOR = {"fp32": 1e-5, "fp16": 1e-3, "bf16": 8e-3}
ERROR_CEILING = {"fp32": 1e-3, "fp16": 0.03, "bf16": 0.1}

Observation = dict[str, Tensor]
Errors = dict[str, float]


def observe(subject: Subject, forward: Forward) -> Observation:
    """Samples of one micro-batch's output and gradients, always at the same positions."""
    subject.clear_gradients()
    with subject.autocast(), _same_masks(subject):
        output, input_gradient = subject.micro_batch(forward)

    pieces = defaultdict(list, output=[_sample(output)])
    if input_gradient is not None:
        pieces["input gradient"].append(_sample(input_gradient))
    for name, parameter in subject.trained.items():
        if parameter.grad is not None:
            pieces[GRADIENT_KINDS[name.split(".")[-3]]].append(_sample(parameter.grad))
    return {kind: torch.cat(samples) for kind, samples in pieces.items()}


def _sample(tensor: Tensor) -> Tensor:
    flat = tensor.flatten()
    if len(flat) > SAMPLED_ELEMENTS:
        flat = flat[torch.randint(len(flat), (SAMPLED_ELEMENTS,), generator=torch.Generator().manual_seed(0))]
    return flat.cpu().double()


def observe_reference(subject: Subject, dora: bool) -> Observation:
    precision = subject.workload.precision
    with overridden(
        subject.layers, "forward", lambda layer: partial(_reference_forward, layer, dora, precision)
    ):
        return observe(subject, subject.model)


def _reference_forward(layer: Any, dora: bool, precision: str, x: Tensor) -> Tensor:
    wide = torch.float64 if precision == "fp32" else torch.float32
    a, b = layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight
    magnitude = layer.lora_magnitude_vector[ADAPTER].weight if dora else None
    dropout = layer.lora_dropout[ADAPTER]
    dropped = None if isinstance(dropout, nn.Identity) else dropout(x.to(wide))

    def in_wide_dtype(*tensors: Tensor | None) -> Tensor:
        x, *rest, dropped = (None if tensor is None else tensor.to(wide) for tensor in tensors)
        operands: list[Any] = [x, dense_weight(layer).to(wide), *rest, layer.scaling[ADAPTER], dropped]
        with torch.autocast(a.device.type, enabled=False):
            return reference.dora_linear(*operands).to(DTYPES[precision])

    # Recomputed in the backward pass, or a wide copy of every weight would stay alive until then.
    return checkpoint(in_wide_dtype, x, layer.base_layer.bias, a, b, magnitude, dropped, use_reentrant=False)


class _SameMaskInEveryDtype(nn.Module):
    """On CUDA, which inputs a seed drops depends on their dtype, and implementations differ in that."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        return x * (torch.rand(x.shape, device=x.device) >= self.p) / (1 - self.p)


@contextmanager
def _same_masks(subject: Subject) -> Iterator[None]:
    tables = [layer.lora_dropout for layer in subject.layers] if subject.workload.dropout else []
    originals = [table[ADAPTER] for table in tables]
    try:
        for table in tables:
            table[ADAPTER] = _SameMaskInEveryDtype(subject.workload.dropout)
        torch.manual_seed(0)
        yield
    finally:
        for table, original in zip(tables, originals, strict=True):
            table[ADAPTER] = original


def relative_errors(actual: Observation, exact: Observation) -> Errors:
    """Relative L2 error of each kind; infinite where values are missing or not finite."""
    errors = dict.fromkeys(exact, math.inf)
    for kind, expected in exact.items():
        if kind in actual and actual[kind].shape == expected.shape:
            error = ((actual[kind] - expected).norm() / expected.norm().clamp_min(1e-300)).item()
            errors[kind] = math.inf if math.isnan(error) else error
    return errors


def complaint(errors: Errors, peft_errors: Errors, precision: str) -> str | None:
    """What is more than twice as far from the reference as stock PEFT is, if anything."""
    for kind, error in errors.items():
        allowed = max(2 * peft_errors.get(kind, math.inf), ERROR_FLOOR[precision])
        allowed = min(allowed, ERROR_CEILING[precision])
        if error > allowed:
            return f"The {kind} is off by {error:.1e} of the reference; at most {allowed:.1e} is allowed."
    return None
