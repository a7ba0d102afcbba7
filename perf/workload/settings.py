"""What is measured. A setting is declared here and nowhere else."""

import re
from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from typing import Annotated, Any

from perf import catalog
from perf.errors import InputError
from perf.workload import lengths as example_lengths
from perf.workload.lengths import FULL_LENGTH, Examples
from perf.workload.models import MODEL_HINT, runnable_name
from perf.workload.setting import Row, Setting, declared_in
from perf.workload.shape import ALL_LINEAR, target_names

PRECISIONS = ("bf16", "fp16", "fp32")
PHASES = ("gradient", "inference", "step")
SINGLE_LAYER = "a single layer"
GRADIENT, INFERENCE = "the gradient phase", "the inference phase"
SAME_AS_BASE = "base"
UNQUANTIZED, NF4 = "none", "nf4"
OPTIMIZERS = ADAMW, ADAMW_8BIT, ADAMW_BF16, MUON = "adamw", "adamw_8bit", "adamw_bf16", "muon+adamw"
LOSSES = PLAIN_LOSS, CHUNKED_LOSS, FUSED_LOSS = "plain", "chunked", "fused"
# A chunk of logits is then about as large as one of Liger's, and small beside a block's activations.
LOSS_CHUNK_TOKENS = 256


def _reads(column: str, text: str, unless: object = None) -> Callable[[Row], object]:
    return lambda row: row.get(column) and row[column] != unless and text.format(row[column])


def _probability(value: float) -> float:
    if not 0 <= value < 1:
        raise InputError(f"--dropout must be at least 0 and below 1, not {value}.")
    return value


def _layer_names(text: str) -> str:
    names = sorted(set(text.replace(",", " ").split()))
    if names != [ALL_LINEAR] and not (names and all(re.fullmatch(r"\w+", name) for name in names)):
        raise InputError(f"--targets takes {ALL_LINEAR}, or layers' names as in q_proj,v_proj, not {text!r}.")
    return ",".join(names)


def _targets_label(row: Row) -> str | None:
    targets = row["target_modules"]
    return None if targets in (None, ALL_LINEAR) else f"only {targets.replace(',', ' + ')}"


def tokens_label(seq_len: int) -> str:
    return "1 token" if seq_len == 1 else f"{seq_len} tokens"


