"""Turning the fast path on and off in a PEFT model."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal

from peft.tuners.lora import Linear, LoraLayer
from torch import nn

from perf.dora.layer import Fused, FusedLinear


@dataclass
class FuseReport:
    """Which DoRA layers take the fast path, and why the others do not, as the model stood at `fuse`."""

    fused: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        by_reason = defaultdict(list)
        for name, reason in self.skipped.items():
            by_reason[reason].append(name)
        lines = [f"Fused {len(self.fused)} of {len(self.fused) + len(self.skipped)} DoRA layers."]
        for reason, names in by_reason.items():
            listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
            lines.append(f"On PEFT's own forward, because {reason}: {listed}.")
        return "\n".join(lines)


def dora_layers(model: nn.Module) -> dict[str, Any]:
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, LoraLayer) and len(module.lora_magnitude_vector) > 0
    }


def fuse(model: nn.Module, *, backend: Literal["auto", "torch"] = "auto") -> FuseReport:
    """Give the model's DoRA layers the fused forward, in place. Parameters and state dict stay as they are.

    Each layer decides anew on every call, so one that is skipped now takes the fast path once its reason is
    gone, and the reverse. `backend="torch"` rules out the Triton kernels and widened CPU products.
    """
    if backend not in ("auto", "torch"):
        raise ValueError(f"backend must be 'auto' or 'torch', not {backend!r}")
    layers = dora_layers(model)
    if not layers:
        raise ValueError("The model has no DoRA layer to fuse. Build it with LoraConfig(use_dora=True).")

    report = FuseReport()
    for name, layer in layers.items():
        if reason := _fuse_layer(layer, torch_only=backend == "torch"):
            report.skipped[name] = reason
        else:
            report.fused.append(name)
    return report


def _fuse_layer(layer: Any, torch_only: bool) -> str | None:
    if (fused_class := _fused_class(layer)) is None:
        return f"{type(layer).__name__} layers are not supported"
    if "forward" in vars(layer):
        return "another library has replaced the layer's forward"
    # Changing the class, unlike binding a method, survives deepcopy and pickling.
    layer.__class__ = fused_class
    vars(layer).update(torch_only=torch_only, last_backend=None)
    adapter = layer.fast_adapter()
    return adapter if isinstance(adapter, str) else None


def _fused_class(layer: nn.Module) -> type[Fused] | None:
    if isinstance(layer, Fused):
        return type(layer)
    if f"{type(layer).__module__}.{type(layer).__name__}" == "peft.tuners.lora.bnb.Linear4bit":
        from perf.dora.four_bit import FusedLinear4bit

        return FusedLinear4bit
    return FusedLinear if type(layer) is Linear else None


def unfuse(model: nn.Module) -> None:
    """Return every fused layer to stock PEFT."""
    for layer in model.modules():
        if isinstance(layer, Fused):
            del layer.torch_only, layer.last_backend
            layer.__class__ = layer.stock  # type: ignore[assignment]
