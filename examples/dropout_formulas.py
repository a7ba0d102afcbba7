"""Does `dropout="adapter"` train as well as PEFT's formula? Held-out loss on real text, over five seeds.

A seed sets the adapter's start, the order of the text and the masks.
"""

import statistics
import tempfile
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from reference_text import MODEL, passages
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, set_seed

from perf.dora import FuseCallback

SEEDS, STEPS, BATCH, HELD_OUT = 5, 80, 1, 48
# At the rate of A and B, g would move by only 0.2% in so few steps.
LEARNING_RATE, MAGNITUDES_RATE = 1e-3, 3e-2


@torch.no_grad()
def gains(model: Any) -> torch.Tensor:
    """Each row's g. The formulas differ in proportion to g − 1, so a fair test must let it move."""
    return torch.cat(
        [
            layer.lora_magnitude_vector["default"].weight
            / (layer.weight + layer.get_delta_weight("default")).norm(dim=1)
            for layer in model.modules()
            if hasattr(layer, "lora_magnitude_vector")
        ]
    )


def held_out_loss(seed: int, formula: Any, text: list[dict[str, list[int]]]) -> float:
    set_seed(seed)
    config = LoraConfig(r=16, lora_alpha=32, lora_dropout=0.05, use_dora=True, target_modules="all-linear")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"), config)
    groups = [
        {"params": [parameter], "lr": MAGNITUDES_RATE if "magnitude" in name else LEARNING_RATE}
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.0, fused=True)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=BATCH,
            warmup_steps=10,
            use_cpu=not torch.cuda.is_available(),
            seed=seed,
            label_names=["labels"],
            save_strategy="no",
            disable_tqdm=True,
        )
        data: dict[str, Any] = {"train_dataset": text[:-HELD_OUT], "eval_dataset": text[-HELD_OUT:]}
        trainer = Trainer(
            model, arguments, callbacks=[FuseCallback(dropout=formula)], optimizers=(optimizer, None), **data
        )
        if seed == 0:
            print(f"Before training: held-out loss {trainer.evaluate()['eval_loss']:.4f}")
        trainer.train()
        loss = trainer.evaluate()["eval_loss"]
    moved = (gains(model) - 1).abs()
    print(f"Seed {seed}, {formula}: loss {loss:.4f}; |g − 1| mean {moved.mean():.4f}, most {moved.max():.3f}")
    return loss


if __name__ == "__main__":
    text = passages()
    losses = {
        formula: [held_out_loss(seed, formula, text) for seed in range(SEEDS)]
        for formula in ("peft", "adapter")
    }
    losses["adapter less peft"] = [b - a for a, b in zip(*losses.values(), strict=True)]
    for name, values in losses.items():
        print(
            f"{name}: mean {statistics.mean(values):.4f}, standard deviation {statistics.stdev(values):.4f}"
        )
