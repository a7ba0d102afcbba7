"""Which layers and blocks take the fast path, and why the others do not."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from peft.tuners.lora import LoraLayer
from torch import nn

from perf.dora.blocks.fused import FusedBlock, is_candidate, traced
from perf.dora.hooks import REPLACED, is_forward_replaced
from perf.dora.layers import fused_class, plan
from perf.dora.layers.adapter import DISABLED, SHARDED, Unsupported
from perf.dora.layers.base import Fused
from perf.dora.layers.embedding import FusedEmbedding
from perf.dora.passes.owners import stacks_in
from perf.dora.passes.stack import Stack

DORA, LORA = "DoRA", "LoRA"
DORA_NOTES = {
    "peft": "Dropout follows PEFT's formula and random stream, which doubles the large matrix products. "
    'dropout="adapter" is faster: it drops only the adapter\'s inputs, as torchtune and axolotl do. That is '
    "the same in expectation and in eval mode, but a seed no longer gives PEFT's losses step by step.",
    "adapter": "Dropout acts only on the adapter's inputs: PEFT's formula in expectation, with other masks.",
}
LORA_NOTES = {
    "peft": 'Dropout follows PEFT\'s random stream. dropout="adapter" is faster: it draws cheaper masks, '
    "but a seed no longer gives PEFT's losses step by step.",
    "adapter": "Dropout follows PEFT's formula, with other masks.",
}
NEVER_CALLED = (
    "no call has reached it: it is unused so far, left to torch.compile, or another library's kernel reads "
    "its weights"
)


@dataclass
class FuseReport:
    """Which layers and blocks `fuse` expects to run fused, and why not the others."""

    fused: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    dropout: str | None = None  # the formula, if a fused layer has dropout
    blocks: list[str] = field(default_factory=list)
    skipped_blocks: dict[str, str] = field(default_factory=dict)  # their layers run one by one
    method: str = DORA

    def __str__(self) -> str:
        notes = DORA_NOTES if self.method == DORA else LORA_NOTES
        return "\n".join([*self._lines(), notes[self.dropout]] if self.dropout else self._lines())

    def _lines(self) -> list[str]:
        return [
            f"Fused {self._layer_share()}.",
            *_by_reason("On PEFT's own forward", self.skipped),
            *self._block_lines("Fused {} whole."),
        ]

    def _layer_share(self) -> str:
        return f"{len(self.fused)} of {len(self.fused) + len(self.skipped)} {self.method} layers"

    def _block_lines(self, sentence: str) -> list[str]:
        if not (total := len(self.blocks) + len(self.skipped_blocks)):
            return []
        share = f"{len(self.blocks)} of {total} MLP and attention blocks"
        return [sentence.format(share), *_by_reason("Layer by layer", self.skipped_blocks)]


@dataclass
class RunReport(FuseReport):
    """What has run since `fuse`. `fused` and `blocks` are those that took the fast path at least once."""

    backends: dict[str, str] = field(default_factory=dict)
    sometimes_skipped: dict[str, str] = field(default_factory=dict)
    sometimes_skipped_blocks: dict[str, str] = field(default_factory=dict)
    padding_skipped: float = 0.0  # the share of all positions in training passes
    computed_in_full: dict[str, int] = field(default_factory=dict)  # micro-batches, by the reason
    will_skip_padding: bool = False
    recomputed: float | None = None  # under recompute="auto", the share of the checkpoints that were taken
    why_recomputed: str = ""

    def _lines(self) -> list[str]:
        counts = ", ".join(f"{count} on {name}" for name, count in Counter(self.backends.values()).items())
        return [
            f"{self._layer_share()} ran fused{counts and ': '}{counts}.",
            *_by_reason("Did not run fused", self.skipped),
            *_by_reason("On PEFT's own forward in some calls", self.sometimes_skipped),
            *self._block_lines("{} ran fused whole."),
            *_by_reason("Layer by layer in some calls", self.sometimes_skipped_blocks),
            *self.work_left_out(),
        ]

    def work_left_out(self) -> list[str]:
        lines = []
        if self.padding_skipped:
            lines.append(f"Padding was skipped: {self.padding_skipped:.0%} of all positions.")
        elif self.will_skip_padding:
            lines.append("Padding does not matter to the loss, and is skipped from here on.")
        for reason, count in self.computed_in_full.items():
            batches = f"{count:,} micro-batch{'es' if count > 1 else ''}"
            lines.append(f"Every position was computed in {batches}, {reason}.")
        if self.why_recomputed:
            lines.append(f"Every checkpointed layer is recomputed, because {self.why_recomputed}.")
        elif self.recomputed is not None:
            share = f"{self.recomputed:.0%} of the checkpointed layers"
            lines.append(f"So far {share} were recomputed. The first pass always recomputes all.")
        return lines


def _by_reason(lead: str, reasons: dict[str, str]) -> list[str]:
    groups = defaultdict(list)
    for name, reason in reasons.items():
        groups[reason].append(name)
    return [
        f"{lead}, because {reason}: {', '.join(names[:3])}"
        + (f" and {len(names) - 3} more." if len(names) > 3 else ".")
        for reason, names in groups.items()
    ]


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, LoraLayer) and (module.lora_A or module.lora_embedding_A)
    }


def _blocks(model: nn.Module) -> dict[str, Any]:
    """None where blocks were not asked for."""
    states = (layer.fused_state for layer in model.modules() if isinstance(layer, Fused))
    if not any(state.options.blocks for state in states):
        return {}
    return {name: module for name, module in model.named_modules() if is_candidate(module)}


def foresee(model: nn.Module) -> FuseReport:
    """What the next call would do."""
    # FSDP2 gives a module this method, and gathers its weights for as long as it runs.
    gathered = {inner for outer in model.modules() if hasattr(outer, "unshard") for inner in outer.modules()}

    def sorted_out(
        modules: dict[str, Any], obstacle: Callable[[Any], None]
    ) -> tuple[list[str], dict[str, str]]:
        reasons = {}
        for name, module in modules.items():
            try:
                obstacle(module)
            except Unsupported as reason:
                if not (str(reason) == SHARDED and module in gathered):
                    reasons[name] = str(reason)
        return [name for name in modules if name not in reasons], reasons

    layers = adapted_layers(model)
    fused, skipped = sorted_out(layers, _require_fast_layer)
    method = DORA if any(layer.lora_magnitude_vector for layer in layers.values()) else LORA
    formula = _formula([layers[name] for name in fused])
    return FuseReport(fused, skipped, formula, *sorted_out(_blocks(model), _require_fast_block), method)


def what_ran(model: nn.Module) -> RunReport:
    """Which layers and blocks have really taken the fast path, on which back end, and why not the others."""
    layers, foreseen = adapted_layers(model), foresee(model)
    report = RunReport(method=foreseen.method)
    for modules, expected, fused, skipped, sometimes in (
        (layers, foreseen.skipped, report.fused, report.skipped, report.sometimes_skipped),
        (
            _blocks(model),
            foreseen.skipped_blocks,
            report.blocks,
            report.skipped_blocks,
            report.sometimes_skipped_blocks,
        ),
    ):
        for name, module in modules.items():
            state = vars(module).get("fused_state")
            obstacles = state.obstacles if state else set()
            if state and state.backends:
                fused.append(name)
                # A pass without the adapters, such as DPO's reference, has nothing to fuse.
                if faults := obstacles - {DISABLED}:
                    sometimes[name] = " or ".join(sorted(faults))
            else:  # under torch.compile, a call of PEFT's forward leaves no record
                skipped[name] = " or ".join(sorted(obstacles)) or expected.get(name, NEVER_CALLED)
    report.backends = {name: " and ".join(sorted(layers[name].fused_state.backends)) for name in report.fused}
    report.dropout = _formula([layers[name] for name in report.fused])
    _add_work_left_out(report, stacks_in(model))
    return report


def _add_work_left_out(report: RunReport, stacks: list[Stack]) -> None:
    watches = [stack.watch for stack in stacks if stack.watch and stack.watch.positions]
    if watches:
        report.padding_skipped = sum(each.skipped for each in watches) / sum(
            each.positions for each in watches
        )
        report.computed_in_full = dict(sum((each.in_full for each in watches), Counter()))
        report.will_skip_padding = any(each.has_vouched for each in watches)
    if checkpoints := sum((stack.checkpoints for stack in stacks), Counter()):
        report.recomputed = checkpoints[False] / checkpoints.total()
        if all(stack.why_recomputed for stack in stacks if stack.checkpoints):
            report.why_recomputed = next(stack.why_recomputed for stack in stacks if stack.checkpoints)


def _require_fast_layer(layer: nn.Module) -> None:
    if not isinstance(layer, Fused):
        unsupported = f"{type(layer).__name__} layers are not supported"
        raise Unsupported("fuse has not been called on it" if fused_class(layer) else unsupported)
    if is_forward_replaced(layer):
        raise Unsupported(REPLACED)
    layer.fast_adapter()


def _require_fast_block(block: nn.Module) -> None:
    if not isinstance(block, FusedBlock):
        traced(block)
        raise Unsupported("fuse has not been called since it changed")
    if is_forward_replaced(block):
        raise Unsupported(REPLACED)
    layers, gate = block.fast_layers()
    plan.require_alike([layer.fast_adapter() for layer in layers], gate)


def _formula(layers: list[Any]) -> str | None:
    """Whatever the mode: a model is often still in eval mode when it is fused."""
    for layer in layers:
        dropouts = [layer.lora_dropout[name] for name in layer.active_adapters if name in layer.lora_dropout]
        if not isinstance(layer, FusedEmbedding) and any(getattr(each, "p", 0) for each in dropouts):
            return layer.fused_state.options.dropout
    return None
