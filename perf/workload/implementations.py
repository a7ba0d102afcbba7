"""The implementations that results name. `bench/contenders.py` installs those that can run."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from perf.errors import InputError, unknown_name
from perf.options import ADAPTER_DROPOUT, BARE, LINE, Options
from perf.workload.settings import PHASES, Workload

# What a profile divides an implementation's time into.
PARTS = BASE_PRODUCTS, ADAPTER_PRODUCTS, NORM, ELEMENTWISE, REST = (
    "base products",
    "adapter products",
    "norm",
    "elementwise",
    "the rest",
)


METHODS = DORA, LORA, FULL_TRAINING = "dora", "lora", "full"
LAYER_BY_LAYER = Options(blocks=False)
BY_HAND = Options(blocks=False, skip_padding=True, recompute="auto")


@dataclass(frozen=True)
class Implementation:
    """A method, as stock or with the library's options. Its name is a label for `--impl` and stored rows."""

    name: str
    title: str  # as a sentence names it
    meaning: str = ""
    short_title: str = ""  # for a legend, a table or a control
    # Mid-tones, which read on light and dark backgrounds.
    color: str = "#8a94a0"
    phases: tuple[str, ...] = PHASES  # in which `run` can time it
    by_default: bool = False

    # None is not DoRA. The paper's identity matrix is multiplied outside autocast.
    norm: Literal["identity", "wide identity", "dense", "factored"] | None = "factored"
    fused: bool = False
    own_backend: bool = False  # it runs on a back end of perf.dora, and not on PEFT's forward
    options: Options = LAYER_BY_LAYER  # the library's, or those that come nearest to what other code does
    reuses_norms: bool = False
    tuned: bool = False  # without padding, and without checkpointing where that fits
    compiled: bool = False
    package: str | None = None  # an optional one that it is imported from
    needs_gpu: bool = False
    # What the arithmetic can say of it. For memory alone, the most similar code stands in.
    estimated: Literal["time and memory", "memory"] | None = "time and memory"

    @property
    def label(self) -> str:
        return self.short_title or self.title

    @property
    def is_dora(self) -> bool:
        return self.norm is not None

    @property
    def method(self) -> str:
        return DORA if self.is_dora else FULL_TRAINING if self.name == FULL_TRAINING else LORA

    def on(self, work: Workload) -> "Implementation":
        """Without its names, and without the options that change nothing in this job."""
        options = replace(
            self.options,
            dropout=self.options.dropout if work.dropout else "peft",
            skip_padding=self.options.skip_padding and bool(work.examples.padding),
            recompute=self.options.recompute if work.checkpointing else "always",
        )
        code = {name: getattr(self, name) for name in ("norm", "fused", "own_backend", "compiled", "package")}
        return Implementation(self.method, "", options=options, reuses_norms=self.reuses_norms, **code)

    @property
    def is_bare_products(self) -> bool:
        return self.own_backend and not self.fused

    @property
    def runs_as_units(self) -> bool:
        """Whether a layer is one autograd function, and not PEFT's chain of operations."""
        return self.fused or self.own_backend or self.package is not None


TRAINING = ("gradient", "step")
PAPERS_BASELINE, PAPERS_KERNELS = "peft_paper", "paper_fused"
ANY_DORA = "dora"  # Plan and Throughput take it for PEFT's, and say so


def _ours(name: str, title: str, meaning: str, options: Options, **more: Any) -> Implementation:
    own: dict[str, Any] = {"fused": True, "own_backend": True, "reuses_norms": True}
    phases = TRAINING if options.recompute == "auto" else PHASES
    return Implementation(name, title, meaning, options=options, phases=phases, **own | more)


