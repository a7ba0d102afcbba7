"""Fused layers on a bitsandbytes NF4 or FP4 base. Imported only for a model that has one."""

from functools import partial
from typing import Any

import torch
from bitsandbytes import functional, nn
from peft.tuners.lora.bnb import Linear4bit

from perf.dora.function import Frozen
from perf.dora.layer import Dtypes, Fused
from perf.dora.support import Adapter


class FusedLinear4bit(Fused, Linear4bit):
    stock = Linear4bit

    @staticmethod
    def base_obstacle(base: Any, adapter: Adapter) -> str | None:
        if type(base) not in (nn.Linear4bit, nn.LinearNF4, nn.LinearFP4):
            return f"a base layer of type {type(base).__name__} is not supported"
        weight = base.weight
        if getattr(weight, "quant_state", None) is None or weight.device != adapter.a.device:
            return "the 4-bit weight is sharded, offloaded or not quantised yet"
        if 2 * weight.numel() * weight.element_size() < base.in_features * base.out_features:
            return "the 4-bit weight is sharded"
        return None

    def dtypes(
        self, x: torch.dtype, autocast: torch.dtype | None, base: Any, adapter: Adapter
    ) -> Dtypes | None:
        # With no compute dtype set, bitsandbytes follows its input.
        compute = base.compute_dtype or x
        stored = adapter.a.dtype
        wanted = autocast or stored
        products = torch.promote_types(compute, wanted)
        # PEFT casts the input and the output of these layers unless it sees CUDA's autocast.
        if not torch.is_autocast_enabled("cuda"):
            return Dtypes(compute, products, stored, x)
        output = torch.promote_types(torch.promote_types(x, wanted), adapter.magnitude.dtype)
        return Dtypes(compute, products, x, output)

    def frozen(self, base: Any) -> Frozen:
        if getattr(base.weight.quant_state, "packing_format_for_cpu", False):
            # Inference on some CPUs leaves a layout that dequantises wrongly. Saving undoes it.
            base.state_dict()
        return Frozen(
            base.weight.data, partial(functional.dequantize_4bit, quant_state=base.weight.quant_state)
        )
