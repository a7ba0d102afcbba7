"""Is it the same training? Output and gradients against the definition of DoRA, in higher precision."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from perf.bench import contenders
from perf.bench.models import DTYPES
from perf.bench.subject import ADAPTER, Forward, Subject, dense_weight, overridden
from perf.dora import what_ran
from perf.dora.blocks.fused import FusedBlock
from perf.dora.ops import dropout, reference
from perf.dora.ops.projections import Settings
from perf.dora.ops.units import places_of
from perf.workload.implementations import IMPLEMENTATIONS, Implementation

# Every further layer amplifies rounding, until a whole bf16 model's error would hide a fault.
CHECKED_LAYERS = 2
# A CPU would take minutes over the reference of a whole padded batch.
POSITIONS_ON_A_CPU = 256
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
# From a layer and its input, the next factors that dropout multiplies that input by, if it does.
Masks = Callable[[Any, Tensor], Tensor | None]
Draw = Callable[[Tensor], Tensor]


def observe(subject: Subject, forward: Forward) -> Observation:
    """Samples of one micro-batch's output and gradients, always at the same positions."""
    subject.clear_gradients()
    torch.manual_seed(0)  # for dropout
    with subject.autocast():
        output, input_gradient = subject.micro_batch(forward)

    pieces = defaultdict(list, output=[_sample(output)])
    if input_gradient is not None:
        pieces["input gradient"].append(_sample(input_gradient))
    for name, parameter in subject.trained.items():
        if parameter.grad is not None:
            pieces[GRADIENT_KINDS[name.split(".")[-3]]].append(_sample(parameter.grad))
    return {kind: torch.cat(samples) for kind, samples in pieces.items()}


def let_it_watch(subject: Subject, forward: Forward) -> bool:
    """So that what is checked next skips padding, as the timed passes do. Returns whether it will."""
    if not subject.examples:
        return False
    with subject.autocast():
        subject.micro_batch(forward)
    return what_ran(subject.model).will_skip_padding


def _sample(tensor: Tensor) -> Tensor:
    flat = tensor.flatten()
    if len(flat) > SAMPLED_ELEMENTS:
        flat = flat[torch.randint(len(flat), (SAMPLED_ELEMENTS,), generator=torch.Generator().manual_seed(0))]
    return flat.cpu().double()


def observe_reference(subject: Subject, name: str, requested_backend: str) -> Observation:
    """By the formula of the implementation `name`, and under the dropout masks that it draws."""
    method, precision = IMPLEMENTATIONS[name], subject.workload.precision
    masks = _masks(subject, method, requested_backend) if subject.workload.dropout else None
    with overridden(
        subject.layers, "forward", lambda layer: partial(_reference_forward, layer, method, masks, precision)
    ):
        return observe(subject, subject.model)


def _reference_forward(
    layer: Any, method: Implementation, masks: Masks | None, precision: str, x: Tensor
) -> Tensor:
    wide = torch.float64 if precision == "fp32" else torch.float32
    a, b = layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight
    magnitude = layer.lora_magnitude_vector[ADAPTER].weight if method.is_dora else None
    factors = masks(layer, x) if masks else None
    dropped = None if factors is None else x.to(wide) * factors.to(wide)

    def in_wide_dtype(*tensors: Tensor | None) -> Tensor:
        x, *rest, dropped = (None if tensor is None else tensor.to(wide) for tensor in tensors)
        operands: list[Any] = [x, dense_weight(layer).to(wide), *rest, layer.scaling[ADAPTER], dropped]
        operands.append(method.options.dropout)
        with torch.autocast(a.device.type, enabled=False):
            return reference.dora_linear(*operands).to(DTYPES[precision])

    # Recomputed in the backward pass, or a wide copy of every weight would stay alive until then.
    return checkpoint(in_wide_dtype, x, layer.base_layer.bias, a, b, magnitude, dropped, use_reentrant=False)


def _masks(subject: Subject, method: Implementation, requested_backend: str) -> Masks:
    """A layer that draws no mask shares that of the layer before it, if it reads the same input."""
    latest: list[Tensor] = []
    with ExitStack() as stack:
        contender = stack.enter_context(contenders.install(method.name, subject, requested_backend))
        stack.enter_context(contender.window())
        draws = (_our_draws if method.own_backend else _modules_draws)(subject, contender.forward)

    def factors(layer: Any, x: Tensor) -> Tensor | None:
        if layer in draws:
            latest[:] = x, draws[layer](x)
        return latest[1] if latest and latest[0] is x else None

    return factors


def _our_draws(subject: Subject, forward: Forward) -> dict[nn.Module, Draw]:
    def draw(settings: Settings, x: Tensor) -> Tensor:
        assert settings.dropout
        # Our own masks are drawn for the live rows alone.
        is_text = subject.batches[0][0].arguments["attention_mask"] != 0 if skips else ...
        live = is_text if settings.dropout.formula == "adapter" else ...
        factors = torch.ones_like(x)
        (mask,) = dropout.draw(settings.backend, settings.dropout, x[live], 1)
        kept = settings.backend.drop(mask, settings.dropout.p, factors[live].flatten(0, -2))
        factors[live] = kept.reshape(x[live].shape)
        return factors.double() * settings.dropout_scale

    skips = let_it_watch(subject, forward)
    with torch.no_grad(), subject.autocast():
        forward(subject.inputs)
    draws: dict[nn.Module, Draw] = {}
    for module in subject.model.modules():
        if (state := vars(module).get("fused_state")) and state.plan:
            layers, gate = module.fast_layers() if isinstance(module, FusedBlock) else ([module], None)
            for place, settings in zip(places_of(gate), state.plan.settings, strict=True):
                drawing = layers[place] if settings.dropout.formula == "peft" else layers[place][:1]
                draws |= dict.fromkeys(drawing, partial(draw, settings))
    return draws


def _modules_draws(subject: Subject, forward: Forward) -> dict[nn.Module, Draw]:
    """On CUDA, which inputs a seed drops depends on their dtype, and implementations differ in that."""

    def draw(module: nn.Module, dtype: torch.dtype, x: Tensor) -> Tensor:
        return (module(torch.ones_like(x, dtype=dtype)) != 0).double() / (1 - subject.workload.dropout)

    def note(layer: nn.Module, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        draws[layer] = partial(draw, module, inputs[0].dtype)

    draws: dict[nn.Module, Draw] = {}
    with ExitStack() as watching, torch.no_grad(), subject.autocast():
        for layer in subject.layers:
            watching.enter_context(
                layer.lora_dropout[ADAPTER].register_forward_pre_hook(partial(note, layer))
            )
        forward(subject.inputs)
    return draws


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
