"""Fused linear layers. One runs as a unit of its own, unless its block runs it together with others."""

from typing import Any

from peft.tuners.lora import Linear
from peft.tuners.lora.variants import DoraLinearVariant
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from perf.dora.layers import plan
from perf.dora.layers.adapter import Adapter, Unsupported, adapter_of_modules, require_frozen
from perf.dora.layers.base import Fused
from perf.dora.ops.projections import Frozen, transposed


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
        if (together := self.together) and (y := together.output(self, x)) is not None:
            return y
        return plan.run(self.fused_state, [self], x)[0]


class FusedLinear(FusedProduct, Linear):
    stock = Linear

    def require_supported(self, base: Any, adapter: Adapter) -> None:
        if type(base) not in (nn.Linear, Conv1D):
            raise Unsupported(f"a base layer of type {type(base).__name__} is not supported")
        require_frozen(base.weight, adapter)

    def frozen(self) -> Frozen:
        # GPT-2's Conv1D stores its weight transposed.
        return Frozen(self.base().weight, transposed if self.fan_in_fan_out else None)
