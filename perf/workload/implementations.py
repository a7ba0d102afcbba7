"""The implementations that results name. `bench/contenders.py` installs those that can run."""

from dataclasses import dataclass
from typing import Any, Literal

from perf.errors import InputError, unknown_name
from perf.workload.settings import PHASES

# What a profile divides an implementation's time into.
PARTS = BASE_PRODUCTS, ADAPTER_PRODUCTS, NORM, ELEMENTWISE, REST = (
    "base products",
    "adapter products",
    "norm",
    "elementwise",
    "the rest",
)


@dataclass(frozen=True)
class Implementation:
    name: str
    title: str  # as a sentence names it
    meaning: str = ""
    short_title: str = ""  # for a legend, a table or a control
    # Mid-tones, which read on light and dark backgrounds.
    color: str = "#8a94a0"
    phases: tuple[str, ...] = PHASES  # in which `run` can time it
    by_default: bool = False
    idea: str | None = None  # what it adds to the previous one that has an idea; PEFT's DoRA adds nothing

    norm: Literal["identity", "dense", "factored"] | None = "factored"  # None is not DoRA
    fused: bool = False
    own_backend: bool = False  # it runs on a back end of perf.dora, and not on PEFT's forward
    blocks: bool = False  # an MLP runs as one unit, and so do layers that read one input
    reuses_norms: bool = False
    recompute: Literal["always", "auto"] = "always"
    tuned: bool = False  # without padding, and without checkpointing where that fits
    compiled: bool = False
    dropout: Literal["peft", "adapter"] = "peft"  # the formula, as `fuse` names it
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
    def options(self) -> dict[str, Any]:
        """Of `fuse`. Those that reuse norms are what the callback gives, and so skip padding."""
        own = {name: getattr(self, name) for name in ("dropout", "blocks", "recompute")}
        return own | {"skip_padding": self.skips_padding}

    @property
    def skips_padding(self) -> bool:
        return self.own_backend and self.reuses_norms

    @property
    def runs_as_units(self) -> bool:
        """Whether a layer is one autograd function, and not PEFT's chain of operations."""
        return self.fused or self.own_backend or self.package is not None


TRAINING = ("gradient", "step")
FULL_TRAINING = "full"
ANY_DORA = "dora"  # Plan and Throughput take it for PEFT's, and say so
_DECLARED = (
    Implementation(
        "peft",
        "PEFT's DoRA",
        "the installed PEFT's DoRA, untouched",
        by_default=True,
        idea="",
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
        "peft_paper",
        "the paper's baseline",
        "PEFT 0.18's identity-matrix norm outside autocast, as the paper times it",
        short_title="The paper's baseline",
        color="#9c8a78",
        norm="identity",
    ),
    Implementation(
        "axolotl",
        "axolotl's DoRA",
        "axolotl's own DoRA layer, which drops only the adapter's inputs; needs axolotl installed",
        color="#b0776a",
        norm="dense",
        reuses_norms=True,
        dropout="adapter",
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
        blocks=True,
        reuses_norms=True,
        dropout="adapter",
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
        estimated=None,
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
        estimated=None,
    ),
    Implementation(
        "factored",
        "the factored norm in eager PyTorch",
        "the factored norm, with eager composition",
        short_title="Factored norm",
        color="#8f7bd8",
        by_default=True,
        idea="The norm comes from thin products, with no identity matrix and no weight-sized temporary.",
        estimated="memory",
    ),
    Implementation(
        "fused",
        "fused DoRA",
        "dorabench's fused DoRA",
        short_title="Fused",
        color="#3f8fdc",
        by_default=True,
        idea="Each MLP runs as one unit, as do q, k and v, with one elementwise pass each way.",
        fused=True,
        own_backend=True,
        blocks=True,
    ),
    Implementation(
        "fused_reuse",
        "fused DoRA with reused norms",
        "what FuseCallback() gives: fused, with norms reused and padding skipped",
        short_title="Fused, norms reused",
        color="#14958c",
        by_default=True,
        idea="The norm and the casts are computed once for all micro-batches, and any padding is skipped.",
        fused=True,
        own_backend=True,
        blocks=True,
        reuses_norms=True,
    ),
    Implementation(
        "fused_layers",
        "fused DoRA, layer by layer",
        "fused_adapter_dropout with blocks=False",
        short_title="Fused, layer by layer",
        color="#e39aa8",
        fused=True,
        own_backend=True,
        reuses_norms=True,
        dropout="adapter",
    ),
    Implementation(
        "fused_adapter_dropout",
        "fused DoRA with adapter-only dropout",
        "fused_reuse with dropout on the adapter's inputs only: PEFT's formula in expectation",
        short_title="Fused, adapter-only dropout",
        color="#d4577f",
        idea="Dropout acts on the adapter's inputs only, which halves the base products.",
        fused=True,
        own_backend=True,
        blocks=True,
        reuses_norms=True,
        dropout="adapter",
    ),
    Implementation(
        "fused_auto",
        "fused DoRA that recomputes as needed",
        'fused_adapter_dropout with recompute="auto": the line that we recommend',
        short_title="Fused, recomputing as needed",
        color="#e0803a",
        phases=TRAINING,
        idea="Only as many layers are checkpointed as memory needs.",
        fused=True,
        own_backend=True,
        blocks=True,
        reuses_norms=True,
        recompute="auto",
        dropout="adapter",
        estimated=None,
    ),
    Implementation(
        "fused_lora_auto",
        "fused LoRA that recomputes as needed",
        'fused_lora with recompute="auto": the line that we recommend',
        short_title="Fused LoRA, recomputing as needed",
        color="#2f8f5b",
        phases=TRAINING,
        norm=None,
        fused=True,
        own_backend=True,
        blocks=True,
        reuses_norms=True,
        recompute="auto",
        dropout="adapter",
        estimated=None,
    ),
    Implementation(
        "fused_lora",
        "fused LoRA",
        "plain LoRA, fused as fused_adapter_dropout is: what DoRA's own work is measured against",
        short_title="Fused LoRA",
        color="#3d7a2c",
        norm=None,
        fused=True,
        own_backend=True,
        blocks=True,
        reuses_norms=True,
        dropout="adapter",
    ),
    Implementation(
        "fused_lora_peft_dropout",
        "fused LoRA with PEFT's dropout",
        "fused_lora with PEFT's own masks, as `measure` times it",
        short_title="Fused LoRA, PEFT's dropout",
        color="#8fbf7f",
        phases=(),
        norm=None,
        fused=True,
        own_backend=True,
        blocks=True,
        estimated=None,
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
        "paper_fused",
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
BASELINES = ("peft_cached", "peft", "peft_paper", "lora")
# A run also sets its rows against the expert, where it has one.
RIVALS = (*BASELINES, "peft_tuned", "lora_tuned")
WIDENED_NOTE = (
    "This CPU only emulates half precision, and the torch_widened back end runs those products in fp32 "
    "instead. That gain is real, but not from fusing DoRA."
)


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
