"""NF4 bases, as transformers makes them by default: blocks of 64 weights, whose scales stay in fp32."""

from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D


def is_quantized(module: nn.Module) -> bool:
    """By name, since bitsandbytes may not be installed."""
    return type(module).__name__ == "Linear4bit"


def quantized(linear: Any) -> Any:
    from bitsandbytes.nn import Linear4bit, Params4bit

    weight = linear.weight.data.T.contiguous() if isinstance(linear, Conv1D) else linear.weight.data
    options = {"quant_type": "nf4", "compress_statistics": False}
    layer = Linear4bit(*weight.shape[::-1], bias=False, device="meta", **options)
    # Moving it to a device, even its own, is what quantizes it.
    layer.weight = Params4bit(weight, requires_grad=False, module=layer, **options).to(weight.device)
    layer.bias = linear.bias
    compute_in(layer, weight.dtype)
    return layer


def loading_options(config: Any, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """For `from_pretrained`. Weights that are stored in NF4 bring their own settings."""
    options: dict[str, Any] = {"device_map": {"": device}}
    if not getattr(config, "quantization_config", None):
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    return options


def compute_in(layer: Any, dtype: torch.dtype) -> None:
    layer.compute_dtype, layer.compute_type_is_set = dtype, True
    # Inference on a CPU with native bf16 would repack the weight, which then dequantizes wrongly for DoRA.
    layer.support_avx512bf16_for_cpu = False