@dataclass(frozen=True)
class Workload:
    """The maxima are far beyond real workloads: they catch a slipped digit before it holds a GPU for days."""

    model: Annotated[
        str,
        Setting(
            "Model",
            MODEL_HINT,
            suggestions=("linear-1024x1024", "linear-4096x4096", *catalog.models()),
            parse=runnable_name,
            prominent=True,
        ),
    ]
    layers: Annotated[
        int | None,
        Setting("Layers", "Keep only the first N decoder layers.", not_for=[SINGLE_LAYER], prominent=True),
    ]
    precision: Annotated[
        str,
        Setting(
            "Precision",
            "The base model's: bf16, fp16 or fp32.",
            choices=PRECISIONS,
            prominent=True,
            label=_reads("precision", "{}"),
        ),
    ]
    adapter_precision: Annotated[
        str,
        Setting(
            "Adapter precision",
            f"fp32, or the base's precision, which {SAME_AS_BASE} stands for.",
            default="fp32",
            choices=(*PRECISIONS, SAME_AS_BASE),
            label=_reads("adapter_precision", "{} adapters", unless="fp32"),
            label_order=2,
        ),
    ]
    phase: Annotated[
        str,
        Setting(
            "Phase",
            "gradient: forward and backward. inference: forward only. step: with the optimizer too.",
            default="gradient",
            choices=PHASES,
            prominent=True,
        ),
    ]
    rank: Annotated[
        int,
        Setting(
            "Rank",
            "The adapter's rank; alpha is twice that.",
            default=64,
            gpu_default=384,
            suggestions=(8, 16, 32, 64, 128, 256, 384, 512, 768),
            maximum=8192,
            prominent=True,
            label=_reads("rank", "rank {}"),
            label_order=1,
        ),
    ]
    seq_len: Annotated[
        int,
        Setting(
            "Sequence length",
            "Tokens in a sequence.",
            default=128,
            gpu_default=2048,
            suggestions=(1, 32, 128, 256, 512, 1024, 2048, 4096, 8192),
            maximum=2**20,
            prominent=True,
            label=lambda row: row["seq_len"] and tokens_label(row["seq_len"]),
            label_order=3,
        ),
    ]
    batch: Annotated[
        int,
        Setting(
            "Batch",
            "Sequences in a micro-batch.",
            default=1,
            maximum=2**16,
            prominent=True,
            label=_reads("batch", "batch {}", unless=1),
            label_order=5,
        ),
    ]
    grad_accum: Annotated[
        int,
        Setting(
            "Micro-batches",
            "Forward and backward passes in one iteration.",
            default=2,
            gpu_default=4,
            maximum=2**12,
            prominent=True,
            label=_reads("grad_accum", "{} micro-batches", unless=1),
            label_order=6,
        ),
    ]
    loss_tokens: Annotated[
        int | None,
        Setting(
            "Loss tokens",
            "Compute logits and loss for the last N tokens.",
            default=64,
            gpu_default=1024,
            not_for=[SINGLE_LAYER],
            prominent=True,
            label=lambda row: _reads("loss_tokens", "loss on {}", unless=row["seq_len"])(row),
            label_order=9,
        ),
    ]
    dropout: Annotated[
        float,
        Setting(
            "Dropout",
            "The adapter's dropout.",
            default=0.0,
            suggestions=(0.0, 0.05, 0.1),
            parse=_probability,
            not_for=[INFERENCE],
            prominent=True,
            label=_reads("dropout", "dropout {}"),
            label_order=7,
        ),
    ]
    checkpointing: Annotated[
        bool,
        Setting(
            "Checkpointing",
            "Recompute activations in the backward pass.",
            default=False,
            gpu_default=True,
            not_for=[INFERENCE],
            label=_reads("checkpointing", "checkpointing"),
            label_order=10,
        ),
    ]
    optimizer: Annotated[
        str | None,
        Setting(
            "Optimizer",
            f"For the step phase: {ADAMW}, bitsandbytes' {ADAMW_8BIT}, {ADAMW_BF16} (what is trained and its "
            f"state are all in half precision) or {MUON}.",
            default=ADAMW,
            choices=OPTIMIZERS,
            not_for=[GRADIENT, INFERENCE],
            label=_reads("optimizer", "{}"),
            label_order=8,
        ),
    ]
    quantization: Annotated[
        str,
        Setting(
            "Quantization",
            "none, or nf4 for a 4-bit base through bitsandbytes, as in QLoRA.",
            default=UNQUANTIZED,
            choices=(UNQUANTIZED, NF4),
            prominent=True,
            label=_reads("quantization", "{} base", unless=UNQUANTIZED),
            added_later=True,
        ),
    ]
    target_modules: Annotated[
        str,
        Setting(
            "Target modules",
            f"The layers to adapt: {ALL_LINEAR}, or their names, as in q_proj,v_proj.",
            name="targets",
            default=ALL_LINEAR,
            suggestions=(ALL_LINEAR, "q_proj,v_proj", "k_proj,o_proj,q_proj,v_proj"),
            parse=_layer_names,
            not_for=[SINGLE_LAYER],
            prominent=True,
            label=_targets_label,
            label_order=2,
            added_later=True,
        ),
    ]
    loss: Annotated[
        str,
        Setting(
            "Loss",
            "plain keeps whole logits. chunked computes a few tokens' at a time, and again in the backward "
            "pass. fused takes each chunk's gradient at once, as Liger does.",
            default=PLAIN_LOSS,
            choices=LOSSES,
            not_for=[SINGLE_LAYER, INFERENCE],
            label=_reads("loss", "{} loss", unless=PLAIN_LOSS),
            label_order=9,
            added_later=True,
        ),
    ]
    autocast: Annotated[
        bool,
        Setting(
            "Autocast",
            "As the Trainer's bf16=True. Without it, fp32 adapters compute in fp32.",
            default=True,
            label=lambda row: row.get("autocast") is False and "no autocast",
            label_order=2,
            added_later=True,
        ),
    ]
    liger: Annotated[
        bool,
        Setting(
            "Liger",
            "Liger's norms, RoPE and loss under every implementation. It needs a GPU.",
            default=False,
            not_for=[SINGLE_LAYER],
            label=_reads("liger", "Liger"),
            label_order=9,
            added_later=True,
        ),
    ]
    upcast: Annotated[
        bool,
        Setting(
            "Upcast",
            "Keep all that is not quantized in fp32, as prepare_model_for_kbit_training does.",
            default=False,
            not_for=[SINGLE_LAYER],
            label=_reads("upcast", "upcast to fp32"),
            label_order=2,
            added_later=True,
        ),
    ]
    lengths: Annotated[
        str,
        Setting(
            "Example lengths",
            f"A data set's ({', '.join(catalog.lengths())}), or a list such as 40,310,95. Each micro-batch "
            f"is padded to its longest, and cut at the sequence length. {FULL_LENGTH} has no padding.",
            default=FULL_LENGTH,
            suggestions=(FULL_LENGTH, *catalog.lengths()),
            parse=example_lengths.spelt,
            not_for=[SINGLE_LAYER, INFERENCE],
            prominent=True,
            label=lambda row: (
                row.get("lengths") not in (None, FULL_LENGTH) and example_lengths.label(row["lengths"])
            ),
            label_order=4,
            added_later=True,
        ),
    ]

    @staticmethod
    def of(row: Row) -> "Workload":
        """From stored columns, of which those that were added later may be missing."""
        known = IMPLIED | {name: value for name, value in row.items() if value is not None}
        return Workload(
            **{s.column: known.get(s.column, s.unused_value()) for s in WORKLOAD_SETTINGS.values()}
        )

    @property
    def examples(self) -> Examples:
        return example_lengths.examples(self.lengths, self.seq_len, self.batch, self.grad_accum)

    @property
    def tokens(self) -> int:
        """The real ones, in one iteration."""
        return (
            self.seq_len * self.batch * self.grad_accum
            if self.lengths == FULL_LENGTH
            else self.examples.tokens
        )

    def without_padding(self) -> "Workload":
        """Every example at the mean length, for arithmetic that knows only one."""
        return self if self.lengths == FULL_LENGTH else self.all_at(self.examples.mean())

    def with_padding(self, longest: bool = False) -> "Workload":
        """Every example as long as it is padded to: on average, or in the `longest` batch of a training."""
        if self.lengths == FULL_LENGTH:
            return self
        examples = self.examples
        return self.all_at(
            examples.longest if longest else examples.positions / (self.batch * self.grad_accum)
        )

    def all_at(self, length: float) -> "Workload":
        scored = round(self.examples.mean(self.loss_tokens))  # padding has no loss
        return replace(self, lengths=FULL_LENGTH, seq_len=round(length), loss_tokens=scored)

    def flags(self) -> dict[str, Any]:
        return {name: getattr(self, setting.column) for name, setting in WORKLOAD_SETTINGS.items()}


