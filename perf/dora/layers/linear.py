"""Fused linear layers: one autograd function for the whole layer."""

from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear
from peft.tuners.lora.variants import DoraLinearVariant
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from perf.dora.layers.adapter import (
    FLOAT_DTYPES,
    Adapter,
    Unsupported,
    adapter_of_modules,
    parameter,
    require_frozen,
)
from perf.dora.layers.base import UNUSUAL_INPUT, Dtypes, Fused
from perf.dora.layers.decoding import Decision
from perf.dora.ops import compiled, dropout, linear
from perf.dora.ops.dropout import Dropout
from perf.dora.ops.linear import Frozen, FusedDora, LayerCall
from perf.dora.ops.norm import Prepared
from perf.dora.ops.torch_backend import TorchBackend, cast

MAX_DECODED_TOKENS = 7


class FusedProduct(Fused):
    """Subclasses know how one kind of base layer stores its weight."""

    def require_supported(self, base: Any, adapter: Adapter) -> None:
        raise NotImplementedError

    def frozen(self, base: Any) -> Frozen:
        raise NotImplementedError

    def product_dtypes(self, x: Tensor, autocast: torch.dtype | None, adapter: Adapter) -> Dtypes:
        return super().dtypes(x, autocast, adapter)

    def fast_adapter(self) -> Adapter:
        adapter = adapter_of_modules(self, DoraLinearVariant, nn.Linear)
        self.require_supported(self.base(), adapter)
        return adapter

    def dtypes(self, x: Tensor, autocast: torch.dtype | None, adapter: Adapter) -> Dtypes:
        if not (shape := x.shape) or shape[-1] != adapter.a.shape[1] or x.dtype not in FLOAT_DTYPES:
            raise Unsupported(UNUSUAL_INPUT)
        return self.product_dtypes(x, autocast, adapter)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not (torch.is_grad_enabled() or torch.compiler.is_compiling() or args or kwargs):
            state = self.fused_state
            decision = (window := state.open_window()) and window.decisions.get(state)
            if decision and decision.holds_for(self, x):
                state.last_backend = decision.backend
                return self._decode(x, decision.prepared, decision.dtypes)
        return super().forward(x, *args, **kwargs)

    def _decode(self, x: Tensor, prepared: Prepared, dtypes: Dtypes) -> Tensor:
        base = self.base()
        y = linear.decode(cast(x, dtypes.base), self.frozen(base), parameter(base, "bias"), prepared)
        return cast(y, dtypes.output)

    def fast_forward(self, x: Tensor, adapter: Adapter, dtypes: Dtypes) -> Tensor:
        base = self.base()
        frozen, bias = self.frozen(base), parameter(base, "bias")
        if torch.compiler.is_compiling():
            return self._compiled_forward(x, frozen, bias, adapter, dtypes)

        needs_graph, backend = torch.is_grad_enabled(), self.chosen_backend(adapter.device, dtypes)
        if not (needs_graph or self.training) and x.numel() <= MAX_DECODED_TOKENS * x.shape[-1]:
            prepared = self.prepared(backend, None, frozen, adapter, dtypes)
            if window := self.fused_state.open_window():
                decision = Decision(self, adapter.name, x, prepared, dtypes, backend.name)
                window.decisions[self.fused_state] = decision if decision.can_be_checked else None
            return self._decode(x, prepared, dtypes)

        weight = frozen.dense(dtypes.base)
        prepared = self.prepared(backend, weight, frozen, adapter, dtypes)
        drawn, x = self._draw(backend, x, adapter, dtypes), cast(x, dtypes.base)
        call = LayerCall(
            backend, prepared.a, prepared.b, prepared.gain, adapter.scaling, drawn, dtypes.output
        )
        if needs_graph:
            trained = adapter.a, adapter.b, adapter.magnitude
            return FusedDora.apply(x, bias, *trained, call, frozen, weight, prepared.norms)
        return linear.forward(x, weight, bias, call, keep_z=False)[0]

    def _draw(
        self, backend: TorchBackend | None, x: Tensor, adapter: Adapter, dtypes: Dtypes
    ) -> Dropout | None:
        if not adapter.dropout:
            return None
        return dropout.draw(backend, x, adapter.dropout, self.fused_state.options.dropout, dtypes.dropout)

    def _compiled_forward(
        self, x: Tensor, frozen: Frozen, bias: Tensor | None, adapter: Adapter, dtypes: Dtypes
    ) -> Tensor:
        dense = partial(frozen.dense, dtypes.base)
        # Dequantised again for the backward pass, or every such weight would stay alive until then.
        weight = checkpoint(dense, use_reentrant=False) if frozen.multiply else dense()
        gain = adapter.magnitude / self.compiled_norms(weight, frozen, adapter, dtypes)
        a, b = adapter.a.to(dtypes.adapter), adapter.b.to(dtypes.adapter)
        mask, p, formula = self._draw(None, x, adapter, dtypes) or (None, 0.0, "")
        settings = adapter.scaling, p, formula, dtypes.output, self.fused_state.options.backend == "torch"
        return compiled.linear(x.to(dtypes.base), weight, bias, a, b, gain, mask, *settings)[0]


class FusedLinear(FusedProduct, Linear):
    stock = Linear

    def require_supported(self, base: Any, adapter: Adapter) -> None:
        if type(base) not in (nn.Linear, Conv1D):
            raise Unsupported(f"a base layer of type {type(base).__name__} is not supported")
        require_frozen(parameter(base, "weight"), adapter)

    def frozen(self, base: Any) -> Frozen:
        # GPT-2's Conv1D stores its weight transposed.
        return Frozen(parameter(base, "weight"), torch.t if self.fan_in_fan_out else None)
