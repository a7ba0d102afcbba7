"""Named sets of settings, which lie between the user's flags and the machine's defaults."""

from typing import Any, NamedTuple

from perf.workload.settings import CHUNKED_LOSS, NF4, SAME_AS_BASE, WORKLOAD_SETTINGS


class Preset(NamedTuple):
    meaning: str
    settings: dict[str, Any]


EVERY_TOKEN = WORKLOAD_SETTINGS["seq_len"].maximum
# After a sample of public DoRA configs, which docs/benchmarks.md describes.
TYPICAL = {
    "precision": "bf16",
    "adapter_precision": "fp32",
    "rank": 16,
    "dropout": 0.05,
    "seq_len": 2048,
    "batch": 1,
    "grad_accum": 4,
    "loss_tokens": EVERY_TOKEN,
    "checkpointing": True,
    "impl": "peft,lora,fused_reuse,fused_adapter_dropout",
    "repeats": 5,
}
SFT = TYPICAL | {
    "lengths": "alpaca",
    "seq_len": 1024,
    "batch": 8,
    "grad_accum": 1,
    "loss": CHUNKED_LOSS,
    "impl": "peft,lora,lora_tuned,fused_reuse,fused_adapter_dropout,fused_auto",
}
PRESETS = {
    "sft": Preset("TRL's default job, with padded batches of 8", SFT),
    "typical": Preset("the usual fine-tune, at rank 16 with dropout 0.05", TYPICAL),
    "qlora": Preset("the same on a 4-bit base", TYPICAL | {"quantization": NF4}),
    "paper": Preset(
        "the protocol of arXiv:2603.22276",
        {
            "precision": "bf16",
            "rank": 384,
            "seq_len": 4096,
            "grad_accum": 8,
            "loss_tokens": 1024,
            "checkpointing": True,
            "repeats": 20,
        },
    ),
}
# The paper times a step on one layer, and by another protocol than its models.
PAPERS_STEP = {
    "precision": "bf16",
    "adapter_precision": SAME_AS_BASE,
    "rank": 384,
    "seq_len": 2048,
    "batch": 4,
    "grad_accum": 1,
    "loss_tokens": 1024,
    "optimizer": "muon+adamw",
}


def preset_settings(name: str, phase: str, single_layer: bool, lacks_bf16: bool) -> dict[str, Any]:
    if (name, phase) == ("paper", "step"):
        return PAPERS_STEP | {"repeats": 200 if single_layer else 20}
    settings = dict(PRESETS[name].settings)
    if phase == "inference":
        settings["grad_accum"] = 1
        settings.pop("impl", None)  # which has a fairer baseline of its own
    if lacks_bf16 and name != "paper":
        settings["precision"] = "fp16"
    return settings
