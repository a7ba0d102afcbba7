"""Fused linear layers. One runs as a unit of its own, unless its block runs it together with others."""

from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear
from peft.tuners.lora.variants import DoraLinearVariant
from torch import Tensor, nn
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from perf.dora.layers import plan
from perf.dora.layers.adapter import Adapter, Unsupported, adapter_of_modules, require_frozen
from perf.dora.layers.base import Fused, autocast_dtype
from perf.dora.ops.projections import Frozen, transposed
from perf.dora.ops.reference import gained_linear


class FusedProduct(Fused):
    """Subclasses know how one kind of base layer stores its weight."""

    # For as long as its block's forward runs: see blocks/shared_input.py.
    together: Any = None

    def require_supported(self, base: Any, adapter: Adapter) -> None:
        raise NotImplementedError

    def frozen(self) -> Frozen:
        raise NotImplementedError

    def fast_adapter(self) -> Adapter:
        adapter = adapter_of_modules(self, DoraLinearVariant, nn.Linear)
        self.require_supported(self.base(), adapter)
        return adapter

    def fast_output(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return self._in_plain_operations(x)
        if (together := self.together) and (y := together.output(self, x)) is not None:
            return y
        return plan.run(self.fused_state, [self], x)[0]

    def _in_plain_operations(self, x: Tensor) -> Tensor:
        """With the fast, reusable norm. The compiler fuses the rest as well as our kernels would."""
        if (adapter := self.adapter_for(x)).magnitude is None:
            raise Unsupported("the compiler fuses plain LoRA by itself")
        dtypes, frozen = self.dtypes(x.dtype, autocast_dtype(x), adapter), self.frozen()
        dense = partial(frozen.dense, dtypes.base)
        # Dequantised again for the backward pass, or every such weight would stay alive until then.
        weight = dense() if frozen.multiply is None else checkpoint(dense, use_reentrant=False)
        dropped = dropout(x.to(dtypes.dropout), adapter.dropout) if adapter.dropout else None
        a, b = adapter.a.to(dtypes.adapter), adapter.b.to(dtypes.adapter)
        gain, formula = self.gain(frozen, adapter, dtypes), self.fused_state.options.dropout
        y = gained_linear(x, weight, self.base().bias, a, b, gain, adapter.scaling, dropped, formula)
        return y.to(dtypes.output)


class FusedLinear(FusedProduct, Linear):
    stock = Linear

    def require_supported(self, base: Any, adapter: Adapter) -> None:
        if type(base) not in (nn.Linear, Conv1D):
            raise Unsupported(f"a base layer of type {type(base).__name__} is not supported")
        require_frozen(base.weight, adapter)

    def frozen(self) -> Frozen:
        # GPT-2's Conv1D stores its weight transposed.
        return Frozen(self.base().weight, transposed if self.fan_in_fan_out else None)
