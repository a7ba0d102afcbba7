"""The class that a fused PEFT layer takes on.

The whole forward is replaced, because PEFT's variant hook runs after the base product, too late to
accumulate into it. Merging, saving and every other method remain PEFT's.
"""

from typing import Any, ClassVar, NamedTuple

import torch
from peft.tuners.lora import Linear
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from perf.dora import function, support
from perf.dora.backends import TORCH, best_backend
from perf.dora.function import Frozen, FusedDora, LayerCall, cast
from perf.dora.norm import prepare
from perf.dora.reuse import reused
from perf.dora.support import Adapter, parameter
from perf.dora.traced import traced_dora

MAX_DECODED_TOKENS = 7


class Dtypes(NamedTuple):
    """What PEFT would use for the base's products, the adapter's, the dropout's input and the output."""

    base: torch.dtype
    adapter: torch.dtype
    dropout: torch.dtype
    output: torch.dtype


class Fused(nn.Module):
    """Goes in front of a PEFT layer class, `stock`. Subclasses know one kind of base layer."""

    stock: ClassVar[type[nn.Module]]
    torch_only: bool
    # "peft" or a back end's name: what the latest call outside torch.compile really ran on.
    last_backend: str | None

    @staticmethod
    def base_obstacle(base: Any, adapter: Adapter) -> str | None:
        raise NotImplementedError

    def dtypes(
        self, x: torch.dtype, autocast: torch.dtype | None, base: Any, adapter: Adapter
    ) -> Dtypes | None:
        """None for an input that PEFT would reject."""
        raise NotImplementedError

    def frozen(self, base: Any) -> Frozen:
        raise NotImplementedError

    def fast_adapter(self) -> Adapter | str:
        """The adapter that the fast path would apply now, or why PEFT's own forward must run."""
        adapter = support.sole_adapter(self)
        return (
            adapter
            if isinstance(adapter, str)
            else self.base_obstacle(self._modules["base_layer"], adapter) or adapter
        )

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        adapter, base = self.fast_adapter(), self._modules["base_layer"]
        # PEFT also gets the inputs that are wrong, so that it raises its usual errors.
        if args or kwargs or isinstance(adapter, str) or not support.fits(x, adapter):
            return self._stock_forward(x, *args, **kwargs)
        kind = x.device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        if (dtypes := self.dtypes(x.dtype, autocast, base, adapter)) is None:
            return self._stock_forward(x)

        dropped = None
        if adapter.dropout is not None:
            # PEFT's own module on PEFT's dtype, so that a seed drops the same inputs.
            dropped = adapter.dropout(x.to(dtypes.dropout)).to(dtypes.adapter)
        if autocast is None or autocast == dtypes.base == dtypes.adapter:  # it has nothing left to cast
            return self._apply_adapter(cast(x, dtypes.base), dropped, base, adapter, dtypes)
        with torch.autocast(kind, enabled=False):
            return self._apply_adapter(cast(x, dtypes.base), dropped, base, adapter, dtypes)

    def _stock_forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if not torch.compiler.is_compiling():
            self.last_backend = "peft"
        return super().forward(*args, **kwargs)

    def _apply_adapter(
        self, x: Tensor, dropped: Tensor | None, base: Any, adapter: Adapter, dtypes: Dtypes
    ) -> Tensor:
        name, a, b, magnitude, scaling, _ = adapter
        frozen, bias = self.frozen(base), parameter(base, "bias")
        if torch.compiler.is_compiling():
            a, b = a.to(dtypes.adapter), b.to(dtypes.adapter)
            return traced_dora(x, dropped, bias, a, b, magnitude, frozen, scaling).to(dtypes.output)

        backend = TORCH if self.torch_only else best_backend(x.device, dtypes.base, dtypes.adapter)
        vars(self)["last_backend"] = backend.name  # a module's setattr costs as much as a small product
        weight = cast(frozen.dense(), dtypes.base)
        # Tensors made in inference mode cannot be saved for a backward pass.
        key = (name, scaling, x.device, dtypes, torch.is_inference_mode_enabled())
        prepared = reused(
            self, key, lambda: prepare(backend, weight, a, b, magnitude, scaling, dtypes.adapter)
        )
        call = LayerCall(backend, frozen, weight, prepared, scaling, dtypes.output)
        if torch.is_grad_enabled():
            return FusedDora.apply(x, dropped, bias, a, b, magnitude, call)
        if not self.training and x.numel() <= MAX_DECODED_TOKENS * x.shape[-1]:
            return function.decode(x, bias, call)
        return function.forward(x, dropped, bias, call, keep_z=False)[0]


class FusedLinear(Fused, Linear):
    stock = Linear

    @staticmethod
    def base_obstacle(base: Any, adapter: Adapter) -> str | None:
        if type(base) not in (nn.Linear, Conv1D):
            return f"a base layer of type {type(base).__name__} is not supported"
        weight = parameter(base, "weight")
        if reason := support.weight_obstacle(weight, adapter.a.device):
            return reason
        if weight.requires_grad:
            return "the base weight is trainable"
        if weight.dtype != adapter.a.dtype and weight.dtype.itemsize >= adapter.a.dtype.itemsize:
            return "the adapter's dtype cannot hold the base's"
        return None

    def dtypes(
        self, x: torch.dtype, autocast: torch.dtype | None, base: Any, adapter: Adapter
    ) -> Dtypes | None:
        stored = adapter.a.dtype
        if autocast is None:
            return Dtypes(x, stored, stored, x) if x == parameter(base, "weight").dtype else None
        if torch.float64 in (x, stored):  # autocast leaves these alone
            return None
        return Dtypes(autocast, autocast, stored if self.cast_input_dtype_enabled else x, autocast)

    def frozen(self, base: Any) -> Frozen:
        weight = parameter(base, "weight")
        return Frozen(weight.T if self.fan_in_fan_out else weight)
