"""Which layers take the fast path, and why the others do not: foreseen by `fuse`, or seen afterwards."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from peft.tuners.lora import LoraLayer
from torch import nn

from perf.dora.layers import fused_class
from perf.dora.layers.adapter import SHARDED, Unsupported
from perf.dora.layers.base import Fused
from perf.dora.layers.embedding import FusedEmbedding
from perf.dora.layers.hooks import is_forward_replaced

DROPOUT_NOTES = {
    "peft": "Dropout follows PEFT's formula and random stream, which doubles the large matrix products. "
    'dropout="adapter" is faster: it drops only the adapter\'s inputs, as torchtune and axolotl do. That is '
    "the same in expectation and in eval mode, but a seed no longer gives PEFT's losses step by step.",
    "adapter": "Dropout acts only on the adapter's inputs: PEFT's formula in expectation, with other masks.",
}
NEVER_CALLED = "no call has reached it: it is unused so far, or another library's kernel reads its weights"


@dataclass
class FuseReport:
    """Which DoRA layers take the fast path, and why the others do not, as the model stood at `fuse`."""

    fused: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    dropout: str | None = None  # the formula, if a fused layer has dropout

    def __str__(self) -> str:
        return "\n".join([*self._lines(), *([DROPOUT_NOTES[self.dropout]] if self.dropout else [])])

    def _lines(self) -> list[str]:
        return [f"Fused {self._share()}.", *_by_reason("On PEFT's own forward", self.skipped)]

    def _share(self) -> str:
        return f"{len(self.fused)} of {len(self.fused) + len(self.skipped)} DoRA layers"


@dataclass
class RunReport(FuseReport):
    """What ran since the layers were fused. `fused` are those that took the fast path at least once."""

    backends: dict[str, str] = field(default_factory=dict)
    sometimes_skipped: dict[str, str] = field(default_factory=dict)

    def _lines(self) -> list[str]:
        counts = ", ".join(f"{count} on {name}" for name, count in Counter(self.backends.values()).items())
        return [
            f"{self._share()} ran fused{counts and ': '}{counts}.",
            *_by_reason("Did not run fused", self.skipped),
            *_by_reason("On PEFT's own forward in some calls", self.sometimes_skipped),
        ]


def _by_reason(lead: str, reasons: dict[str, str]) -> list[str]:
    groups = defaultdict(list)
    for name, reason in reasons.items():
        groups[reason].append(name)
    return [
        f"{lead}, because {reason}: {', '.join(names[:3])}"
        + (f" and {len(names) - 3} more." if len(names) > 3 else ".")
        for reason, names in groups.items()
    ]


def dora_layers(model: nn.Module) -> dict[str, Any]:
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, LoraLayer) and len(module.lora_magnitude_vector) > 0
    }


def outlook(model: nn.Module) -> FuseReport:
    """What the next call would do."""
    # FSDP2 gives a module this method, and gathers its weights for as long as it runs.
    gathered = {inner for outer in model.modules() if hasattr(outer, "unshard") for inner in outer.modules()}
    report, layers = FuseReport(), dora_layers(model)
    for name, layer in layers.items():
        reason = _obstacle(layer)
        if reason is None or (reason == SHARDED and layer in gathered):
            report.fused.append(name)
        else:
            report.skipped[name] = reason
    report.dropout = _formula([layers[name] for name in report.fused])
    return report


def what_ran(model: nn.Module) -> RunReport:
    """Which DoRA layers have really taken the fast path, on which back end, and why the others have not."""
    report, layers, foreseen = RunReport(), dora_layers(model), outlook(model)
    for name, layer in layers.items():
        state = layer.fused_state if isinstance(layer, Fused) else None
        obstacles = " or ".join(sorted(state.obstacles)) if state else ""
        if state and state.backends:
            report.fused.append(name)
            report.backends[name] = " and ".join(sorted(state.backends))
            if obstacles:
                report.sometimes_skipped[name] = obstacles
        else:  # under torch.compile, a call of PEFT's forward leaves no record
            report.skipped[name] = obstacles or foreseen.skipped.get(name, NEVER_CALLED)
    report.dropout = _formula([layers[name] for name in report.fused])
    return report


def _obstacle(layer: nn.Module) -> str | None:
    if not isinstance(layer, Fused):
        unsupported = f"{type(layer).__name__} layers are not supported"
        return "fuse has not been called on it" if fused_class(layer) else unsupported
    if is_forward_replaced(layer):
        return "another library has replaced the layer's forward"
    try:
        layer.fast_adapter()
    except Unsupported as obstacle:
        return str(obstacle)
    return None


def _formula(layers: list[Any]) -> str | None:
    """Whatever the mode: a model is often still in eval mode when it is fused."""
    for layer in layers:
        dropouts = [layer.lora_dropout[name] for name in layer.active_adapters if name in layer.lora_dropout]
        if not isinstance(layer, FusedEmbedding) and any(getattr(each, "p", 0) for each in dropouts):
            return layer.fused_state.options.dropout
    return None
