"""Fine-tune SmolLM2 through TRL, on stock PEFT and fused, and print the losses side by side.

python examples/same_training.py bf16    # or nf4, or fp32
"""

import statistics
import sys
import tempfile
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from reference_text import MODEL, passages
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, set_seed
from trl import SFTConfig, SFTTrainer

from perf.dora import FuseCallback

STEPS, MICRO_BATCHES = 20, 2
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


def losses(base: str, *callbacks: FuseCallback) -> list[float]:
    set_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        trainer = SFTTrainer(
            AutoModelForCausalLM.from_pretrained(MODEL, **BASES[base]),
            SFTConfig(
                folder,
                max_steps=STEPS,
                per_device_train_batch_size=1,
                gradient_accumulation_steps=MICRO_BATCHES,
                learning_rate=1e-3,
                bf16=base != "fp32",
                use_cpu=not torch.cuda.is_available(),
                logging_steps=1,
                save_strategy="no",
            ),
            train_dataset=Dataset.from_list(passages()),
            peft_config=LoraConfig(
                r=16, lora_alpha=32, lora_dropout=0.05, use_dora=True, target_modules="all-linear"
            ),
            callbacks=list(callbacks),
        )
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    base = sys.argv[1] if sys.argv[1:] else "bf16"
    runs = {
        "stock": losses(base),
        "peft": losses(base, FuseCallback()),
        "adapter": losses(base, FuseCallback(dropout="adapter")),
    }
    for name, own in runs.items():
        gaps = [abs(ours - stock) for ours, stock in zip(own, runs["stock"], strict=True)]
        print(f"{name:8}", *(f"{loss:.3f}" for loss in own))
        print(f"{'':8} from stock's: {statistics.mean(gaps):.1e} on average, {max(gaps):.1e} at most")
