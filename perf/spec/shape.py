"""A language model's dimensions, from a Hugging Face config read as plain JSON."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from perf import catalog
from perf.errors import InputError
from perf.spec.models import linear_features

# Each dimension, under the names that model families give it.
NAMES = {
    "hidden": ("hidden_size", "n_embd", "d_model"),
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "heads": ("num_attention_heads", "n_head", "n_heads"),
    "vocab": ("vocab_size",),
    "kv_heads": ("num_key_value_heads", "num_kv_heads"),
    "head_dim": ("head_dim",),
    "ffn": ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"),
    "experts": ("num_experts", "num_local_experts", "n_routed_experts"),
    "chosen_experts": ("num_experts_per_tok", "experts_per_token"),
    "expert_ffn": ("moe_intermediate_size",),
    "shared_ffn": ("shared_expert_intermediate_size",),
    "shared_experts": ("n_shared_experts", "num_shared_experts"),
    "dense_layers": ("first_k_dense_replace",),
    "attention_interval": ("full_attention_interval",),
    # Megatron's name only: transformers ships these layers with some models, but does not train them.
    "mtp_layers": ("mtp_num_layers",),
    **{
        name: (name,)
        for name in (
            *("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim"),
            *("linear_value_head_dim", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim"),
            *("qk_rope_head_dim", "v_head_dim"),
        )
    },
}
ESSENTIAL = ("hidden", "layers", "heads", "vocab")
SWITCHES = (
    *("model_type", "tie_word_embeddings", "gated_ffn", "multi_query"),
    *("moe_layer_freq", "mlp_only_layers"),
)
UNGATED = (
    *("gpt2", "gpt_neo", "gpt_neox", "gptj", "gpt_bigcode", "opt", "bloom", "falcon", "phi", "mpt"),
    *("starcoder2", "nemotron"),
)
# A saved config leaves out what equals its family's default.
TIED_BY_DEFAULT = (
    "gpt2",
    "gpt_neo",
    "gpt_bigcode",
    "opt",
    "bloom",
    "falcon",
    "gemma",
    "starcoder2",
    "cohere",
)
MAX_LAYERS = 10_000
ALL_LINEAR = "all-linear"
# Linear layers go by Llama's names, but in these families. Several that share a name are one fused layer.
LLAMAS_NAMES = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
OTHER_NAMES = {
    **dict.fromkeys(("gpt2", "gpt_bigcode"), (*["c_attn"] * 3, "c_proj", "", "c_fc", "c_proj")),
    **dict.fromkeys(
        ("gpt_neox", "bloom"),
        (*["query_key_value"] * 3, "dense", "", "dense_h_to_4h", "dense_4h_to_h"),
    ),
    "opt": (*LLAMAS_NAMES[:3], "out_proj", "", "fc1", "fc2"),
    "phi": (*LLAMAS_NAMES[:3], "dense", "", "fc1", "fc2"),
    "phi3": (*["qkv_proj"] * 3, "o_proj", *["gate_up_proj"] * 2, "down_proj"),
}


@dataclass(frozen=True)
class Linear:
    name: str = field(compare=False)  # equal dimensions are the same shape, whatever a family calls them
    inputs: int
    outputs: int
    copies: int = 1  # experts
    used: int = 1  # by one token


@dataclass(frozen=True)
class Block:
    linears: tuple[Linear, ...]
    attention_width: int = 0  # of the queries; 0 where attention is not quadratic
    kv_width: int = 0  # of the keys and values together
    ffn_width: int = 0  # that one token passes through

    def adapted(self, targets: str | None = None) -> list[Linear]:
        """Routed experts are one stacked tensor, which PEFT's DoRA does not adapt."""
        names = target_names(targets)
        return [m for m in self.linears if m.copies == 1 and (not names or m.name in names)]


