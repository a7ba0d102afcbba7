import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from perf import catalog
from perf.bench.models import CatalogBlueprint, HubBlueprint, adaptable, find_blueprint
from perf.errors import InputError
from perf.workload.families import OTHER_NAMES
from perf.workload.request import Device, Request, plan_for
from perf.workload.shape import known_shape, shape_of
from tests.bench.helpers import failures, measure, narrow, small_plan

PAPER_MODELS = [name for name, entry in catalog.models().items() if entry.dora_params]


@pytest.mark.parametrize("name", PAPER_MODELS)
def test_catalog_shapes_give_the_papers_adapter_counts(name):
    workload = plan_for(Request(model=name), Device("cpu", "CPU", 1, "fp32")).workload
    built = find_blueprint(workload).build(workload, torch.device("meta"))
    linears = [layer.weight.shape for layer in adaptable(built).values()]
    entry = catalog.models()[name]
    assert len(linears) == entry.dora_modules
    assert sum(384 * (i + o) + o for o, i in linears) == entry.dora_params


@pytest.mark.parametrize(
    "name", {entry.model_type: name for name, entry in catalog.models().items()}.values()
)
def test_every_catalog_architecture_runs(name, monkeypatch):
    narrow(name, monkeypatch)
    rows = measure(model=name, layers=4, checkpointing=True, impl="fused_reuse", repeats=1, seq_len=8)
    assert failures(rows) == {}
    row = rows["fused_reuse"]
    assert (row["backend"], row["layers"], row["tags"]) == ("torch", 4, {"weights": "random"})


def test_a_folder_runs_with_its_weights_or_with_random_ones(tmp_path):
    config = AutoConfig.for_model("gpt2", n_embd=32, n_layer=2, n_head=2, n_positions=32, vocab_size=99)
    folder = tmp_path / "my model"
    config.save_pretrained(folder)
    assert measure(model=str(folder), impl="fused")["fused"]["tags"] == {"weights": "random"}

    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    rows = measure(model=str(folder), layers=1, phase="step")
    assert failures(rows) == {} and rows["fused"]["tags"] == {"weights": "pretrained"}
    with pytest.raises(InputError, match="--seq-len 32 or less"):
        measure(model=str(folder), seq_len=33)


def test_a_folder_without_a_causal_model_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"no usable config\.json"):
        measure(model=str(tmp_path))
    AutoConfig.for_model("t5").save_pretrained(tmp_path)
    with pytest.raises(InputError, match="not a causal language model"):
        measure(model=str(tmp_path))


def test_of_a_vision_language_model_the_language_half_runs(tmp_path):
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = {**small, "model_type": "llama", "vocab_size": 99}
    config = AutoConfig.for_model("idefics3", text_config=text, vision_config=small, pad_token_id=0)
    config.save_pretrained(tmp_path)
    assert failures(measure(model=str(tmp_path), checkpointing=True, impl="peft,fused")) == {}


@pytest.mark.parametrize("name", catalog.models())
def test_the_arithmetic_knows_each_catalog_models_layers_by_name(name):
    assert known_shape(name).layer_names == CatalogBlueprint(name).layer_names().keys()


@pytest.mark.parametrize("family", OTHER_NAMES)
def test_the_arithmetic_knows_other_families_names(family):
    config = AutoConfig.for_model(family, num_hidden_layers=1)
    blueprint = HubBlueprint(small_plan(model="some/model").workload, config)
    # As PEFT finds them. Falcon's are a subclass, which the benchmark does not adapt.
    modules = blueprint.on_meta().body.named_modules()
    names = {name.rpartition(".")[2] for name, m in modules if isinstance(m, torch.nn.Linear | Conv1D)}
    assert shape_of(config.to_dict()).layer_names == names
