"""Fine-tune SmolLM2 through TRL's defaults, on stock PEFT and fused, and print losses and times side by side.

python examples/same_training.py fp32    # or bf16, or nf4
"""

import statistics
import sys
import tempfile
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from peft import LoraConfig
from reference_text import paragraphs
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, set_seed
from trl import SFTConfig, SFTTrainer

from perf.dora import FuseCallback

MODEL, STEPS = "HuggingFaceTB/SmolLM2-135M", 8
BASES: dict[str, dict[str, Any]] = {
    "fp32": {"dtype": "float32"},
    "bf16": {"dtype": "bfloat16"},
    "nf4": {
        "dtype": "bfloat16",
        "quantization_config": BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16"
        ),
    },
}


class Training(NamedTuple):
    losses: list[float]
    seconds: float


def trainer_of(base: str, folder: str, *callbacks: FuseCallback, use_dora: bool = True) -> SFTTrainer:
    set_seed(0)
    return SFTTrainer(
        AutoModelForCausalLM.from_pretrained(MODEL, **BASES[base]),
        SFTConfig(
            folder,
            max_steps=STEPS,
            learning_rate=1e-3,
            bf16=base != "fp32",
            use_cpu=not torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
        ),
        train_dataset=Dataset.from_dict({"text": [text for text in paragraphs() if 60 < len(text) < 900]}),
        peft_config=LoraConfig(
            r=16, lora_alpha=32, lora_dropout=0.05, use_dora=use_dora, target_modules="all-linear"
        ),
        callbacks=list(callbacks),
    )


def trained(base: str, *callbacks: FuseCallback, use_dora: bool = True) -> Training:
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_of(base, folder, *callbacks, use_dora=use_dora)
        seconds = trainer.train().metrics["train_runtime"]
    return Training([entry["loss"] for entry in trainer.state.log_history if "loss" in entry], seconds)


if __name__ == "__main__":
    base = sys.argv[1] if sys.argv[1:] else "fp32"
    runs = {
        "PEFT's DoRA": trained(base),
        "FuseCallback()": trained(base, FuseCallback()),
        'FuseCallback(dropout="adapter", recompute="auto")': trained(
            base, FuseCallback(dropout="adapter", recompute="auto")
        ),
        "PEFT's LoRA": trained(base, use_dora=False),
    }
    for name, (losses, seconds) in runs.items():
        gaps = [abs(own - stock) for own, stock in zip(losses, runs["PEFT's DoRA"].losses, strict=True)]
        print(f"{name}: {seconds:.0f} s\n ", *(f"{loss:.4f}" for loss in losses))
        print(f"  from PEFT's DoRA: {statistics.mean(gaps):.1e} on average, {max(gaps):.1e} at most")
