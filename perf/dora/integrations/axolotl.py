"""A plug-in for axolotl. Its YAML turns it on with `plugins: [perf.dora.integrations.axolotl.FusePlugin]`.

axolotl's own LoRA kernels read a layer's weights and never call it. They are left to be set up as usual, and
are replaced only once the model is in its final form, and fusing is seen to cover all that they do.
"""

import warnings
from types import MethodType
from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel
from torch import nn

from perf.dora.fusing import unfuse
from perf.dora.integrations.trainer import FuseCallback, logger
from perf.dora.report import FuseReport
from perf.options import Formula, Recompute

KERNELS = ("axolotl.kernels.lora", "axolotl.monkeypatch.lora_kernels")
# axolotl rewrites attention to call these two, and has plain versions of them. Its other patches can just go.
PLAIN_VERSIONS = {"apply_qkv": "original_apply_qkv_optional_v", "apply_o": "original_apply_o"}


class FuseArguments(BaseModel):
    # The formula of the kernels that this plug-in replaces.
    dorabench_dropout: Formula = "adapter"
    dorabench_skip_padding: bool = True
    dorabench_recompute: Recompute = "always"


class FusePlugin(BasePlugin):
    def get_input_args(self) -> str:
        return f"{__name__}.{FuseArguments.__name__}"

    def add_callbacks_pre_trainer(self, cfg: Any, model: Any) -> list[Any]:
        names = {name.removeprefix("dorabench_"): name for name in FuseArguments.model_fields}
        return [ReplaceKernelsCallback(**{option: getattr(cfg, name) for option, name in names.items()})]


class ReplaceKernelsCallback(FuseCallback):
    def fuse(self, model: nn.Module) -> FuseReport | None:
        kernels = [
            (name, module, attribute, method)
            for name, module in model.named_modules()
            for attribute, method in vars(module).items()
            if isinstance(method, MethodType)
            and method.__module__ in KERNELS
            and not method.__name__.startswith("original_")
        ]
        for _, module, attribute, _ in kernels:
            del vars(module)[attribute]
            if attribute in PLAIN_VERSIONS:
                from axolotl.monkeypatch import lora_kernels

                vars(module)[attribute] = MethodType(getattr(lora_kernels, PLAIN_VERSIONS[attribute]), module)
        with warnings.catch_warnings(action="ignore"):  # that nothing is fused, which is said below
            report = super().fuse(model)
        assert report

        patched = tuple(f"{name}." for name, *_ in kernels)
        skipped = (report.skipped | report.skipped_blocks).items()
        reasons = [reason for name, reason in skipped if f"{name}.".startswith(patched) or not report.fused]
        if not reasons:
            return report
        unfuse(model)
        for _, module, attribute, method in kernels:
            vars(module)[attribute] = method
        logger.warning("dorabench: The job stays as axolotl set it up, because %s.", reasons[0])
        return None
