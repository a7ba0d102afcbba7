"""Liger's kernels overwrite their inputs, which are our outputs. Run by test_without_gpu.py, or on a GPU."""

from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from transformers.models.llama import modeling_llama

from perf.dora import FuseCallback, fuse, unfuse, what_ran
from perf.dora.blocks.tracing import LIGERS_FORWARDS
from tests.dora.blocks import HIDDEN, WIDTH, adapted_block, results
from tests.dora.helpers import INTERPRETED, KERNEL_DEVICE, KERNEL_MARKS, counted, dora_llama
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
    monkeypatch.setattr("liger_kernel.ops.geglu.tanh", lambda x: 2 * language.sigmoid(2 * x) - 1)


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


def test_the_benchmark_runs_every_implementation_on_ligers_norms_rope_and_loss(tmp_path, monkeypatch):
    from tests.bench.helpers import failures, measure, saved_llama  # which a bare training stack cannot load

    if INTERPRETED:
        complete_the_interpreter(monkeypatch)
        monkeypatch.setattr("perf.bench.runner.admit", lambda plan, *_: plan)
        monkeypatch.setattr("perf.bench.trial.Trial.explain", lambda *_: None)
    kernels = ("rms_norm", "rope", "fused_linear_cross_entropy")
    calls = [
        counted(monkeypatch, import_module(f"liger_kernel.ops.{name}"), f"{name}_forward") for name in kernels
    ]
    stock = dict(vars(modeling_llama))
    flags = {"model": saved_llama(tmp_path, layers=1), "seq_len": 2, "grad_accum": 1, "repeats": 1}
    rows = measure(KERNEL_DEVICE.type, liger=True, impl="peft,fused_reuse", **flags)
    assert failures(rows) == {} and (rows["peft"]["liger"], rows["peft"]["loss"]) == (True, "fused")
    assert all(calls) and vars(modeling_llama) == stock


@pytest.mark.parametrize("name", LIGERS_FORWARDS)
def test_ligers_mlps_compute_what_they_are_taken_for(name, monkeypatch):
    module, kind, _ = name.rsplit(".", 2)
    config = SimpleNamespace(hidden_size=HIDDEN, intermediate_size=WIDTH, hidden_act="silu")
    model = adapted_block(lambda: getattr(import_module(module), kind)(config), device=KERNEL_DEVICE)
    if INTERPRETED:
        complete_the_interpreter(monkeypatch)
    expected = results(model, x := torch.randn(3, HIDDEN, device=KERNEL_DEVICE))
    assert fuse(model).blocks
    torch.testing.assert_close(results(model, x), expected, rtol=1e-4, atol=1e-5)
