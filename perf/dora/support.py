"""Whether a layer, as it is right now, can take the fast path. Asked on every call, so it stays cheap."""

from typing import Any

import torch
from peft.tuners.lora.variants import DoraLinearVariant
from torch import nn
from transformers.pytorch_utils import Conv1D

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def active_adapters(layer: Any) -> list[str]:
    return [name for name in layer.active_adapters if name in layer.lora_A]


def base_weight(layer: Any) -> torch.Tensor:
    """The frozen weight as [out, in]; GPT-2's Conv1D stores it transposed."""
    weight = layer.base_layer.weight
    return weight.T if layer.fan_in_fan_out else weight


def obstacle(layer: Any) -> str | None:
    """Why this call must go to PEFT's own forward, or None."""
    if layer.disable_adapters:
        return "adapters are disabled"
    if layer.merged:
        return "an adapter is merged into the base weight"
    names = active_adapters(layer)
    if len(names) != 1:
        return "several adapters are active" if names else "no adapter is active"
    name = names[0]
    if type(layer.lora_variant.get(name)) is not DoraLinearVariant:
        return "the active adapter is not DoRA"

    base, a, b = layer.base_layer, layer.lora_A[name], layer.lora_B[name]
    dropout, magnitude = layer.lora_dropout[name], layer.lora_magnitude_vector[name]
    if type(base) not in (nn.Linear, Conv1D):
        return f"a base layer of type {type(base).__name__} is not supported"
    if type(a) is not nn.Linear or type(b) is not nn.Linear:
        return "the adapter's modules are wrapped or sharded"
    if b.bias is not None:
        return "lora_bias is not supported"
    if layer.training and not isinstance(dropout, nn.Identity):
        return "dropout is not supported in training mode"
    if any(_is_hooked(module) for module in (base, a, b, dropout, magnitude)):
        return "an inner module has hooks, which the fast path would skip"
    return _weight_obstacle(base.weight, a.weight, b.weight, magnitude.weight)


def _is_hooked(module: nn.Module) -> bool:
    # accelerate offloads by replacing `forward` on the instance.
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in vars(module)
    )


def _weight_obstacle(weight: torch.Tensor, a: torch.Tensor, b: torch.Tensor, m: torch.Tensor) -> str | None:
    for tensor in (weight, a, b, m):
        if type(tensor) is not nn.Parameter or tensor.dtype not in FLOAT_DTYPES or tensor.numel() == 0:
            return "a weight is quantised or sharded"
        if tensor.is_meta or tensor.device != weight.device:
            return "a weight is offloaded or on the meta device"
    if weight.requires_grad:
        return "the base weight is trainable"
    if a.dtype != b.dtype or torch.promote_types(weight.dtype, a.dtype) != a.dtype:
        return "the adapter's dtype cannot hold the base's"
    return None
