"""The class that a fused PEFT layer takes on.

The whole forward is replaced, because PEFT's variant hook runs after the base product, too late to
accumulate into it. Merging, saving and every other method remain PEFT's.
"""

from typing import Any

import torch
from peft.tuners.lora import Linear
from torch import Tensor

from perf.dora import support
from perf.dora.backends import TORCH, best_backend
from perf.dora.function import FusedDora, infer
from perf.dora.norm import prepare
from perf.dora.reuse import reused


class FusedLinear(Linear):
    torch_only: bool
    # "peft" or a back end's name: what the latest call really ran on.
    last_backend: str | None

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # PEFT also gets the inputs that are wrong, so that it raises its usual errors.
        if args or kwargs or support.obstacle(self) or (dtypes := _product_dtypes(self, x)) is None:
            self.last_backend = "peft"
            return super().forward(x, *args, **kwargs)
        with torch.autocast(x.device.type, enabled=False):
            return _fused_forward(self, x, *dtypes)


def _product_dtypes(layer: Any, x: Tensor) -> tuple[torch.dtype, torch.dtype] | None:
    """The dtypes in which PEFT would run the base's and the adapter's products, or None for an odd input."""
    weight = support.base_weight(layer)
    if type(x) not in (Tensor, torch.nn.Parameter) or x.is_nested or x.layout != torch.strided:
        return None
    if x.device != weight.device or x.shape[-1:] != weight.shape[1:] or x.numel() == 0:
        return None
    adapter = layer.lora_A[support.active_adapters(layer)[0]].weight.dtype
    if not torch.is_autocast_enabled(x.device.type):
        return (weight.dtype, adapter) if x.dtype == weight.dtype else None
    if not x.is_floating_point() or torch.float64 in (x.dtype, adapter):  # autocast leaves these alone
        return None
    return (torch.get_autocast_dtype(x.device.type),) * 2


def _fused_forward(layer: Any, x: Tensor, base_dtype: torch.dtype, adapter_dtype: torch.dtype) -> Tensor:
    name = support.active_adapters(layer)[0]
    a, b = layer.lora_A[name].weight, layer.lora_B[name].weight
    magnitude, scaling = layer.lora_magnitude_vector[name].weight, layer.scaling[name]
    weight, bias = support.base_weight(layer), layer.base_layer.bias
    backend = TORCH if layer.torch_only else best_backend(x.device, base_dtype, adapter_dtype)
    layer.last_backend = backend.name

    x, base_weight = x.to(base_dtype), weight.to(base_dtype)
    # Tensors made in inference mode cannot be saved for a backward pass.
    key = (name, scaling, x.device, base_dtype, adapter_dtype, torch.is_inference_mode_enabled())
    prepared = reused(
        layer, key, lambda: prepare(backend, base_weight, a, b, magnitude, scaling, adapter_dtype)
    )
    if not torch.is_grad_enabled():
        return infer(backend, x, base_weight, bias, prepared, scaling)
    return FusedDora.apply(x, bias, a, b, magnitude, weight, base_weight, prepared, scaling, backend)
