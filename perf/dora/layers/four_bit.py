"""Fused layers on a bitsandbytes NF4 or FP4 base. Imported only for a model that has one."""

from typing import Any

import torch
from bitsandbytes import functional, matmul_4bit, nn
from peft.tuners.lora.bnb import Linear4bit
from torch import Tensor

from perf.dora.layers.adapter import Adapter, Unsupported, parameter
from perf.dora.layers.base import Dtypes
from perf.dora.layers.linear import FusedProduct
from perf.dora.ops.linear import Frozen


class FusedLinear4bit(FusedProduct, Linear4bit):
    stock = Linear4bit

    def require_supported(self, base: Any, adapter: Adapter) -> None:
        if type(base) not in (nn.Linear4bit, nn.LinearNF4, nn.LinearFP4):
            raise Unsupported(f"a base layer of type {type(base).__name__} is not supported")
        weight = parameter(base, "weight")
        if getattr(weight, "quant_state", None) is None or weight.device != adapter.device:
            raise Unsupported("the 4-bit weight is sharded, offloaded or not quantised yet")
        if 2 * weight.nbytes < base.in_features * base.out_features:
            raise Unsupported("the 4-bit weight is sharded")

    def product_dtypes(self, x: Tensor, autocast: torch.dtype | None, adapter: Adapter) -> Dtypes:
        given, stored = x.dtype, adapter.dtype
        # Autocast overrides bitsandbytes' compute dtype. With neither, bitsandbytes follows its input.
        compute = autocast or self.base().compute_dtype or given
        products = autocast or torch.promote_types(compute, stored)
        # PEFT casts the input and the output of these layers unless it sees CUDA's autocast.
        if not torch.is_autocast_enabled("cuda"):
            return Dtypes(compute, products, stored if self.cast_input_dtype_enabled else given, given)
        output = torch.promote_types(torch.promote_types(given, products), adapter.magnitude.dtype)
        return Dtypes(compute, products, given, output)

    def frozen(self, base: Any) -> Frozen:
        weight = parameter(base, "weight")
        if getattr(weight.quant_state, "packing_format_for_cpu", False):
            # Inference on some CPUs leaves a layout that dequantises wrongly. Saving undoes it.
            base.state_dict()
        state = weight.quant_state
        return Frozen(
            weight,
            unpack=lambda packed: functional.dequantize_4bit(packed.data, state),
            multiply=lambda x: matmul_4bit(x, weight.data, state),
        )
