"""Convolutions get the fast, reusable norm. The rest is PyTorch's operations, as in PEFT."""

from typing import Any, ClassVar

from peft.tuners.lora import layer, variants
from torch import Tensor, nn

from perf.dora.layers.adapter import Adapter, Unsupported, adapter_of_modules, require_frozen
from perf.dora.layers.base import Rescaled
from perf.dora.ops.projections import Dtypes, Frozen


def _one_filter_a_row(weight: Tensor, _dtype: object) -> Tensor:
    return weight.flatten(1)


class FusedConv(Rescaled):
    variant: ClassVar[type]
    kind: ClassVar[type[nn.Module]]

    def own_adapter(self) -> Adapter:
        adapter, base = adapter_of_modules(self, self.variant, self.kind), self.base()
        if base.groups != 1:
            raise Unsupported("grouped convolutions are not supported")
        require_frozen(base.weight, adapter)
        return adapter

    def fast_forward(self, x: Tensor, adapter: Adapter, dtypes: Dtypes) -> Tensor:
        base, name = self.base(), adapter.name
        parts: Any = self._modules
        gain = self.gain(Frozen(base.weight, _one_filter_a_row), adapter, dtypes)
        y, dropped = base(x), x.to(dtypes.dropout)
        if adapter.dropout:
            dropped = parts["lora_dropout"][name](dropped)
        if adapter.dropout and self.fused_state.options.dropout == "peft":
            z = base._conv_forward(dropped, base.weight.to(dtypes.adapter), None)
        else:
            z = y if base.bias is None else y - base.bias.view_as(gain)
        low_rank = parts["lora_B"][name](parts["lora_A"][name](dropped))
        return (y + ((gain - 1) * z + (gain * adapter.scaling) * low_rank)).to(y.dtype)


class FusedConv1d(FusedConv, layer.Conv1d):
    stock, variant, kind = layer.Conv1d, variants.DoraConv1dVariant, nn.Conv1d


class FusedConv2d(FusedConv, layer.Conv2d):
    stock, variant, kind = layer.Conv2d, variants.DoraConv2dVariant, nn.Conv2d


class FusedConv3d(FusedConv, layer.Conv3d):
    stock, variant, kind = layer.Conv3d, variants.DoraConv3dVariant, nn.Conv3d
