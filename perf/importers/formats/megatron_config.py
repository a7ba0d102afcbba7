"""A Megatron run's arguments, as this project's columns, tags and shape."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from perf import catalog
from perf.errors import InputError
from perf.importers.parsed import TAG_PREFIX, Record, assumed
from perf.workload.shape import known_shape, shape_of, shape_text

# Each with Megatron's names for it, the preferred first.
COLUMNS = {
    "num_gpus": ("world_size",),
    "seq_len": ("seq_length", "sequence_length"),
    "batch": ("micro_batch_size",),
    "global_batch": ("global_batch_size",),
    "grad_accum": ("micro_batches",),
}
TAGS = {
    "tp": ("tensor_model_parallel_size",),
    "pp": ("pipeline_model_parallel_size",),
    "cp": ("context_parallel_size",),
    "ep": ("expert_model_parallel_size", "moe_expert_parallel_size"),
    "zero_stage": ("zero_stage",),
}
CONFIG = {
    "hidden_size": ("hidden_size",),
    "num_hidden_layers": ("num_layers",),
    "num_attention_heads": ("num_attention_heads",),
    "num_key_value_heads": ("num_key_value_heads", "num_query_groups"),
    "head_dim": ("kv_channels",),
    "intermediate_size": ("ffn_hidden_size",),
    "vocab_size": ("padded_vocab_size", "vocab_size"),
    "num_experts": ("num_moe_experts", "num_experts"),
    "num_experts_per_tok": ("moe_router_topk", "topk"),
    "moe_intermediate_size": ("moe_ffn_hidden_size",),
    "shared_expert_intermediate_size": ("moe_shared_expert_intermediate_size",),
    **{name: (name,) for name in ("q_lora_rank", "kv_lora_rank", "v_head_dim")},
    "qk_nope_head_dim": ("qk_head_dim",),
    "qk_rope_head_dim": ("qk_pos_emb_head_dim",),
    "mtp_num_layers": ("mtp_num_layers",),
}
FP8_RECIPES = {"mxfp8": "fp8-mx", "tensorwise": "fp8-cs"}


def describe(arguments: Mapping[str, str]) -> Record:
    on = {name for name, value in arguments.items() if value not in ("False", "None")}
    columns: dict[str, Any] = _counts(arguments, COLUMNS)
    ways = _counts(arguments, TAGS)
    if "use_distributed_optimizer" in on:
        ways.setdefault("zero_stage", 1)
    if "num_gpus" not in columns and columns.keys() >= {"global_batch", "batch", "grad_accum"}:
        replicas = columns["global_batch"] // max(1, columns["batch"] * columns["grad_accum"])
        columns["num_gpus"] = replicas * ways.get("tp", 1) * ways.get("pp", 1) * ways.get("cp", 1) or None

    if "fp4" in on:
        columns["precision"] = "fp4"
    elif on & {"fp8", "fp8_hybrid", "fp8_e4m3"}:
        columns["precision"] = FP8_RECIPES.get(arguments.get("fp8_recipe", ""), "fp8")
    elif arguments.keys() & {"fp16", "bf16"}:
        otherwise = "fp32" if arguments.keys() >= {"fp16", "bf16"} else None
        columns["precision"] = next((name for name in ("bf16", "fp16") if name in on), otherwise)
    recompute = arguments.get("recompute_granularity")
    if recompute != "selective" and (recompute or "checkpoint_activations" in arguments):
        columns["checkpointing"] = recompute == "full" or "checkpoint_activations" in on

    columns |= {TAG_PREFIX + name: str(value) for name, value in ways.items()}
    if recompute == "selective":
        columns[f"{TAG_PREFIX}recompute"] = recompute
    with suppress(InputError):  # too little for a shape
        shape = shape_text(_config(arguments, on))
        columns |= {"shape": shape} | assumed(model=_name(shape))
    return columns


def _counts(arguments: Mapping[str, str], table: Mapping[str, tuple[str, ...]]) -> dict[str, int]:
    """Megatron-DeepSpeed prints some as lists of one."""
    texts = [(key, arguments.get(name, "").strip("[]")) for key, names in table.items() for name in names]
    return {key: int(text) for key, text in reversed(texts) if text.isdecimal() and len(text) < 13}


def _config(arguments: Mapping[str, str], on: set[str]) -> dict[str, Any]:
    config: dict[str, Any] = _counts(arguments, CONFIG)
    if arguments.get("group_query_attention") == "False":  # num_query_groups then shows an unused default
        config.pop("num_key_value_heads", None)
    if "multi_latent_attention" not in on:
        config.pop("kv_lora_rank", None)
    pattern = arguments.get("moe_layer_freq") or arguments.get("expert_interval")
    if config.get("num_experts", 0) > 1 and pattern not in (None, "None", "1"):
        config["moe_layer_freq"] = _layer_pattern(str(pattern))
    return config | {
        "gated_ffn": bool(on & {"swiglu", "gated_linear_unit"}),
        "tie_word_embeddings": arguments.get("untie_embeddings_and_output_weights") == "False",
    }


def _layer_pattern(text: str) -> int | list[int]:
    """An interval, a list, or a sum of lists as on Megatron's command line: ([0]*3+[1]*58)."""
    if re.fullmatch(r"\d{1,4}", text):
        return int(text)
    terms = [re.fullmatch(r"\[([01, ]+)\](?:\*(\d{1,4}))?", term) for term in text.strip("()").split("+")]
    if not all(terms):
        raise InputError(f"moe_layer_freq {text!r} is not understood")
    return [int(bit) for term in terms if term for bit in re.findall("[01]", term[1]) * int(term[2] or 1)]


@lru_cache
def _name(config: str) -> str:
    """The catalog's for exactly this shape, or else a description."""
    shape = shape_of(json.loads(config))
    described = f"{len(shape.blocks)} layers of width {shape.hidden}, {shape.params / 1e9:.1f}B"
    return next((name for name in catalog.stored_names().values() if known_shape(name) == shape), described)
