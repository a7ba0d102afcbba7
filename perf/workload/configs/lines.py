"""The lines that change a setting, in each tool's own words."""

from collections.abc import Mapping
from typing import Any

from perf.workload.settings import CHUNKED_LOSS, FUSED_LOSS

# These are also the names of SFTConfig's arguments. A tool lists only what it says otherwise.
TRLS = {
    "batch": "per_device_train_batch_size: {}",
    "grad_accum": "gradient_accumulation_steps: {}",
    "checkpointing": "gradient_checkpointing: {}",
    "quantization": "load_in_4bit: true",
    "loss": "use_liger_kernel: true",
}
BY_TOOL = {
    "axolotl": {
        "batch": "micro_batch_size: {}",
        "quantization": "adapter: qlora\nload_in_4bit: true",
        "loss": "chunked_cross_entropy: true",
    },
    "LLaMA-Factory": {
        "checkpointing": "disable_gradient_checkpointing: {negated}",
        "quantization": "quantization_bit: 4",
        "loss": "enable_liger_kernel: true",
    },
    "ms-swift": {"quantization": "quant_method: bnb\nquant_bits: 4"},
    "torchtune": {
        "batch": "batch_size: {}",
        "checkpointing": "enable_activation_checkpointing: {}",
        "quantization": "model.quantize_base: true",
    },
}


def loss_without_logits(tool: str) -> str | None:
    """The loss that the tool's line above gives. torchtune's chunked one still holds every logit."""
    return {"axolotl": CHUNKED_LOSS, "torchtune": None}.get(tool, FUSED_LOSS)


def config_lines(tool: str, changes: Mapping[str, Any]) -> list[str]:
    templates, lines = TRLS | BY_TOOL.get(tool, {}), []
    for name, value in changes.items():
        lines += (
            templates.get(name, "").format(str(value).lower(), negated=str(not value).lower()).splitlines()
        )
    return lines