_DECLARED = (
    Implementation(
        "peft",
        "PEFT's DoRA",
        "the installed PEFT's DoRA, untouched",
        by_default=True,
        norm="identity",
    ),
    Implementation(
        "peft_cached",
        "PEFT's cached DoRA",
        "PEFT's DoRA under its own DoraCaching; inference only",
        short_title="PEFT's, cached",
        color="#66788c",
        phases=("inference",),
        by_default=True,
        norm="identity",
        reuses_norms=True,
    ),
    Implementation(
        "peft_compiled",
        "PEFT's DoRA under torch.compile",
        "PEFT's DoRA under torch.compile",
        short_title="PEFT's, compiled",
        color="#c06fb0",
        norm="identity",
        compiled=True,
        estimated="memory",
    ),
    Implementation(
        PAPERS_BASELINE,
        "the paper's baseline",
        "PEFT 0.18's identity-matrix norm outside autocast, as the paper times it",
        short_title="The paper's baseline",
        color="#9c8a78",
        norm="wide identity",
    ),
    Implementation(
        "axolotl",
        "axolotl's DoRA",
        "axolotl's own DoRA layer, which drops only the adapter's inputs; needs axolotl installed",
        color="#b0776a",
        norm="dense",
        reuses_norms=True,
        options=Options(dropout="adapter", blocks=False),
        package="axolotl",
        estimated="memory",
    ),
    Implementation(
        "axolotl_blocks",
        "axolotl's fused blocks",
        "axolotl's kernels for the MLP and for q, k and v, as it runs by default; needs axolotl and a GPU",
        short_title="axolotl's blocks",
        color="#8c564b",
        norm="dense",
        reuses_norms=True,
        options=Options(dropout="adapter"),
        package="axolotl",
        needs_gpu=True,
        estimated="memory",
    ),
    Implementation(
        "lora",
        "plain LoRA",
        "PEFT's plain LoRA at the same rank: the price to beat",
        short_title="LoRA",
        color="#6aa84f",
        by_default=True,
        norm=None,
    ),
    Implementation(
        "peft_tuned",
        "PEFT's DoRA tuned by hand",
        "PEFT's DoRA as an expert would run it: no padding, and no checkpointing where that fits",
        short_title="PEFT's, tuned",
        color="#5f6b7a",
        phases=TRAINING,
        norm="identity",
        tuned=True,
        options=BY_HAND,
    ),
    Implementation(
        "lora_tuned",
        "LoRA tuned by hand",
        "PEFT's plain LoRA as an expert would run it: no padding, and no checkpointing where that fits",
        short_title="LoRA, tuned",
        color="#a3b83c",
        phases=TRAINING,
        norm=None,
        tuned=True,
        options=BY_HAND,
    ),
    Implementation(
        "factored",
        "the factored norm in eager PyTorch",
        "the factored norm, with eager composition",
        short_title="Factored norm",
        color="#8f7bd8",
        by_default=True,
        estimated="memory",
    ),
    _ours(
        "fused",
        "fused DoRA",
        "dorabench's fused DoRA",
        Options(),
        short_title="Fused",
        color="#3f8fdc",
        by_default=True,
        reuses_norms=False,
    ),
    _ours(
        "fused_reuse",
        "fused DoRA with reused norms",
        "what FuseCallback() gives: fused, with norms reused and padding skipped",
        BARE,
        short_title="Fused, PEFT's dropout",
        color="#14958c",
        by_default=True,
    ),
    _ours(
        "fused_layers",
        "fused DoRA, layer by layer",
        "fused_adapter_dropout with blocks=False",
        replace(ADAPTER_DROPOUT, blocks=False),
        short_title="Fused, layer by layer",
        color="#e39aa8",
    ),
    _ours(
        "fused_adapter_dropout",
        "fused DoRA with adapter-only dropout",
        "fused_reuse with dropout on the adapter's inputs only: PEFT's formula in expectation",
        ADAPTER_DROPOUT,
        short_title="Fused, adapter-only dropout",
        color="#d4577f",
    ),
    _ours(
        "fused_auto",
        "fused DoRA that recomputes as needed",
        'fused_adapter_dropout with recompute="auto": the line that we recommend',
        LINE,
        short_title="Fused DoRA, our line",
        color="#e0803a",
    ),
    _ours(
        "fused_lora_peft_dropout",
        "fused LoRA with PEFT's dropout",
        "what FuseCallback() gives plain LoRA",
        BARE,
        short_title="Fused LoRA, PEFT's dropout",
        color="#8fbf7f",
        norm=None,
    ),
    _ours(
        "fused_lora",
        "fused LoRA",
        "plain LoRA, fused as fused_adapter_dropout is",
        ADAPTER_DROPOUT,
        short_title="Fused LoRA",
        color="#3d7a2c",
        norm=None,
    ),
    _ours(
        "fused_lora_auto",
        "fused LoRA that recomputes as needed",
        'fused_lora with recompute="auto": the line that we recommend',
        LINE,
        short_title="Fused LoRA, our line",
        color="#2f8f5b",
        norm=None,
    ),
    Implementation(
        "matmuls",
        "the bare matrix products",
        "LoRA's matrix products and nothing else: the floor",
        short_title="Bare matrix products",
        color="#4fb3c9",
        norm=None,
        own_backend=True,
        estimated="memory",
    ),
    Implementation(
        PAPERS_KERNELS,
        "the paper's kernels",
        "the paper's Triton kernels",
        short_title="The paper's kernels",
        phases=(),
        fused=True,
        estimated="memory",
    ),
    *(
        Implementation(
            f"paper_fused_{short}",
            f"the paper's {direction} kernels",
            f"the paper's kernels in the {direction} pass only",
            short_title=f"The paper's {direction} kernels",
            phases=(),
            fused=True,
            estimated=None,
        )
        for short, direction in (("fwd", "forward"), ("bwd", "backward"))
    ),
    Implementation(
        "dense",
        "the direct B·A product",
        "the paper's direct B·A product",
        short_title="Direct B·A product",
        phases=(),
        norm="dense",
    ),
    Implementation(
        ANY_DORA, "DoRA", "an imported DoRA whose file does not say whose it is", phases=(), estimated=None
    ),
    Implementation(FULL_TRAINING, "full training", short_title="Full training", phases=(), norm=None),
)
IMPLEMENTATIONS = {entry.name: entry for entry in _DECLARED}
RUNNABLE = [entry.name for entry in _DECLARED if entry.phases]
PLANNABLE = [entry.name for entry in _DECLARED if entry.estimated]
ADAPTERS = [name for name in IMPLEMENTATIONS if name != FULL_TRAINING]
# What a speedup is over, the fairest first: the first of these that a run has. LoRA is for runs without DoRA.
BASELINES = ("peft_cached", "peft", PAPERS_BASELINE, "lora")
# A run also sets its rows against the expert, where it has one.
RIVALS = (*BASELINES, "peft_tuned", "lora_tuned")
WIDENED_NOTE = (
    "This CPU only emulates half precision, and the torch_widened back end runs those products in fp32 "
    "instead. That gain is real, but not from fusing DoRA."
)