@dataclass(frozen=True)
class Shape:
    """With no blocks, only the parameter counts are known."""

    blocks: tuple[Block, ...] = ()
    hidden: int = 0
    heads: int = 0
    vocab: int = 0
    tied: bool = False
    gated: bool = True
    stated_params: float = 0
    stated_active_params: float = 0
    # Multi-token prediction: each predicts one token further ahead. Not among a model's published parameters.
    mtp_blocks: tuple[Block, ...] = ()

    @property
    def params(self) -> float:
        matrices = sum(m.inputs * m.outputs * m.copies for block in self.blocks for m in block.linears)
        return self.stated_params or matrices + self.hidden * self.vocab * (1 if self.tied else 2)

    @property
    def layer_names(self) -> set[str]:
        return {matrix.name for block in self.blocks for matrix in block.adapted()}

    @property
    def experts(self) -> int:
        return max((matrix.copies for block in self.blocks for matrix in block.linears), default=1)


def target_names(targets: str | None) -> set[str]:
    """Empty for every linear layer."""
    return set((targets or "").replace(",", " ").split()) - {ALL_LINEAR}


@lru_cache(maxsize=1024)
def known_shape(model: str, stored: str | None = None) -> Shape | None:
    """From the `shape` column if there is one, else from the model's name."""
    if features := linear_features(model):
        return Shape((Block((Linear("linear", *features),)),))
    try:
        config = json.loads(stored) if stored else catalog.configs().get(catalog.find(model) or "")
        return shape_of(config) if config else None
    except ValueError:
        return None


def shape_text(config: Mapping[str, Any]) -> str:
    """What `shape_of` reads of a config, for the `shape` column."""
    wanted = {*SWITCHES, *(name for names in NAMES.values() for name in names)}
    return json.dumps({k: v for k, v in config.items() if k in wanted and v is not None}, sort_keys=True)


def shape_of(config: Any) -> Shape:
    if not isinstance(config, Mapping):
        raise InputError("A model's config must be a JSON object.")
    config = _language_half(config)
    if "total_params" in config:
        total = _count(config, "total_params")
        return Shape(stated_params=total, stated_active_params=_count(config, "active_params") or total)

    size = {dimension: _dimension(config, dimension) for dimension in NAMES}
    family = str(config.get("model_type", ""))
    gated = bool(config.get("gated_ffn", family not in UNGATED))
    missing = [NAMES[dimension][0] for dimension in ESSENTIAL if not size[dimension]]
    missing += ["intermediate_size"] if gated and not (size["ffn"] or size["expert_ffn"]) else []
    missing += ["num_experts_per_tok"] if size["experts"] > 1 and not size["chosen_experts"] else []
    if missing:
        raise InputError(f"The model's config lacks {', '.join(missing)}.")
    if size["layers"] > MAX_LAYERS:
        raise InputError(f"The model's config has {size['layers']:,} layers; the limit is {MAX_LAYERS:,}.")
    if config.get("multi_query") and not size["kv_heads"]:
        size["kv_heads"] = 1

    renamed = dict(zip(LLAMAS_NAMES, OTHER_NAMES.get(family, LLAMAS_NAMES), strict=True))
    routed = _routed_layers(config, size)
    blocks = tuple(_block(size, index, gated, routed[index], renamed) for index in range(size["layers"]))
    # It is one more block like the last, behind a projection of the hidden state and the next token together.
    joining = Linear("eh_proj", 2 * size["hidden"], size["hidden"])
    mtp = (replace(blocks[-1], linears=(joining, *blocks[-1].linears)),) * min(
        size["mtp_layers"], len(blocks)
    )
    tied = bool(config.get("tie_word_embeddings", family.startswith(TIED_BY_DEFAULT)))
    return Shape(blocks, size["hidden"], size["heads"], size["vocab"], tied, gated, mtp_blocks=mtp)


def layer_count(config: Mapping[str, Any]) -> int:
    """0 if the config does not say."""
    return _dimension(_language_half(config), "layers")


def _language_half(config: Mapping[str, Any]) -> Mapping[str, Any]:
    nested = config.get("text_config") or config.get("llm_config")
    return {**config, **nested} if isinstance(nested, Mapping) else config


def _dimension(config: Mapping[str, Any], dimension: str) -> int:
    return next(filter(None, (_count(config, name) for name in NAMES[dimension])), 0)


