import pytest

from perf import catalog
from perf.errors import InputError
from perf.workload.models import own_config
from perf.workload.request import Device, Request, plan_for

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
        "quantization": "none",
        "target_modules": "all-linear",
        "loss": "plain",
        "autocast": True,
        "liger": False,
        "upcast": False,
        "lengths": "full",
    }


@pytest.mark.parametrize(("preset", "quantization"), [("typical", "none"), ("qlora", "nf4")])
def test_the_typical_preset_is_the_job_that_people_run(preset, quantization):
    expected = {"precision": "bf16", "adapter_precision": "fp32", "rank": 16, "dropout": 0.05, "batch": 1}
    expected |= {"seq_len": 2048, "loss_tokens": 2048, "grad_accum": 4, "checkpointing": True}
    expected |= {"target_modules": "all-linear", "quantization": quantization}
    for device in (CPU, GPU):
        assert workload(device, model="Llama-3.1-8B", preset=preset).items() >= expected.items()
    assert workload(preset=preset, seq_len=9000)["loss_tokens"] == 9000


def test_flags_override_the_preset():
    chosen = workload(model="Qwen3-VL-8B", preset="paper", rank=16, seq_len=64, checkpointing=False)
    assert (chosen["rank"], chosen["loss_tokens"], chosen["checkpointing"]) == (16, 64, False)
    assert chosen["grad_accum"] == 8


def test_only_the_default_model_is_cut_short():
    assert workload(CPU, rank=8)["layers"] == 4
    assert workload(CPU, model="smollm2-135m")["layers"] is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"model": "Qwen3-VL-8"}, "Did you mean Qwen3-VL-8B"),
        ({"model": "linear-4096"}, "linear-<in>x<out>"),
        ({"model": "linear-0x8"}, "linear-<in>x<out>"),
        ({"impl": "peft,fusd"}, "Did you mean fused"),
        ({"impl": "paper_fused"}, "only in stored results"),
        ({"impl": "peft_cached"}, "--phase inference"),
        ({"impl": ","}, "Choose from peft"),
        ({"precision": "bfloat16"}, "bf16"),
        ({"phase": "gradients"}, "Did you mean gradient"),
        ({"model": "/no/such/folder"}, "no folder"),
        ({"targets": "all-linear,q_proj"}, "--targets takes"),
        ({"model": "linear-8x8", "targets": "q_proj"}, "--targets does not apply"),
        ({"quantization": "int8"}, "Choose from none, nf4"),
        ({"quantization": "nf4", "impl": "matmuls"}, "matmuls has no"),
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


def test_a_folder_is_not_taken_for_the_catalogs_model_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert own_config("Qwen2.5-7B") is None
    (tmp_path / "Qwen2.5-7B").mkdir()
    (tmp_path / "Qwen2.5-7B" / "config.json").write_text('{"mine": true}')
    assert own_config(workload(model="Qwen2.5-7B")["model"]) == {"mine": True}


@pytest.mark.parametrize(
    ("hub_id", "name"),
    [
        ("meta-llama/Llama-3.2-1B-Instruct", "Llama-3.2-1B"),
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", "Llama-3.1-8B"),
        ("mistralai/Mistral-7B-Instruct-v0.1", "Mistral-7B"),
        ("HuggingFaceTB/SmolLM2-135M", "SmolLM2-135M"),
        ("meta-llama/Meta-Llama-3-8B", "Llama-3-8B"),
        ("meta-llama/Meta-Llama-3-70B", None),
    ],
)
def test_a_hub_id_and_its_twin_have_the_catalogs_shape_and_keep_their_name(hub_id, name):
    assert catalog.find(hub_id) == name
    assert workload(model=hub_id)["model"] == catalog.model_name(hub_id) == hub_id


@pytest.mark.parametrize(
    ("flags", "timed"),
    [({}, True), ({"dropout": 0.0}, False), ({"dropout": 0.0, "impl": "fused_adapter_dropout"}, True)],
)
def test_a_preset_times_adapter_dropout_only_where_there_is_dropout(flags, timed):
    plan = plan_for(Request(preset="typical", **flags), Device("cpu", "CPU", 24_000, "fp32"))
    assert ("fused_adapter_dropout" in plan.implementations) is timed
