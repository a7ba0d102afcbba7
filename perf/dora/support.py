"""Whether a layer, as it is right now, can take the fast path. Asked on every call, so it stays cheap."""

from typing import Any, NamedTuple

import torch
from peft.tuners.lora.variants import DoraLinearVariant
from torch import Tensor, nn

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Adapter(NamedTuple):
    name: str
    a: Tensor
    b: Tensor
    magnitude: Tensor
    scaling: float
    dropout: nn.Module | None  # None unless it is at work


def parameter(module: nn.Module, name: str) -> Any:
    """As getattr, whose detour through Module.__getattr__ would be most of a decoded token's overhead."""
    found = module._parameters
    return found[name] if name in found else getattr(module, name)


def base_weight(layer: Any) -> Tensor:
    """The frozen weight as [out, in]; GPT-2's Conv1D stores it transposed."""
    weight = layer.base_layer.weight
    return weight.T if layer.fan_in_fan_out else weight


def sole_adapter(layer: Any) -> Adapter | str:
    """The one active DoRA adapter, or why there is none that the fast path can apply."""
    if layer.disable_adapters:
        return "adapters are disabled"
    if layer.merged:
        return "an adapter is merged into the base weight"
    parts = layer._modules
    all_a = parts["lora_A"]._modules
    names = [name for name in layer.active_adapters if name in all_a]
    if len(names) != 1:
        return "several adapters are active" if names else "no adapter is active"
    name = names[0]
    if type(layer.lora_variant.get(name)) is not DoraLinearVariant:
        return "the active adapter is not DoRA"

    a, b, magnitude = all_a[name], parts["lora_B"][name], parts["lora_magnitude_vector"][name]
    if type(a) is not nn.Linear or type(b) is not nn.Linear:
        return "the adapter's modules are wrapped or sharded"
    if parameter(b, "bias") is not None:
        return "lora_bias is not supported"
    for module in (parts["base_layer"], a, b, magnitude):
        if _is_hooked(module):
            return "an inner module has hooks, which the fast path would skip"

    dropout = parts["lora_dropout"][name] if layer.training else None
    dropout = None if isinstance(dropout, nn.Identity) else dropout
    weights = parameter(a, "weight"), parameter(b, "weight"), parameter(magnitude, "weight")
    adapter = Adapter(name, *weights, layer.scaling[name], dropout)
    device = adapter.a.device
    for weight in weights:
        if reason := weight_obstacle(weight, device):
            return reason
    return adapter if adapter.a.dtype == adapter.b.dtype else "A and B differ in dtype"


def _is_hooked(module: nn.Module) -> bool:
    # accelerate offloads by replacing `forward` on the instance.
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def weight_obstacle(weight: Tensor, device: torch.device) -> str | None:
    if type(weight) is not nn.Parameter or weight.dtype not in FLOAT_DTYPES or weight.numel() == 0:
        return "a weight is sharded or quantised"
    if weight.is_meta or weight.device != device:
        return "a weight is offloaded or on the meta device"
    return None


def fits(x: Tensor, adapter: Adapter) -> bool:
    if type(x) not in (Tensor, nn.Parameter) or x.is_nested or x.layout != torch.strided:
        return False
    return x.dtype in FLOAT_DTYPES and x.device == adapter.a.device and x.shape[-1:] == adapter.a.shape[1:]
