"""Four bits, target modules, the paper's baseline, and models whose weights cannot be had."""

import json
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from perf import catalog
from perf.bench import check, contenders, models
from perf.bench.subject import Subject
from perf.dora.ops import dropout
from perf.dora.ops.projections import Settings
from perf.dora.ops.torch_backend import TorchBackend
from perf.errors import InputError
from tests.bench.helpers import NARROW, failures, measure, narrow, saved_llama, small_plan
from tests.dora.helpers import DEVICES


def subject_of(**flags):
    workload = small_plan(**flags).workload
    return Subject(models.find_blueprint(workload), workload, torch.device("cpu"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("precision", "phase"), [("fp32", "step"), ("bf16", "gradient"), ("bf16", "inference")]
)
def test_every_implementation_runs_on_nf4(precision, phase, device, tmp_path, bitsandbytes):
    names = "peft,peft_paper,lora,factored,fused,fused_reuse,fused_adapter_dropout,fused_layers,fused_lora"
    rows = measure(
        device,
        model=saved_llama(tmp_path),
        preset="qlora",
        precision=precision,
        phase=phase,
        impl=names,
        repeats=1,
    )
    assert failures(rows) == {} and rows["fused"]["backend"] != "peft"
    assert (rows["fused"]["quantization"], rows["fused"]["tags"]) == ("nf4", {"weights": "pretrained"})


@pytest.mark.parametrize("quantization", ["none", "nf4"])
def test_an_upcast_base_is_fp32_and_still_fuses(quantization, tmp_path, bitsandbytes):
    flags = {
        "model": saved_llama(tmp_path),
        "preset": "typical",
        "quantization": quantization,
        "upcast": True,
    }
    flags["precision"] = "bf16"
    assert subject_of(**flags).model.get_submodule("base_model.model.head").weight.dtype == torch.float32
    rows = measure(repeats=1, **flags)
    assert failures(rows) == {} and rows["fused_reuse"]["backend"] != "peft" and rows["peft"]["upcast"]


@pytest.mark.parametrize(
    "model", ["linear-512x512", "SmolLM2-135M", "Qwen2.5-7B", "Gemma3-27B", "Qwen3.5-27B"]
)
def test_random_nf4_weights_are_four_bits_in_an_otherwise_equal_model(model, monkeypatch, bitsandbytes):
    layers = None if model.startswith("linear") else narrow(model, monkeypatch) and 1
    plain, quantized = (subject_of(model=model, layers=layers, quantization=q) for q in ("none", "nf4"))
    for dense, packed in zip(plain.layers, quantized.layers, strict=True):
        assert packed.base_layer.weight.quant_state.quant_type == "nf4"
        assert 8 * packed.base_layer.weight.nbytes == dense.base_layer.weight.nbytes
    torch.testing.assert_close(dict(quantized.model.named_buffers()), dict(plain.model.named_buffers()))
    assert dict(quantized.model.named_parameters()).keys() == dict(plain.model.named_parameters()).keys()
    spreads = [subject.model(subject.inputs).std().item() for subject in (plain, quantized)]
    assert 0.3 < spreads[0] / spreads[1] < 3


def test_a_models_own_quantization_counts(tmp_path, bitsandbytes):
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = AutoModelForCausalLM.from_pretrained(
        saved_llama(tmp_path), quantization_config=nf4, device_map="cpu"
    )
    model.save_pretrained(folder := tmp_path / "four bits")
    rows = measure(model=str(folder), preset="typical", repeats=1)
    assert failures(rows) == {} and rows["peft"]["quantization"] == "nf4"
    assert "--quantization nf4" in rows["peft"]["command"] and rows["peft"]["tags"] == {
        "weights": "pretrained"
    }
    with pytest.raises(InputError, match="stored in nf4, which --quantization none cannot undo"):
        measure(model=str(folder), quantization="none")

    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "gptq"}})
    )
    with pytest.raises(InputError, match="stored in gptq, which cannot be measured"):
        measure(model=str(folder))


