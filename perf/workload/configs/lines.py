"""The lines that change a setting, in each tool's own words."""

from collections.abc import Mapping
from typing import Any

from perf.workload.settings import CHUNKED_LOSS, FUSED_LOSS

# By setting, or by a setting and its value. A tool lists only what it says otherwise than TRL.
TRLS = {
    "batch": "per_device_train_batch_size: {}",
    "grad_accum": "gradient_accumulation_steps: {}",
    "checkpointing": "gradient_checkpointing: {}",
    "quantization nf4": "load_in_4bit: true",
    "loss": "# use SFTTrainer's own loss",
    "upcast false": "dtype: bfloat16",
    "precision fp16": "bf16: false\nfp16: true",
}
# Only TRL upcasts, so the other tools have no line to undo it.
BY_TOOL = {
    "axolotl": {
        "batch": "micro_batch_size: {}",
        "quantization nf4": "adapter: qlora\nload_in_4bit: true",
        "loss": "plugins: [axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin]",
        "upcast false": "",
    },
    "LLaMA-Factory": {
        "checkpointing": "disable_gradient_checkpointing: {negated}",
        "quantization nf4": "quantization_bit: 4",
        "loss": "enable_liger_kernel: true",
        "upcast false": "",
    },
    "ms-swift": {
        "quantization nf4": "quant_method: bnb\nquant_bits: 4",
        "loss": "use_liger_kernel: true",
        "upcast false": "",
        "precision fp16": "torch_dtype: float16\nbf16: false\nfp16: true",
    },
    "torchtune": {
        "batch": "batch_size: {}",
        "checkpointing": "enable_activation_checkpointing: {}",
        "quantization nf4": "model.quantize_base: true",
        "upcast false": "",
        "precision fp16": "# torchtune cannot train in fp16",
    },
}
# What each tool's line for the loss changes. torchtune 0.6.1 has no loss without whole logits.
WITHOUT_LOGITS: dict[str, dict[str, Any]] = {
    "axolotl": {"loss": FUSED_LOSS},
    "LLaMA-Factory": {"loss": FUSED_LOSS, "liger": True},
    "ms-swift": {"loss": FUSED_LOSS, "liger": True},
    "torchtune": {},
}


def change_without_logits(tool: str) -> dict[str, Any]:
    return dict(WITHOUT_LOGITS.get(tool, {"loss": CHUNKED_LOSS}))


def config_lines(tool: str, changes: Mapping[str, Any]) -> list[str]:
    templates, lines = TRLS | BY_TOOL.get(tool, {}), []
    for name, value in changes.items():
        text = str(value).lower()
        template = templates.get(f"{name} {text}", templates.get(name, ""))
        lines += template.format(text, negated=str(not value).lower()).splitlines()
    # A card that needs fp16 has no bfloat16 to load the model in.
    return [line.replace("bfloat16", "float16") for line in lines] if "fp16: true" in lines else lines
