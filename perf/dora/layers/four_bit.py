"""Fused layers on a bitsandbytes NF4 or FP4 base. Imported only for a model that has one."""

from copy import copy
from functools import partial
from typing import Any

import torch
from bitsandbytes import functional, matmul_4bit, nn
from peft.tuners.lora.bnb import Linear4bit
from torch import Tensor

from perf.cpu import cpu_emulates
from perf.dora.layers.adapter import FLOAT_DTYPES, Adapter, Unsupported
from perf.dora.layers.base import UNUSUAL_INPUT
from perf.dora.layers.linear import FusedProduct
from perf.dora.ops.backends import backend_for
from perf.dora.ops.projections import Dtypes, Frozen
from perf.dora.profiling import UNPACK_SPAN, span

# For more tokens than this, bitsandbytes 0.50 dequantises all but the smallest weights, on every GPU.
MAX_TOKENS_OF_ITS_KERNELS = 512


class FusedLinear4bit(FusedProduct, Linear4bit):
    stock = Linear4bit

    def require_supported(self, base: Any, adapter: Adapter) -> None:
        if type(base) not in (nn.Linear4bit, nn.LinearNF4, nn.LinearFP4):
            raise Unsupported(f"a base layer of type {type(base).__name__} is not supported")
        weight = base.weight
        if getattr(weight, "quant_state", None) is None or weight.device != adapter.device:
            raise Unsupported("the 4-bit weight is sharded, offloaded or not quantised yet")
        if 2 * weight.nbytes < base.in_features * base.out_features:
            raise Unsupported("the 4-bit weight is sharded")

    def dtypes(self, given: torch.dtype, autocast: torch.dtype | None, adapter: Adapter) -> Dtypes:
        if given not in FLOAT_DTYPES:
            raise Unsupported(UNUSUAL_INPUT)
        # Autocast overrides bitsandbytes' compute dtype. With neither, bitsandbytes follows its input.
        compute = autocast or self.base().compute_dtype or given
        products = autocast or torch.promote_types(compute, adapter.dtype)
        # PEFT casts the input and the output of these layers unless it sees CUDA's autocast.
        if not torch.is_autocast_enabled("cuda"):
            return Dtypes(compute, products, adapter.dtype if self.cast_input_dtype_enabled else given, given)
        # As in its LoRA. In its DoRA the magnitude widens the output to fp32, and with it all that follows.
        return Dtypes(compute, products, given, torch.promote_types(given, products))

    def frozen(self) -> Frozen:
        base, torch_only = self.base(), self.fused_state.options.backend == "torch"
        return Frozen(base.weight, partial(_dequantised, base, torch_only), partial(_product, base))


def _quant_state(base: Any, weight: Any) -> Any:
    if getattr(weight.quant_state, "packing_format_for_cpu", False):
        # Inference on some CPUs leaves a layout that dequantises wrongly. Saving undoes it.
        base.state_dict()
    return weight.quant_state


def _dequantised(base: Any, torch_only: bool, weight: Tensor, dtype: torch.dtype) -> Tensor:
    state, packed = _quant_state(base, weight), weight.data
    if state.dtype is torch.float32 and dtype.itemsize == 2 and not packed.is_cpu:
        # A model that was loaded in fp32, as TRL's is. A GPU's kernel rounds as a cast would.
        state = copy(state)
        state.dtype = dtype
    if state.quant_type == "nf4" and packed.dtype is torch.uint8 and not torch.compiler.is_compiling():
        with span(UNPACK_SPAN):
            backend = backend_for(torch_only, packed.device, dtype, dtype)
            if (unpacked := backend.unpack_nf4(packed, state, state.dtype)) is not None:
                return unpacked
    return functional.dequantize_4bit(packed, state)


def _product(base: Any, x: Tensor, weight: Tensor) -> Tensor | None:
    # A CPU dequantises either way, and where it emulates the dtype our own product is the faster one.
    if x.shape[0] > MAX_TOKENS_OF_ITS_KERNELS or (x.is_cpu and cpu_emulates(x.dtype)):
        return None
    state = _quant_state(base, weight)
    return matmul_4bit(x, weight.data.t(), state)  # transposed, as releases before 0.50 require
