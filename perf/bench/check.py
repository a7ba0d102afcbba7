"""Is it the same training? Output and gradients against the definition of DoRA, in higher precision."""

import math
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from perf.bench.subject import ADAPTER, Forward, Subject, overridden
from perf.dora import reference
from perf.dora.support import base_weight

# Whole gradients of a 32B model's adapters would take 13 GB.
SAMPLED_ELEMENTS = 4096
GRADIENT_KINDS = {
    "lora_A": "A gradient",
    "lora_B": "B gradient",
    "lora_magnitude_vector": "magnitude gradient",
}
# An error passes below the floor, where ratios to PEFT's are noise, and fails above the ceiling.
ERROR_FLOOR = {"fp32": 1e-5, "fp16": 1e-3, "bf16": 8e-3}
ERROR_CEILING = {"fp32": 0.01, "fp16": 0.2, "bf16": 0.5}

Observation = dict[str, Tensor]
Errors = dict[str, float]


def observe(subject: Subject, forward: Forward) -> Observation:
    """Samples of one micro-batch's output and gradients, always at the same positions."""
    torch.manual_seed(0)  # the same dropout masks
    subject.clear_gradients()
    with subject.autocast():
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
    wide = torch.float64 if subject.workload.precision == "fp32" else torch.float32
    with overridden(subject.layers, "forward", lambda layer: partial(_reference_forward, layer, dora, wide)):
        return observe(subject, subject.model)


def _reference_forward(layer: Any, dora: bool, wide: torch.dtype, x: Tensor) -> Tensor:
    weight, a, b = base_weight(layer), layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight
    magnitude = layer.lora_magnitude_vector[ADAPTER].weight if dora else None
    dropout = layer.lora_dropout[ADAPTER]
    dropped = None if isinstance(dropout, torch.nn.Identity) else dropout(x.to(a.dtype))

    def in_wide_dtype(*tensors: Tensor | None) -> Tensor:
        widened: list[Any] = [None if tensor is None else tensor.to(wide) for tensor in tensors]
        with torch.autocast(x.device.type, enabled=False):
            y = reference.dora_linear(*widened[:-1], scaling=layer.scaling[ADAPTER], dropped=widened[-1])  # type: ignore[misc]
        return y.to(weight.dtype)

    # Recomputed in the backward pass, or a wide copy of every weight would stay alive until then.
    return checkpoint(
        in_wide_dtype, x, weight, layer.base_layer.bias, a, b, magnitude, dropped, use_reentrant=False
    )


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
