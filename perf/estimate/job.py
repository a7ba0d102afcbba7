"""A job, known by its content: the model's shape and the settings, never a name or a path."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from perf import catalog
from perf.errors import InputError, unknown_name
from perf.estimate.flops import flops_per_token
from perf.workload.implementations import ANY_DORA, FULL_TRAINING, IMPLEMENTATIONS, PLANNABLE, Implementation
from perf.workload.lengths import FULL_LENGTH
from perf.workload.setting import Row
from perf.workload.settings import ADAMW, WORKLOAD_SETTINGS, Workload
from perf.workload.shape import Shape, known_shape

BASELINE, LORA, OURS, OURS_WITH_DROPOUT = "peft", "lora", "fused_reuse", "fused_adapter_dropout"
OUR_LORA = "fused_lora"
OBJECTIVES = SFT, DPO = "sft", "dpo"
MAX_GPUS = 2**17
LAYOUT_TAGS = {"tp": "tp", "pp": "pp", "cp": "cp", "ep": "ep", "zero": "zero_stage"}


@dataclass(frozen=True)
class Layout:
    """How a model is spread over GPUs."""

    num_gpus: int = 1
    tp: int = 1  # tensor parallel, with sequence parallelism
    pp: int = 1  # pipeline
    cp: int = 1  # context
    ep: int = 1  # expert
    zero: int = 0  # ZeRO's stage: 1 shards optimizer state, 2 gradients too, 3 weights too

    @property
    def replicas(self) -> int:
        """The GPUs that hold the same part of the dense weights, over which ZeRO shards."""
        return self.num_gpus // (self.tp * self.pp)

    @property
    def expert_ways(self) -> int:
        return self.ep if self.ep > 1 else self.tp

    def kinds(self) -> frozenset[str]:
        """The kinds of sharding in use."""
        used = {name.upper() for name in ("tp", "pp", "cp", "ep") if getattr(self, name) > 1}
        return frozenset(used | ({f"ZeRO-{self.zero}"} if self.zero and self.replicas > 1 else set()))

    def label(self) -> str:
        ways = [f"{name.upper()} {n}" for name in ("tp", "pp", "cp", "ep") if (n := getattr(self, name)) > 1]
        ways += [kind for kind in self.kinds() if kind.startswith("ZeRO")]
        return ", ".join([f"{self.num_gpus:,} GPUs" if self.num_gpus > 1 else "1 GPU", *ways])

    def check(self, shape: Shape) -> None:
        for name, value in vars(self).items():
            least, most = (0, 3) if name == "zero" else (1, MAX_GPUS)
            if not least <= value <= most:
                raise InputError(
                    f"--{name.replace('_', '-')} must be from {least} to {most:,}, not {value:,}."
                )
        for product, ways in (("tp × pp × cp", self.tp * self.pp * self.cp), ("pp × ep", self.pp * self.ep)):
            if self.num_gpus % ways:
                raise InputError(
                    f"--num-gpus {self.num_gpus} is not a multiple of {product}, which is {ways}."
                )
        if not shape.blocks:
            if self.ep > 1:
                raise InputError("--ep needs the model's shape, and only its parameter count is known.")
        elif shape.heads % self.tp:
            raise InputError(f"--tp {self.tp} does not divide the model's {shape.heads} attention heads.")
        elif self.pp > len(shape.blocks):
            raise InputError(f"--pp {self.pp} exceeds the model's {len(shape.blocks)} layers.")
        elif shape.experts % self.ep:
            experts = (
                f"the model's {shape.experts} experts" if shape.experts > 1 else "a model without experts"
            )
            raise InputError(f"--ep {self.ep} does not divide {experts}.")


@dataclass(frozen=True)
class Job:
    shape: Shape
    workload: Workload
    implementation: str
    layout: Layout = field(default_factory=Layout)
    objective: str = SFT

    @property
    def can_fuse(self) -> bool:
        """A layer whose weight is sharded at its call goes to PEFT's own forward."""
        return self.layout.zero < 3 and self.layout.tp == 1

    @property
    def method(self) -> Implementation:
        """What really runs."""
        method = IMPLEMENTATIONS[self.implementation]
        if method.fused and not self.can_fuse:
            return IMPLEMENTATIONS[BASELINE if method.is_dora else LORA]
        return method

    @property
    def tokens(self) -> int:
        """In one iteration. DPO's batch counts pairs."""
        return self.workload.tokens * (2 if self.objective == DPO else 1)

    @property
    def gflop(self) -> float:
        """What one iteration's mathematics needs. Over milliseconds it is TFLOP/s."""
        work = self.workload.without_padding()
        settings = work.phase, work.seq_len, work.rank, work.loss_tokens, work.layers, work.target_modules
        return flops_per_token(self.shape, *settings).model * self.tokens / 1e9

    def with_settings(self, **settings: Any) -> "Job":
        """A loss on every token stays on every token."""
        work = self.workload
        if work.loss_tokens and "seq_len" in settings:
            most = settings["seq_len"]
            settings["loss_tokens"] = (
                most if work.loss_tokens == work.seq_len else min(work.loss_tokens, most)
            )
        return replace(self, workload=replace(work, **settings))

    def on(self, gpu: catalog.Gpu) -> "Job":
        """In fp16 where the card has no bf16."""
        halves = {name: gpu.half_precision for name, value in vars(self.workload).items() if value == "bf16"}
        return self.with_settings(**halves)

    def side_by_side(self) -> list["Job"]:
        if self.implementation == FULL_TRAINING or not self.shape.blocks:
            return [self]
        names = [*usual_implementations(self.workload), *([] if self.method.is_dora else [OUR_LORA])]
        names = [name for name in names if self.can_fuse or not IMPLEMENTATIONS[name].fused]
        return [replace(self, implementation=name) for name in dict.fromkeys([*names, self.method.name])]