def test_only_the_targets_are_adapted(tmp_path):
    folder = saved_llama(tmp_path)
    adapted = {name.split(".")[-4] for name in subject_of(model=folder, targets="v_proj, up_proj").trained}
    assert adapted == {"up_proj", "v_proj"}

    def stored(targets):
        row = measure(model=folder, targets=targets, impl="fused", repeats=1)["fused"]
        return row["status"], row["target_modules"], row["workload_id"]

    assert stored("v_proj,q_proj")[:2] == ("ok", "q_proj,v_proj")
    assert stored("q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj") == stored(None)
    with pytest.raises(InputError, match=r"no layer named c_attn.*down_proj, gate_proj"):
        stored("q_proj,c_attn")


@pytest.mark.parametrize(("name", "dtype"), [("peft", torch.bfloat16), ("peft_paper", torch.float32)])
def test_the_papers_baseline_multiplies_its_identity_matrix_in_fp32(name, dtype):
    subject, seen = subject_of(precision="bf16"), {}
    subject.layers[0].lora_A["default"].register_forward_hook(
        lambda _, x, y: seen.update({x[0].shape: y.dtype})
    )
    with contenders.install(name, subject, "torch") as contender, subject.autocast():
        contender.forward(subject.inputs)
    assert seen == {(96, 96): dtype, (1, 24, 96): torch.bfloat16}
    assert "get_lora_weight" not in vars(subject.magnitudes()[0])


@pytest.mark.parametrize("name", ["Qwen/Qwen2.5-7B", "Qwen/Qwen2.5-7B-Instruct"])
def test_a_hub_id_without_its_weights_takes_the_catalogs_shape_and_says_so(name, monkeypatch, capsys):
    narrow("Qwen2.5-7B", monkeypatch)
    row = measure(model=name, layers=1, impl="fused", repeats=1)["fused"]
    assert (row["status"], row["model"], row["tags"]) == ("ok", name, {"weights": "random"})
    assert "cannot be had" in capsys.readouterr().err


def test_a_config_without_its_weights_is_enough_only_for_the_catalogs_models(monkeypatch):
    config = models.AutoConfig.for_model("qwen2", **narrow("Qwen2.5-7B", monkeypatch).config)
    monkeypatch.setattr(models.AutoConfig, "from_pretrained", lambda *_, **__: config)
    flags = {"layers": 1, "impl": "fused", "repeats": 1}
    assert measure(model="Qwen/Qwen2.5-7B", **flags)["fused"]["tags"] == {"weights": "random"}
    assert catalog.find("someone/Qwen2.5-7B") is None
    with pytest.raises(InputError, match="could not be loaded"):
        measure(model="someone/Qwen2.5-7B", **flags)


def test_missing_weights_are_not_called_pretrained(tmp_path):
    file = tmp_path / "config.json"
    saved_llama(tmp_path, layers=1)
    file.write_text(json.dumps(json.loads(file.read_text()) | {"num_hidden_layers": 2}))
    assert measure(model=str(tmp_path), impl="fused", repeats=1)["fused"]["tags"] == {
        "weights": "partly random"
    }


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("factor", "status"), [(1, "ok"), (1.08, "mismatch")])
def test_on_a_deep_bf16_model_a_gradient_that_is_8_percent_off_is_caught(
    factor, status, device, tmp_path, monkeypatch
):
    backward = TorchBackend.compose_backward

    def planted(*arguments):
        dz, dgain = backward(*arguments)
        return dz, factor * dgain

    monkeypatch.setattr(TorchBackend, "compose_backward", planted)
    # Weights this large amplify rounding as a trained model's do: over all layers, the fault would pass.
    folder = saved_llama(tmp_path, layers=16, initializer_range=0.16)
    flags = {
        "model": folder,
        "precision": "bf16",
        "impl": "fused",
        "backend": "torch",
        "repeats": 1,
        "grad_accum": 1,
    }
    assert measure(device, **flags)["fused"]["status"] == status
    if factor > 1 and device == "cpu":
        whole = subject_of(**flags)
        errors = check.relative_errors(
            check.observe(whole, whole.model), check.observe_reference(whole, "peft", "torch")
        )
        assert 2 * errors["magnitude gradient"] > factor - 1


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_check_does_not_depend_on_how_dropout_draws_for_a_dtype(precision, monkeypatch):
    def as_on_cuda(x, p, *_):
        drawn = torch.rand(x.element_size(), *x.shape)[-1]
        return x * (drawn >= p) / (1 - p)

    monkeypatch.setattr(torch.nn.functional, "dropout", as_on_cuda)
    monkeypatch.setattr(dropout, "_pefts_mask", lambda like, p: as_on_cuda(torch.ones_like(like), p) != 0)
    assert failures(measure(dropout=0.3, precision=precision)) == {}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_adapter_dropout_is_checked_against_its_own_formula(precision, device, tmp_path, monkeypatch):
    flags = {"model": saved_llama(tmp_path), "precision": precision, "dropout": 0.3, "checkpointing": True}
    flags |= {"impl": "fused_reuse,fused_adapter_dropout", "repeats": 1}
    assert failures(measure(device, **flags)) == {}
    monkeypatch.setattr(Settings, "drops_from_base", True)
    assert list(failures(measure(device, **flags))) == ["fused_adapter_dropout"]


