"""Fine-tune SmolLM2 twice with the Trainer, on stock PEFT and fused, and compare the losses step by step."""

import random
import statistics
import tempfile

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

from perf.dora import FuseCallback

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, MICRO_BATCHES = 100, 2


def sums() -> list[dict[str, list[int]]]:
    tokenizer, numbers = AutoTokenizer.from_pretrained(MODEL), random.Random(0)
    pairs = [(numbers.randrange(100), numbers.randrange(100)) for _ in range(STEPS * MICRO_BATCHES)]
    texts = [f"Question: what is {a} plus {b}?\nAnswer: {a} + {b} = {a + b}." for a, b in pairs]
    return [{"input_ids": tokens, "labels": tokens} for tokens in tokenizer(texts)["input_ids"]]


def losses(fused: bool) -> list[float]:
    set_seed(0)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    config = LoraConfig(
        r=8, lora_alpha=16, lora_dropout=0.05, use_dora=True, target_modules=["q_proj", "v_proj", "down_proj"]
    )
    model = get_peft_model(base, config)

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=MICRO_BATCHES,
            learning_rate=2e-4,
            logging_steps=1,
            save_strategy="no",
        )
        trainer = Trainer(model, arguments, train_dataset=sums(), callbacks=[FuseCallback()] if fused else [])
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    stock, ours = losses(fused=False), losses(fused=True)
    differences = [abs(a - b) for a, b in zip(stock, ours, strict=True)]
    print(f"Loss: stock {stock[0]:.4f} to {stock[-1]:.4f}, fused {ours[0]:.4f} to {ours[-1]:.4f}")
    print(f"Difference per step: mean {statistics.mean(differences):.1e}, largest {max(differences):.1e}")
