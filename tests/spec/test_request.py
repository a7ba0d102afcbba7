import pytest

from perf.errors import InputError
from perf.spec.request import Device, Request, plan_for

CPU = Device("cpu", "CPU (Test)", 16_000, "fp32")
GPU = Device("cuda:0", "H100", 80_000, "bf16")


def workload(device=GPU, **flags):
    return vars(plan_for(Request(**flags), device).workload)


def test_the_paper_preset_is_the_papers_protocol():
    assert workload(CPU, model="Qwen3-VL-8B", preset="paper") == {
        "model": "Qwen3-VL-8B",
        "layers": None,
        "precision": "bf16",
        "adapter_precision": "fp32",
        "phase": "gradient",
        "rank": 384,
        "seq_len": 4096,
        "batch": 1,
        "grad_accum": 8,
        "loss_tokens": 1024,
        "dropout": 0.0,
        "checkpointing": True,
        "optimizer": None,
    }


def test_flags_override_the_preset():
    chosen = workload(model="Qwen3-VL-8B", preset="paper", rank=16, seq_len=64, checkpointing=False)
    assert (chosen["rank"], chosen["loss_tokens"], chosen["checkpointing"]) == (16, 64, False)
    assert chosen["grad_accum"] == 8


def test_only_the_default_model_is_cut_short():
    assert workload(CPU)["layers"] == 4
    assert workload(CPU, model="smollm2-135m")["layers"] is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"model": "Qwen3-VL-8"}, "Did you mean Qwen3-VL-8B"),
        ({"model": "linear-4096"}, "linear-<in>x<out>"),
        ({"model": "linear-0x8"}, "linear-<in>x<out>"),
        ({"impl": "peft,fusd"}, "Did you mean fused"),
        ({"impl": "paper_fused"}, "only in published results"),
        ({"impl": "peft_cached"}, "--phase inference"),
        ({"impl": ","}, "Choose from peft"),
        ({"precision": "bfloat16"}, "bf16"),
        ({"phase": "gradients"}, "Did you mean gradient"),
        ({"rank": 0}, "--rank must be at least 1"),
        ({"dropout": float("nan")}, "--dropout must be"),
        ({"model": "linear-8x8", "layers": 2}, "--layers does not apply"),
        ({"seq_len": 8, "loss_tokens": 9}, "exceeds --seq-len"),
        ({"precision": "bf16", "adapter_precision": "fp16"}, "--adapter-precision must be"),
    ],
)
def test_bad_input_names_its_cause(flags, message):
    with pytest.raises(InputError, match=message):
        workload(**flags)
