"""A plug-in for axolotl. Its YAML turns it on with `plugins: [perf.dora.integrations.axolotl.FusePlugin]`."""

from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel

from perf.dora.integrations.trainer import FuseCallback
from perf.dora.ops.dropout import Formula

# They read a layer's weights and never call it. axolotl turns them on unless the config names one.
LORA_KERNELS = ("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel", "lora_embedding_kernel")


class FuseArguments(BaseModel):
    # The formula of the kernels that this plug-in replaces.
    dorabench_dropout: Formula = "adapter"


class FusePlugin(BasePlugin):
    def get_input_args(self) -> str:
        return f"{__name__}.{FuseArguments.__name__}"

    def register(self, cfg: dict[str, Any]) -> None:
        """Called before axolotl fills in its defaults."""
        if not cfg.get("peft_use_dora"):
            return
        if wanted := [key for key in LORA_KERNELS if cfg.get(key)]:
            raise ValueError(
                f"{', '.join(wanted)} would bypass dorabench's fused DoRA. Remove that from the config, or "
                "remove the plug-in."
            )
        cfg.update(dict.fromkeys(LORA_KERNELS, False))

    def add_callbacks_pre_trainer(self, cfg: Any, model: Any) -> list[Any]:
        return [FuseCallback(dropout=cfg.dorabench_dropout)]