WORKLOAD_SETTINGS = declared_in(Workload)
ONLY_FOR_ADAPTERS = {"rank", "adapter_precision", "dropout", "quantization", "targets"}
# What the columns that were added later hold for every workload that could be named before them.
IMPLIED = {setting.column: setting.default for setting in WORKLOAD_SETTINGS.values() if setting.added_later}
# `run` has one GPU, but stored rows and plans may have more.
NUM_GPUS = Setting(
    "GPUs",
    "With no sharding named, they use plain DDP where that fits, and otherwise ZeRO-3.",
    prominent=True,
    label=lambda row: "num_gpus" in row and _reads("num_gpus", "{} GPUs", unless=1)(row),
    label_order=4,
)
_IN_LABEL_ORDER = sorted([*WORKLOAD_SETTINGS.values(), NUM_GPUS], key=lambda setting: setting.label_order)


def with_known_targets(workload: Workload, layer_names: Set[str]) -> Workload:
    """Naming every linear layer is all-linear. PEFT would pass over a name that matches nothing."""
    targets = target_names(workload.target_modules)
    if unknown := sorted(targets - layer_names):
        raise InputError(
            f"{workload.model} has no layer named {' or '.join(unknown)} that can be adapted here. "
            f"--targets takes {ALL_LINEAR}, or some of {', '.join(sorted(layer_names))}."
        )
    return replace(workload, target_modules=ALL_LINEAR) if targets == layer_names else workload


def model_label(row: Row) -> str:
    """A truncated model says so wherever it shows."""
    layers = row["layers"]
    if layers is None:
        return str(row["model"])
    return f"{row['model']} (first {'layer' if layers == 1 else f'{layers} layers'} only)"


def settings_labels(row: Row) -> list[str]:
    """The other workload columns in words, so that workloads that differ never read alike."""
    return [str(text) for setting in _IN_LABEL_ORDER if setting.label and (text := setting.label(row))]


def describe(row: Row) -> str:
    return f"{model_label(row)} on {row['gpu']}, {row['phase']} phase: {', '.join(settings_labels(row))}"
