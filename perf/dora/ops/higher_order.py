"""A unit's backward pass for a gradient that is itself differentiated, or batched."""

from collections.abc import Sequence

import torch
from torch import Tensor

from perf.dora.ops import reference
from perf.dora.ops.projections import Parameters, Projections
from perf.dora.ops.torch_backend import sum_dtype
from perf.dora.ops.units import GatedMlp, Tensors, Unit


def backward_under_autograd(
    unit: Unit, x: Tensor, masks: Tensors, parameters: Sequence[Parameters], dys: Tensors
) -> list[Tensor | None]:
    """Runs the forward pass again in plain operations, and lets autograd differentiate that."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(x.device.type, enabled=False):
        # Views, at which differentiation stops even if x was computed from these same parameters.
        x = x.view_as(x)
        views = [Parameters._make(map(_views, own)) for own in parameters]
        if isinstance(unit, GatedMlp):
            masks, last_mask = unit.split_masks(masks)
            opening, up = unit.gate.split(_plain(unit.inward, x, masks, views[0]))
            h = unit.gate.activation(opening) * up
            ys = _plain(unit.down, h, [] if last_mask is None else [last_mask], views[1])
        else:
            ys = _plain(unit.layers, x, masks, views[0])
    inputs = [x, *(each for own in views for kind in own for each in kind)]
    wanted = [each for each in inputs if each is not None and each.requires_grad]
    traced = [(y, dy.to(y.dtype)) for y, dy in zip(ys, dys, strict=True) if y.requires_grad]
    found = iter(
        torch.autograd.grad(
            [y for y, _ in traced], wanted, [dy for _, dy in traced], create_graph=create_graph
        )
    )
    return [next(found) if each is not None and each.requires_grad else None for each in inputs]


def _views(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]


def _plain(layers: Projections, x: Tensor, masks: Tensors, parameters: Parameters) -> Tensors:
    def tied(value: Tensor, parameter: Tensor, norms: Tensor | float = 1.0) -> Tensor:
        """The forward pass's value, plus a zero through which the gradient reaches the parameter."""
        return value.detach().to(dtype) + (parameter - parameter.detach()).to(dtype) / norms

    settings, gains, dtype = layers.settings, layers.gains, sum_dtype(layers.settings.dtypes.adapter)
    x, ys, formula = x.to(dtype), [], "peft" if settings.drops_from_base else "adapter"
    for index, (frozen, bias) in enumerate(zip(layers.weights, parameters.biases, strict=True)):
        gain: Tensor | float = 1.0
        if gains:
            gain = tied(
                gains.each[index], parameters.magnitudes[index], gains.norms.split(settings.widths)[index]
            )
        dropped = None
        if settings.dropout:
            kept = layers.dropped(masks[index % len(masks)], torch.ones_like(x).reshape(-1, x.shape[-1]))
            dropped = x * kept.reshape(x.shape) * settings.dropout_scale
        a, b = (
            tied(layers.casts.a[index], parameters.a[index]),
            tied(layers.casts.b[index], parameters.b[index]),
        )
        weight, scaling = frozen.dense(settings.dtypes.base).to(dtype), settings.scalings[index]
        ys.append(reference.gained_linear(x, weight, bias, a, b, gain, scaling, dropped, formula))
    return ys
