"""What is measured, and the names that describe it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

PRECISIONS = ("bf16", "fp16", "fp32")
PHASES = ("gradient", "inference", "step")
OPTIMIZERS = ("adamw", "muon+adamw")

IMPLEMENTATIONS = {
    "peft": "the installed PEFT's DoRA, untouched",
    "peft_cached": "PEFT's DoRA under its own DoraCaching; inference only",
    "peft_compiled": "PEFT's DoRA under torch.compile",
    "lora": "PEFT's plain LoRA at the same rank: the price to beat",
    "factored": "the factored norm, with eager composition",
    "fused": "dorabench's fused DoRA",
    "fused_reuse": "fused, with reuse_norms around each accumulation window",
    "matmuls": "LoRA's matrix products and nothing else: the floor",
}
WITHOUT_DORA = ("lora", "matmuls")
PUBLISHED_IMPLEMENTATIONS = {
    "paper_fused": "the paper's Triton kernels",
    "paper_fused_fwd": "the paper's kernels in the forward pass only",
    "paper_fused_bwd": "the paper's kernels in the backward pass only",
    "dense": "the paper's direct B·A product",
}

FULL_TRAINING = "full"
# What a profile divides the time into.
PARTS = BASE_PRODUCTS, ADAPTER_PRODUCTS, NORM, ELEMENTWISE, REST = (
    "base products",
    "adapter products",
    "norm",
    "elementwise",
    "the rest",
)


@dataclass(frozen=True)
class Workload:
    model: str
    layers: int | None  # None is the whole model
    precision: str
    adapter_precision: str
    phase: str
    rank: int
    seq_len: int
    batch: int
    grad_accum: int
    loss_tokens: int | None
    dropout: float
    checkpointing: bool
    optimizer: str | None


def linear_features(model: str) -> tuple[int, int] | None:
    """(in, out) if the model is a single layer, `linear-<in>x<out>`."""
    match = re.fullmatch(r"linear-([1-9][0-9]*)x([1-9][0-9]*)", model)
    return (int(match[1]), int(match[2])) if match else None


def model_label(row: Mapping[str, Any]) -> str:
    """A truncated model says so wherever it shows."""
    layers = row["layers"]
    if layers is None:
        return str(row["model"])
    return f"{row['model']} (first {'layer' if layers == 1 else f'{layers} layers'} only)"


def settings_labels(row: Mapping[str, Any]) -> list[str]:
    """The other workload columns in words, so that workloads that differ never read alike."""
    labels = [row["precision"], row["rank"] and f"rank {row['rank']}"]
    if row["adapter_precision"] not in (None, "fp32"):
        labels.append(f"{row['adapter_precision']} adapters")
    labels.append("1 token" if row["seq_len"] == 1 else row["seq_len"] and f"{row['seq_len']} tokens")
    if (row.get("num_gpus") or 1) > 1:
        labels.append(f"{row['num_gpus']} GPUs")
    optional = {
        "batch": "batch {}",
        "grad_accum": "{} micro-batches",
        "dropout": "dropout {}",
        "optimizer": "{}",
    }
    labels += [
        text.format(row[column]) for column, text in optional.items() if row[column] not in (None, 0, 1)
    ]
    if row["loss_tokens"] not in (None, row["seq_len"]):
        labels.append(f"loss on {row['loss_tokens']}")
    if row["checkpointing"]:
        labels.append("checkpointing")
    return [label for label in labels if label]


def describe(row: Mapping[str, Any]) -> str:
    return f"{model_label(row)} on {row['gpu']}, {row['phase']} phase: {', '.join(settings_labels(row))}"