class Lineup(NamedTuple):
    """A method's contenders."""

    stock: str
    tuned: str
    bare: str
    adapter_dropout: str
    line: str

    def ours(self, work: Workload, formula: str = "adapter") -> str:
        """What stands for the library under this dropout formula."""
        return self.line if formula == "adapter" and work.phase in TRAINING else self.bare


LINEUPS = {
    DORA: Lineup("peft", "peft_tuned", "fused_reuse", "fused_adapter_dropout", "fused_auto"),
    LORA: Lineup("lora", "lora_tuned", "fused_lora_peft_dropout", "fused_lora", "fused_lora_auto"),
}


def distinct(names: Iterable[str], work: Workload, kept: Container[str] = ()) -> list[str]:
    """Of those that run the same code in this job, the first, or else those that must be `kept`."""
    usable = [
        name for name in dict.fromkeys(names) if name in kept or work.phase in IMPLEMENTATIONS[name].phases
    ]
    by_precedence = [*usable[::-1], *filter(kept.__contains__, usable)]
    taken = {IMPLEMENTATIONS[name].on(work): name for name in by_precedence}
    return [name for name in usable if name in kept or name in taken.values()]


def implementation(name: str) -> Implementation:
    """An imported row may name any other, which is taken for a DoRA of which nothing more is known."""
    return IMPLEMENTATIONS.get(name) or Implementation(name, name, phases=(), estimated=None)


def runnable_list(text: str) -> str:
    names = list(dict.fromkeys(name.strip() for name in text.split(",") if name.strip()))
    for name in names or [text]:
        if name not in ADAPTERS:
            raise unknown_name("implementation", name, RUNNABLE)
        if name not in RUNNABLE:
            raise InputError(f"{name} exists only in stored results. Choose from {', '.join(RUNNABLE)}.")
    return ",".join(names)
