"""Liger's kernels overwrite their inputs, which are our outputs. Run by test_without_gpu.py, or on a GPU."""

import pytest
from transformers.models.llama import modeling_llama

from perf.dora import FuseCallback, unfuse, what_ran
from tests.dora.helpers import INTERPRETED, KERNEL_DEVICE, KERNEL_MARKS, dora_llama
from tests.dora.test_trainer import train

pytest.importorskip("liger_kernel")
pytestmark = KERNEL_MARKS

PATCHED = [
    *((modeling_llama, name) for name in ("apply_rotary_pos_emb", "LlamaRMSNorm", "LlamaMLP")),
    (modeling_llama.LlamaForCausalLM, "forward"),
]


def complete_the_interpreter(monkeypatch):
    """It lacks CUDA's library of functions, and passes a float argument as Python's own."""
    from triton import language
    from triton.runtime import interpreter

    class Scalar(float):
        def to(self, _dtype):
            return float(self)

    convert = interpreter._implicit_cvt
    monkeypatch.setattr(interpreter, "_implicit_cvt", lambda x: Scalar(x) if type(x) is float else convert(x))
    monkeypatch.setattr("liger_kernel.ops.rms_norm.rsqrt", lambda x: language.rsqrt(x))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_trainer_with_ligers_patches_gives_stock_pefts_losses(checkpointing, tmp_path, monkeypatch):
    def losses(*callbacks):
        model = dora_llama(lora_dropout=0.1)
        options = {"gradient_checkpointing": checkpointing, "use_cpu": KERNEL_DEVICE.type == "cpu"}
        options |= {"use_liger_kernel": True, "max_steps": 2, "gradient_accumulation_steps": 1}
        return model, train(model, tmp_path, *callbacks, **options)

    # Liger patches transformers' module too, for the rest of the process.
    for owner, name in PATCHED:
        monkeypatch.setattr(owner, name, getattr(owner, name))
    if INTERPRETED:
        complete_the_interpreter(monkeypatch)
    (_, expected), (model, actual) = losses(), losses(FuseCallback())
    assert actual == pytest.approx(expected, abs=1e-5)
    assert (len(what_ran(model).fused), len(what_ran(model).blocks)) == (14, 4)
    unfuse(model)
    assert "liger" in model.base_model.model.model.layers[0].mlp.forward.__module__
