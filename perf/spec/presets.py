"""Named sets of settings, which lie between the user's flags and the machine's defaults."""

from typing import Any, NamedTuple

from perf.spec.workload import SAME_AS_BASE


class Preset(NamedTuple):
    meaning: str
    settings: dict[str, Any]


PRESETS = {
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


def preset_settings(name: str, phase: str, single_layer: bool) -> dict[str, Any]:
    if (name, phase) == ("paper", "step"):
        return PAPERS_STEP | {"repeats": 200 if single_layer else 20}
    return PRESETS[name].settings | ({"grad_accum": 1} if phase == "inference" else {})