def usual_implementations(workload: Workload) -> list[str]:
    """Without dropout both of our formulas are the same code."""
    return [BASELINE, OURS, OURS_WITH_DROPOUT, LORA] if workload.dropout else [BASELINE, OURS, LORA]


def job_of(row: Row) -> Job | None:
    """Of a stored result, unless that leaves too much open."""
    shape, tags, name = known_shape(row["model"], row["shape"]), row["tags"] or {}, row["implementation"]
    if name == ANY_DORA:
        name = BASELINE
    elif name == BASELINE and row["source"] != "measured" and "2603.22276" in (row["citation"] or ""):
        name = "peft_paper"  # the paper's `peft` is its own baseline, and not an installed PEFT
    needed = {"precision", "phase", "seq_len", "batch", "grad_accum", "num_gpus", "rank"}
    if row["source"] == "imported" and row["phase"] != "inference":
        needed |= {"dropout", "checkpointing"}
    if name == FULL_TRAINING:
        needed -= {"rank", "dropout"}
    if not (shape and shape.blocks and name in PLANNABLE) or any(row[column] is None for column in needed):
        return None
    # Logs do not give these two, and nearly every script leaves them as PEFT and the Trainer have them.
    usual = {"adapter_precision": "fp32", "optimizer": ADAMW if row["phase"] == "step" else None}
    workload = Workload.of({**row, **{column: row[column] or usual[column] for column in usual}})
    if workload.quantization not in WORKLOAD_SETTINGS["quantization"].choices:
        return None
    if row.get("padding") and workload.lengths == FULL_LENGTH:  # a trainer's batches, of unknown lengths
        return None
    if shape.hidden and not workload.loss_tokens:
        workload = replace(workload, loss_tokens=workload.seq_len)
    with suppress(ValueError, InputError):
        layout = Layout(row["num_gpus"], **_ways(tags))
        layout.check(shape)
        return Job(shape, workload, name, layout)
    return None


def _ways(tags: Mapping[str, str]) -> dict[str, int]:
    return {name: int(tags[tag]) for name, tag in LAYOUT_TAGS.items() if tag in tags}


def find_gpu(text: str) -> catalog.Gpu:
    if (name := catalog.gpu_name(text)) not in catalog.gpus():
        raise unknown_name("GPU", text.strip(), catalog.gpus())
    return catalog.gpus()[name]


def find_gpus(text: str) -> list[catalog.Gpu]:
    """From comma-separated names."""
    names = [name for name in text.split(",") if name.strip()] or [text]
    return list({gpu.name: gpu for gpu in map(find_gpu, names)}.values())
