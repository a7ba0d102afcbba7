import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from perf.errors import InputError
from perf.estimate.job import find_gpu
from perf.workload import families, models
from perf.workload.shape import known_shape, shape_of


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("meta-llama/Llama-3.1-70B-Instruct", 70.6),
        ("Qwen/Qwen2.5-Coder-1.5B", 1.5),
        ("Qwen/Qwen2.5-Coder-7B-Instruct", 7.6),
        ("Qwen/Qwen2.5-Coder-14B", 14.8),
        ("Qwen/Qwen2.5-Coder-32B", 32.8),
        ("Qwen/Qwen3.5-9B", 9.0),
        ("Qwen/Qwen3-30B-A3B", 30.5),
        ("openai/gpt-oss-20b", 20.9),
    ],
)
def test_a_model_is_known_by_its_id_and_its_name_without_the_hub(name, billions):
    assert round(known_shape(name).params / 1e9, 1) == billions
    assert known_shape(name.partition("/")[2]) == known_shape(name) and models.own_config(name) is None


@pytest.mark.parametrize("family", [*families.EXPERTS_LEFT_ALONE, "qwen3_moe", "mixtral"])
def test_all_linear_includes_experts_and_their_router_only_where_peft_does(family):
    config = AutoConfig.for_model(family, num_hidden_layers=4)
    with torch.device("meta"):
        model = get_peft_model(
            AutoModelForCausalLM.from_config(config), LoraConfig(target_modules="all-linear")
        )
    adapted = {name.split(".lora_A")[0].rpartition(".")[2] for name, _ in model.named_parameters()}
    shape = shape_of(config.to_dict())
    assert bool(shape.targeted_experts("all-linear")) == ("experts" in adapted)
    assert ("gate" in shape.layer_names) == bool(adapted & {"gate", "router"})
    assert not shape.targeted_experts("q_proj,v_proj")


def test_an_unknown_model_says_how_to_go_on():
    with pytest.raises(InputError, match=r"whole Hugging Face id.*config\.json"):
        models.runnable_name("Qwen3-9B")


def test_a_part_of_a_gpus_name_offers_the_gpus_that_have_it():
    with pytest.raises(InputError, match=r"Did you mean A100 40GB, A100 80GB\?"):
        find_gpu("A100")
