"""A job, known by its content: the model's shape and the settings, never a name or a path."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from perf import catalog
from perf.errors import InputError, unknown_name
from perf.estimate.flops import flops_per_token
from perf.keeping import FLAT_FAMILIES
from perf.options import Options
from perf.workload.implementations import (
    ANY_DORA,
    DORA,
    FULL_TRAINING,
    IMPLEMENTATIONS,
    LINEUPS,
    LORA,
    PAPERS_BASELINE,
    PLANNABLE,
    Implementation,
    distinct,
)
from perf.workload.lengths import FULL_LENGTH
from perf.workload.setting import Row
from perf.workload.settings import ADAMW, WORKLOAD_SETTINGS, Workload
from perf.workload.shape import Shape, known_shape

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
    fsdp2: bool = False  # it shards as the third stage does, but gathers a whole block for its call

    @property
    def replicas(self) -> int:
        """The GPUs that hold the same part of the dense weights, over which ZeRO shards."""
        return self.num_gpus // (self.tp * self.pp)

    @property
    def sharers(self) -> int:
        """The GPUs that work on one micro-batch."""
        return self.tp * self.pp * self.cp

    @property
    def expert_ways(self) -> int:
        return self.ep if self.ep > 1 else self.tp

    def kinds(self) -> frozenset[str]:
        """The kinds of sharding in use."""
        used = {name.upper() for name in ("tp", "pp", "cp", "ep") if getattr(self, name) > 1}
        stage = "FSDP2" if self.fsdp2 else f"ZeRO-{self.zero}"
        return frozenset(used | ({stage} if self.zero and self.replicas > 1 else set()))

    def label(self) -> str:
        ways = [f"{name.upper()} {n}" for name in ("tp", "pp", "cp", "ep") if (n := getattr(self, name)) > 1]
        ways += [kind for kind in self.kinds() if kind.startswith(("ZeRO", "FSDP"))]
        return ", ".join([f"{self.num_gpus:,} GPUs" if self.num_gpus > 1 else "1 GPU", *ways])

    def check(self, shape: Shape) -> None:
        for name, value in vars(self).items():
            least, most = (0, 3) if name in ("zero", "fsdp2") else (1, MAX_GPUS)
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
    mean_seq_len: int | None = None  # the time goes with it, and memory with the workload's
    longest_is_seq_len: bool = False  # though its lengths, which are those of a mean batch, are shorter
    other_options: Options | None = None  # than its implementation's
    # Of a job whose examples all have one length, where that stands for padded batches:
    live: float = 1.0  # the share of positions that its units compute
    is_padded: bool = False  # whether attention needs a mask

    @property
    def can_fuse(self) -> bool:
        """A layer whose weight is sharded at its call goes to PEFT's own forward."""
        return (self.layout.zero < 3 or self.layout.fsdp2) and self.layout.tp == 1

    @property
    def contender(self) -> Implementation:
        """What really runs."""
        named = IMPLEMENTATIONS[self.implementation]
        if named.fused and not self.can_fuse:
            return IMPLEMENTATIONS[LINEUPS[named.method].stock]
        return replace(named, options=self.other_options) if self.other_options else named

    @property
    def options(self) -> Options:
        return self.contender.options

    def timed(self, skips_padding: bool) -> "Job":
        """Its usual batch, with examples of one length."""
        work = self.workload
        if work.lengths == FULL_LENGTH:
            return self.with_settings(seq_len=min(self.mean_seq_len or work.seq_len, work.seq_len))
        if self.contender.tuned or (
            skips_padding and self.options.blocks and self.shape.family in FLAT_FAMILIES
        ):
            return replace(self, workload=work.without_padding())
        padded, padding = replace(self, workload=work.with_padding()), work.examples.padding
        return replace(padded, live=1 - padding) if skips_padding else replace(padded, is_padded=padding > 0)

    def fullest(self) -> "Job":
        """The batch with a whole training's longest example."""
        work = self.workload
        if work.lengths == FULL_LENGTH:
            return replace(self, mean_seq_len=None)
        longest = work.seq_len if self.longest_is_seq_len else work.examples.longest
        if self.contender.tuned:
            longest = round((longest + (work.batch - 1) * work.examples.mean()) / work.batch)
        is_padded = work.batch > 1 and not self.contender.tuned
        return replace(self, workload=work.all_at(longest), is_padded=is_padded)

    @property
    def tokens(self) -> int:
        """The real ones of one iteration. DPO's batch counts pairs."""
        work = self.workload
        mean = min(self.mean_seq_len or work.seq_len, work.seq_len)
        return work.tokens * mean // work.seq_len * (2 if self.objective == DPO else 1)

    @property
    def gflop(self) -> float:
        """What one iteration's mathematics needs. Over milliseconds it is TFLOP/s."""
        work = (self.timed(False) if self.mean_seq_len else self).workload.without_padding()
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
        return self if gpu.half_precision == "bf16" else self.with_settings(**halves)

    def side_by_side(self) -> list["Job"]:
        if self.implementation == FULL_TRAINING or not self.shape.blocks:
            return [self]
        method = self.contender.method
        names = [*LINEUPS[method], *(LINEUPS[LORA][:2] if method == DORA else ())]
        names = [name for name in names if self.can_fuse or not IMPLEMENTATIONS[name].fused]
        own = self.contender.name
        return [replace(self, implementation=name) for name in distinct([*names, own], self.workload, [own])]


def job_of(row: Row) -> Job | None:
    """Of a stored result, unless that leaves too much open."""
    shape, tags, name = known_shape(row["model"], row["shape"]), row["tags"] or {}, row["implementation"]
    if name == ANY_DORA:
        name = LINEUPS[DORA].stock
    elif (
        name == LINEUPS[DORA].stock
        and row["source"] != "measured"
        and "2603.22276" in (row["citation"] or "")
    ):
        name = PAPERS_BASELINE  # the paper's `peft` is its own baseline, and not an installed PEFT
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


def _ways(tags: Mapping[str, str]) -> dict[str, Any]:
    return {name: int(tags[tag]) for name, tag in LAYOUT_TAGS.items() if tag in tags}


def find_gpu(text: str) -> catalog.Gpu:
    if (name := catalog.gpu_name(text)) not in catalog.gpus():
        raise unknown_name("GPU", text.strip(), catalog.gpus())
    return catalog.gpus()[name]


def find_gpus(text: str) -> list[catalog.Gpu]:
    """From comma-separated names."""
    names = [name for name in text.split(",") if name.strip()] or [text]
    return list({gpu.name: gpu for gpu in map(find_gpu, names)}.values())