def _count(config: Mapping[str, Any], name: str) -> int:
    value = config.get(name) or 0
    if not isinstance(value, int | float) or not 0 <= value < 1e15:
        raise InputError(f"In the model's config, {name} must be a positive number, not {value!r}.")
    return int(value)


def _routed_layers(config: Mapping[str, Any], size: Mapping[str, int]) -> list[bool]:
    """Whether each layer has experts. `moe_layer_freq` is a 1 or a 0 for each, or N for every Nth."""
    layers, pattern = range(size["layers"]), config.get("moe_layer_freq")
    if not isinstance(pattern, list):
        pattern = [index % (_count(config, "moe_layer_freq") or 1) == 0 for index in layers]
    dense = config.get("mlp_only_layers") or []
    if len(pattern) != len(layers) or not isinstance(dense, list):
        raise InputError(
            f"In the model's config, moe_layer_freq or mlp_only_layers does not fit {len(layers)} layers."
        )
    return [
        size["experts"] > 1 and i >= size["dense_layers"] and pattern[i] and i not in dense for i in layers
    ]


def _block(
    size: Mapping[str, int], index: int, gated: bool, routed: bool, renamed: Mapping[str, str]
) -> Block:
    hidden = size["hidden"]

    def ffn(width: int, copies: int = 1, used: int = 1) -> list[Linear]:
        up = [Linear(name, hidden, width, copies, used) for name in (*["gate_proj"] * gated, "up_proj")]
        return [*up, Linear("down_proj", width, hidden, copies, used)] if width else []

    mixer, attention_width, kv_width = _token_mixer(size, index)
    if routed:
        each = size["expert_ffn"] or size["ffn"] or 4 * hidden
        shared = size["shared_ffn"] or size["shared_experts"] * each
        router = Linear("gate", hidden, size["experts"])
        feed_forward = [router, *ffn(each, size["experts"], size["chosen_experts"]), *ffn(shared)]
        width = size["chosen_experts"] * each + shared
    else:
        feed_forward = ffn(width := size["ffn"] or 4 * hidden)
    linears = tuple(replace(m, name=renamed.get(m.name, m.name)) for m in (*mixer, *feed_forward))
    return Block(linears, attention_width, kv_width, width)


def _token_mixer(size: Mapping[str, int], index: int) -> tuple[list[Linear], int, int]:
    hidden, heads = size["hidden"], size["heads"]
    hybrid = size["linear_num_value_heads"] > 0
    if hybrid and (index + 1) % (size["attention_interval"] or 4):  # a gated delta net
        keys = size["linear_num_key_heads"] * size["linear_key_head_dim"]
        values = size["linear_num_value_heads"] * size["linear_value_head_dim"]
        widths = {
            "qkv": 2 * keys + values,
            "z": values,
            **dict.fromkeys("ba", size["linear_num_value_heads"]),
        }
        inward = [Linear(f"in_proj_{part}", hidden, width) for part, width in widths.items()]
        return [*inward, Linear("out_proj", values, hidden)], 0, 0

    if latent := size["kv_lora_rank"]:  # multi-head latent attention
        plain, rotary, low = size["qk_nope_head_dim"], size["qk_rope_head_dim"], size["q_lora_rank"]
        queries, values = heads * (plain + rotary), heads * size["v_head_dim"]
        query = [Linear("q_a_proj", hidden, low), Linear("q_b_proj", low, queries)]
        query = query if low else [Linear("q_proj", hidden, queries)]
        rest = [
            Linear("kv_a_proj_with_mqa", hidden, latent + rotary),
            Linear("kv_b_proj", latent, heads * plain + values),
            Linear("o_proj", values, hidden),
        ]
        return [*query, *rest], (queries + values) // 2, queries + values

    head_dim = size["head_dim"] or hidden // heads
    queries, keys = heads * head_dim, (size["kv_heads"] or heads) * head_dim
    # The hybrids' query projection also yields an output gate.
    widths = {"q_proj": queries * (2 if hybrid else 1), "k_proj": keys, "v_proj": keys}
    inward = [Linear(name, hidden, width) for name, width in widths.items()]
    return [*inward, Linear("o_proj", queries, hidden)], queries, 2 * keys
