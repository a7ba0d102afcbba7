"""The families of models whose shape can be counted from a config, and how each differs from Llama.

A test builds every one in transformers and compares. Any other is refused, since it would be miscounted.
"""

from collections.abc import Mapping
from typing import Any

from perf.errors import InputError

UNGATED = (
    *("gpt2", "gpt_neox", "gptj", "gpt_bigcode", "opt", "bloom", "falcon", "phi", "mpt"),
    *("starcoder2", "nemotron", "persimmon", "arcee", "apertus"),
)
GATED = (
    *("llama", "llama4_text", "mistral", "ministral", "ministral3", "mixtral", "phi3", "phimoe", "gpt_oss"),
    *("qwen2", "qwen2_moe", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3", "qwen3_moe", "qwen3_next"),
    *("qwen3_vl_text", "qwen3_vl_moe_text", "qwen3_5_text", "qwen3_5_moe_text"),
    *(
        "gemma",
        "gemma2",
        "gemma3_text",
        "gemma4_text",
        "vaultgemma",
        "deepseek_v2",
        "deepseek_v3",
        "minicpm3",
        "minimax_m2",
    ),
    *("glm", "glm4", "glm4_moe", "glm4_moe_lite", "ernie4_5", "ernie4_5_moe", "granite", "granitemoe"),
    *("olmo", "olmo2", "olmo3", "olmoe", "cohere", "cohere2", "exaone4", "exaone_moe", "smollm3", "stablelm"),
    *("seed_oss", "internlm3", "helium", "bitnet", "hunyuan_v1_dense"),
)
# These keep their language model's dimensions at the top of the config, or did so in older releases.
FLAT = {"qwen2_vl": "qwen2_vl_text", "qwen2_5_vl": "qwen2_5_vl_text"}
# A saved config leaves out what equals its family's default.
_GEMMAS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
DEFAULTS = {
    "gemma3_text": _GEMMAS | {"vocab_size": 262_208},
    "gemma4_text": _GEMMAS | {"vocab_size": 262_144, "global_head_dim": 512},
}
TIED_BY_DEFAULT = (
    "gpt2",
    "gpt_bigcode",
    "opt",
    "bloom",
    "falcon",
    "gemma",
    "starcoder2",
    "cohere",
    "mpt",
    "vaultgemma",
    "smollm3",
    "ernie4_5",
)
FULL_ATTENTION_EVERY = {
    "gemma2": 2,
    "gemma3_text": 6,
    "gemma4_text": 6,
    "cohere2": 4,
    "gpt_oss": 2,
    "olmo3": 4,
    "exaone4": 4,
}
# Beside a block's two norms, these have one on the queries and the keys, or one after each half of the block.
NORMED_QUERIES = (
    "qwen3",
    "gemma3",
    "gemma4",
    "apertus",
    "olmo2",
    "olmo3",
    "olmoe",
    "exaone",
    "hunyuan",
    "minimax",
)
NORMED_OUTPUTS = ("gemma2", "gemma3_text", "gemma4_text", "glm4")
BIASED_ATTENTION, PARTLY_ROTATED = ("qwen2",), ("phi3",)
# Their activation is a formula of many operations, which saves about so many more tensors in fp32.
ACTIVATIONS_IN_PYTHON = {"apertus": 2, "gpt2": 3, "gptj": 3, "phi": 3}
ALWAYS_A_SHARED_EXPERT = ("llama4_text",)
# PEFT 0.22 takes all-linear, and the names of an MLP's layers, to include routed experts, but not here.
EXPERTS_LEFT_ALONE = ("gpt_oss", "granitemoe", "qwen3_5_moe_text", "llama4_text", "phimoe")
ROUTER_LEFT_ALONE = ("gpt_oss", "granitemoe", "qwen3_5_moe_text")
# Linear layers go by Llama's names, but in these families. Several that share a name are one fused layer.
LLAMAS_NAMES = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
OTHER_NAMES = {
    **dict.fromkeys(("gpt2", "gpt_bigcode"), (*["c_attn"] * 3, "c_proj", "", "c_fc", "c_proj")),
    **dict.fromkeys(
        ("gpt_neox", "bloom", "falcon", "persimmon"),
        (*["query_key_value"] * 3, "dense", "", "dense_h_to_4h", "dense_4h_to_h"),
    ),
    "opt": (*LLAMAS_NAMES[:3], "out_proj", "", "fc1", "fc2"),
    "phi": (*LLAMAS_NAMES[:3], "dense", "", "fc1", "fc2"),
    "phi3": (*["qkv_proj"] * 3, "o_proj", *["gate_up_proj"] * 2, "down_proj"),
    **dict.fromkeys(("glm", "glm4"), (*LLAMAS_NAMES[:4], *["gate_up_proj"] * 2, "down_proj")),
    "starcoder2": (*LLAMAS_NAMES[:4], "", "c_fc", "c_proj"),
    "gptj": (*LLAMAS_NAMES[:3], "out_proj", "", "fc_in", "fc_out"),
    "mpt": (*["Wqkv"] * 3, "out_proj", *LLAMAS_NAMES[4:]),
}


def of(config: Mapping[str, Any]) -> str:
    """Empty for a config that only lists dimensions, which then describe a Llama."""
    family = str(config.get("model_type") or "")
    family = FLAT.get(family, family)
    if config.get("is_encoder_decoder"):
        raise InputError(f"This {family[:40]} model is an encoder-decoder, and only decoders can be counted.")
    if family and family not in (*GATED, *UNGATED):
        raise InputError(
            f"The architecture {family[:40]!r} cannot be counted from its config. `dorabench estimate` "
            "follows the real model, if it is a causal language model that transformers knows. If its blocks "
            "are Llama's, leave model_type out."
        )
    return family


def layer_names(family: str) -> dict[str, str]:
    """By Llama's."""
    return dict(zip(LLAMAS_NAMES, OTHER_NAMES.get(family, LLAMAS_NAMES), strict=True))
