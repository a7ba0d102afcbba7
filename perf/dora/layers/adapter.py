"""The adapter that a layer would apply right now."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from perf.dora.hooks import is_hooked
from perf.dora.ops import modes

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
DISABLED = "adapters are disabled"
SHARDED = "a weight is sharded or quantised"
OFFLOADED = "a weight is offloaded or on the meta device"
HOOKED = "an inner module has hooks, which the fast path would skip"


class Unsupported(Exception):
    """PEFT's own forward must run. The message completes "because ..."."""


class Adapter(NamedTuple):
    name: str
    a: Tensor
    b: Tensor
    magnitude: Tensor | None  # plain LoRA has none
    scaling: float
    dropout: float  # the probability at work now: 0 in eval mode
    device: torch.device
    dtype: torch.dtype  # in which A and B are stored


def sole_name(layer: Any, variant: type, known: Any) -> str:
    """The one active adapter among those `known` to this layer."""
    if layer.disable_adapters:
        raise Unsupported(DISABLED)
    if layer.merged:
        raise Unsupported("an adapter is merged into the base weight")
    names = [name for name in layer.active_adapters if name in known]
    if len(names) != 1:
        raise Unsupported("several adapters are active" if names else "no adapter is active")
    if names[0] in layer.lora_variant and type(layer.lora_variant[names[0]]) is not variant:
        raise Unsupported("the active adapter is neither DoRA nor plain LoRA")
    return names[0]


def adapter_of_modules(layer: Any, variant: type, kind: type[nn.Module]) -> Adapter:
    """For a layer whose A and B are modules of one `kind`."""
    parts = layer._modules
    all_a = parts["lora_A"]._modules
    name = sole_name(layer, variant, all_a)
    a, b = all_a[name], parts["lora_B"]._modules[name]
    if (type(a), type(b)) != (kind, kind):
        raise Unsupported("the adapter's modules are wrapped or sharded")
    if b.bias is not None:
        raise Unsupported("lora_bias is not supported")
    if is_hooked(parts["base_layer"]) or is_hooked(a) or is_hooked(b):
        raise Unsupported(HOOKED)
    # PEFT's LoRA leaves it to the dropout module. Its DoRA also asks the layer.
    drops = layer.training or name not in layer.lora_variant
    dropout = _probability(parts["lora_dropout"]._modules[name]) if drops else 0.0
    return checked_adapter(layer, name, a.weight, b.weight, dropout)


def _probability(dropout: nn.Module) -> float:
    if type(dropout) is nn.Identity:
        return 0.0
    if type(dropout) is not nn.Dropout or dropout.inplace or is_hooked(dropout):
        raise Unsupported("the adapter's dropout is not a plain nn.Dropout")
    return dropout.p if dropout.training else 0.0


def checked_adapter(layer: Any, name: str, a: Tensor, b: Tensor, dropout: float) -> Adapter:
    magnitude, device, dtype = None, a.device, a.dtype
    if name in layer.lora_variant:
        if is_hooked(holder := layer.lora_magnitude_vector[name]):
            raise Unsupported(HOOKED)
        magnitude = holder.weight
    for tensor in (a, b) if magnitude is None else (a, b, magnitude):
        # FSDP1 leaves flat slices between calls, and ZeRO-3 empty tensors.
        if type(tensor) not in modes.PLAIN_TENSORS or not tensor.numel():
            raise Unsupported(SHARDED)
        if tensor.is_meta or tensor.device != device:
            raise Unsupported(OFFLOADED)
    if a.ndim < 2 or b.ndim < 2 or dtype not in FLOAT_DTYPES:
        raise Unsupported(SHARDED)
    if b.dtype is not dtype:
        raise Unsupported("A and B differ in dtype")
    if isinstance(scaling := layer.scaling[name], Tensor) and not torch.compiler.is_compiling():
        if scaling.requires_grad:
            raise Unsupported("the adapter's scale is trained")
        scaling = float(scaling)
    return Adapter(name, a, b, magnitude, scaling, dropout, device, dtype)


def require_frozen(weight: Tensor, adapter: Adapter) -> None:
    """For a base weight that is not quantised."""
    if (
        type(weight) not in modes.PLAIN_TENSORS
        or weight.ndim < 2
        or (dtype := weight.dtype) not in FLOAT_DTYPES
    ):
        raise Unsupported(SHARDED)
    if weight.device != adapter.device:
        raise Unsupported(OFFLOADED)
    if weight.requires_grad:
        raise Unsupported("the base weight is trainable")
    if dtype is not adapter.dtype and dtype.itemsize >= adapter.dtype.itemsize:
        raise Unsupported("the adapter's dtype cannot hold the base's")
