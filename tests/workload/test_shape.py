import re

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModel, AutoModelForCausalLM

from perf import catalog
from perf.errors import InputError
from perf.workload import families
from perf.workload.shape import known_shape, shape_of, shape_text

GEMMAS_PAIR = ["sliding_attention", "full_attention"]
POSITIONS = re.compile("wpe|embed_positions")
# transformers cannot build these from their defaults alone.
NO_DEFAULT = {
    **{family: {"head_dim": 128} for family in ("ministral", "hunyuan_v1_dense")},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "nemotron": {"num_key_value_heads": 8},
}


@pytest.mark.parametrize("name", [name for name, entry in catalog.models().items() if entry.dora_params])
def test_shapes_give_the_papers_adapter_counts(name):
    linears = [matrix for block in known_shape(name).blocks for matrix in block.linears]
    assert len(linears) == catalog.models()[name].dora_modules
    assert (
        sum(384 * (m.inputs + m.outputs) + m.outputs for m in linears) == catalog.models()[name].dora_params
    )


def built_parameters(config):
    """The matrices, since biases, norms and learned positions are not counted."""
    with torch.device("meta"):
        has_head = type(config) in AutoModelForCausalLM._model_mapping
        model = (AutoModelForCausalLM if has_head else AutoModel).from_config(config)
    counted = [p.numel() for name, p in model.named_parameters() if p.ndim > 1 and not POSITIONS.search(name)]
    untied = not (has_head or getattr(config, "tie_word_embeddings", False))
    return sum(counted) + untied * config.hidden_size * config.vocab_size


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in (*families.GATED, *families.UNGATED) if family in CONFIG_MAPPING),
        ("llama4_text", {"num_local_experts": 128, "interleave_moe_layer_step": 2}),
        ("qwen3_moe", {"mlp_only_layers": [0, 1, 2]}),
        (
            "gemma4_text",
            {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "layer_types": 3 * GEMMAS_PAIR},
        ),
        (
            "gemma4_text",
            {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
        ),
        ("qwen2_moe", {"decoder_sparse_step": 2}),
    ],
)
def test_a_config_gives_the_parameters_that_transformers_builds(family, changes):
    config = AutoConfig.for_model(family, num_hidden_layers=6, **NO_DEFAULT.get(family, {}), **changes)
    assert shape_of(config.to_dict()).params == pytest.approx(built_parameters(config), rel=0.005)


@pytest.mark.parametrize(
    ("family", "cause"),
    [("jamba", "'jamba' cannot be"), ("bert", "'bert' cannot be"), ("t5", "encoder-decoder")],
)
def test_an_architecture_that_would_be_miscounted_is_refused_by_name(family, cause):
    with pytest.raises(InputError, match=cause):
        shape_of(AutoConfig.for_model(family).to_dict())


@pytest.mark.parametrize(
    ("name", "billions"), [("Qwen3.6-35B-A3B", 34.7), ("Qwen3.5-VL-397B-A17B", 396.4), ("GPT25B", 29.3)]
)
def test_large_models_have_their_published_sizes(name, billions):
    assert known_shape(name).params / 1e9 == pytest.approx(billions, abs=0.1)


@pytest.mark.parametrize(
    ("config", "cause"),
    [({"hidden_size": 8}, "lacks num_hidden_layers"), ([], "JSON object"), ({"n_embd": "8"}, "n_embd must")],
)
def test_a_config_that_is_not_enough_says_what_it_lacks(config, cause):
    with pytest.raises(InputError, match=cause):
        shape_of(config)


@pytest.mark.parametrize(
    ("device", "gpu"),
    [
        *[("NVIDIA H20", "H20"), ("nvidia h200", "H200"), ("NVIDIA B200", "B200"), ("gb200", "GB200")],
        *[
            ("NVIDIA A100-SXM4-40GB", "A100 40GB"),
            ("NVIDIA H100 PCIe", "H100 PCIe"),
            ("A100", "A100"),
            ("GH200", "GH200"),
        ],
    ],
)
def test_device_names_resolve_only_to_the_same_device(device, gpu):
    assert catalog.gpu_name(device) == gpu


DEEPSEEK_V3 = AutoConfig.for_model("deepseek_v3").to_dict() | {"first_k_dense_replace": 0}


@pytest.mark.parametrize(
    ("dense", "billions"),
    [
        ({}, 704),
        ({"moe_layer_freq": [0] * 3 + [1] * 58}, 671),
        ({"mlp_only_layers": [0, 1, 2]}, 671),
        ({"moe_layer_freq": 2}, 376),
        ({"moe_layer_freq": [1, 0] * 30 + [1], "mtp_num_layers": 1}, 376),
    ],
)
def test_only_the_layers_that_have_experts_count_them(dense, billions):
    assert round(known_shape("any", shape_text(DEEPSEEK_V3 | dense)).params / 1e9) == billions


def test_a_pattern_of_experts_must_cover_the_layers():
    with pytest.raises(InputError, match="each of the 61 layers"):
        shape_of(DEEPSEEK_V3 | {"moe_layer_freq": [0, 1]})


def test_gemmas_sparse_config_is_filled_in_with_its_defaults():
    sizes = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    config = {
        "model_type": "gemma3",
        "text_config": {"model_type": "gemma3_text", **sizes},
        "vision_config": {"a": 1},
    }
    assert shape_of(config) == known_shape("google/gemma-3-4b-it") and shape_of(config).has_vision_tower


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        *(("Qwen/Qwen2.5-0.5B", 0.49), ("Qwen/Qwen2.5-3B-Instruct", 3.09), ("Qwen/Qwen3-0.6B", 0.6)),
        *(("Qwen/Qwen3-1.7B", 1.72), ("Qwen/Qwen3-14B", 14.77), ("microsoft/Phi-4-mini-instruct", 3.84)),
        *(("meta-llama/Meta-Llama-3-8B-Instruct", 8.03), ("mistralai/Mistral-7B-Instruct-v0.3", 7.25)),
    ],
)
def test_popular_models_are_known_by_their_hub_ids(name, billions):
    assert known_shape(name).params / 1e9 == pytest.approx(billions, abs=0.01)