def test_axolotl_is_refused_where_it_is_not_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "axolotl", None)
    with pytest.raises(InputError, match=r"pip install --no-deps axolotl"):
        measure(impl="peft,axolotl")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_axolotl_passes_the_check_of_its_formula(precision, tmp_path):
    pytest.importorskip("axolotl")
    rows = measure(model=saved_llama(tmp_path), precision=precision, dropout=0.3, impl="axolotl", repeats=1)
    assert failures(rows) == {} and rows["axolotl"]["backend"] == "axolotl"


def test_the_check_reaches_a_hybrid_models_first_attention_layer(monkeypatch):
    narrow("Qwen3.5-27B", monkeypatch)
    row = measure(model="Qwen3.5-27B", layers=5, targets="q_proj", impl="fused", repeats=1, seq_len=4)[
        "fused"
    ]
    assert row["status"] == "ok" and row["gradient_error"] < 1e-4


def test_a_model_that_cannot_be_cut_short_is_checked_whole(tmp_path):
    sizes = NARROW | {"hidden_size": 32, "head_dim": 8, "num_hidden_layers": 6, "num_kv_shared_layers": 2}
    sizes |= {"vocab_size_per_layer_input": 200, "hidden_size_per_layer_input": 8, "laurel_rank": 4}
    config = AutoConfig.for_model(
        "gemma3n_text", layer_types=["sliding_attention", "full_attention"] * 3, **sizes
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    row = measure(model=str(tmp_path), impl="fused", repeats=1, seq_len=4)["fused"]
    assert row["status"] == "ok" and row["gradient_error"] < 1e-4


@pytest.mark.parametrize("flags", [{"impl": "axolotl_blocks"}, {"liger": True}])
def test_tritons_kernels_are_refused_on_a_cpu(flags, tmp_path):
    with pytest.raises(InputError, match="cannot run on a CPU"):
        measure(model=saved_llama(tmp_path), **flags)


@pytest.mark.parametrize("device", DEVICES)
def test_axolotls_blocks_pass_the_check_of_their_masks(device, tmp_path, monkeypatch):
    """On a CPU, with PyTorch in place of its two activation kernels."""
    lora = pytest.importorskip("axolotl.kernels.lora")

    def backward(dh, gate, up):
        opened = torch.nn.functional.silu(gate)
        return opened * up, torch.ops.aten.silu_backward(dh * up, gate), dh * opened

    if device == "cpu":
        monkeypatch.setattr(lora, "swiglu_forward", lambda gate, up: torch.nn.functional.silu(gate) * up)
        monkeypatch.setattr(lora, "swiglu_backward", backward)
        monkeypatch.setattr("perf.bench.runner.admit", lambda plan, *_: plan)
    row = measure(device, model=saved_llama(tmp_path), dropout=0.3, checkpointing=True, impl="axolotl_blocks")
    assert failures(row) == {} and row["axolotl_blocks"]["profile_ms"]["base products"] > 0


def test_fused_lora_under_checkpointing_has_one_base_product_fewer_a_block(tmp_path, monkeypatch):
    monkeypatch.setattr("perf.bench.breakdown.OPERATORS_KEPT", None)
    flags = {"model": saved_llama(tmp_path, intermediate_size=96), "checkpointing": True, "grad_accum": 1}
    rows = measure(impl="lora,fused_lora,fused_layers", repeats=1, **flags)
    products = {
        name: sum(
            o["calls"] for o in row["operators"] if o["part"] == "base products" and "mm" in o["operator"]
        )
        for name, row in rows.items()
    }
    assert products["lora"] == products["fused_layers"] == products["fused_lora"] + 2
