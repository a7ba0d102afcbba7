"""A language model's dimensions, from a Hugging Face config read as plain JSON."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

from perf import catalog
from perf.errors import InputError
from perf.workload import families
from perf.workload.models import linear_features

# Each dimension, under the names that model families give it.
NAMES = {
    "hidden": ("hidden_size", "n_embd", "d_model"),
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "heads": ("num_attention_heads", "n_head", "n_heads"),
    "vocab": ("vocab_size",),
    "kv_heads": ("num_key_value_heads", "num_kv_heads"),
    "head_dim": ("head_dim",),
    "ffn": ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"),
    "experts": ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"),
    "chosen_experts": ("num_experts_per_tok", "experts_per_token", "moe_k"),
    "expert_ffn": ("moe_intermediate_size",),
    "shared_ffn": ("shared_expert_intermediate_size",),
    "shared_experts": ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts"),
    "dense_layers": ("first_k_dense_replace", "moe_layer_start_index"),
    "sparse_step": ("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval"),
    "dense_ffn": ("intermediate_size_mlp",),  # Llama 4's, whose intermediate_size is an expert's
    "window": ("sliding_window",),
    "window_interval": ("sliding_window_pattern",),
    "unwindowed_layers": ("max_window_layers",),
    "attention_interval": ("full_attention_interval",),
    # Megatron's name only: transformers ships these layers with some models, but does not train them.
    "mtp_layers": ("mtp_num_layers",),
    **{
        name: (name,)
        for name in (
            *("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim"),
            *("linear_value_head_dim", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim"),
            *("qk_rope_head_dim", "v_head_dim", "global_head_dim", "num_global_key_value_heads"),
            *("num_kv_shared_layers", "hidden_size_per_layer_input", "vocab_size_per_layer_input"),
        )
    },
}
ESSENTIAL = ("hidden", "layers", "heads", "vocab")
SWITCHES = (
    *("model_type", "tie_word_embeddings", "gated_ffn", "multi_query"),
    *("moe_layer_freq", "mlp_only_layers", "moe_layers", "moe_layer_end_index", "mlp_layer_types"),
    *("layer_types", "use_sliding_window", "new_decoder_architecture", "is_encoder_decoder"),
    *("attention_k_eq_v", "use_double_wide_mlp", "enable_moe_block", "per_layer_config"),
)
MAX_LAYERS = 10_000
ALL_LINEAR = "all-linear"
FULL_ATTENTION, SLIDING_ATTENTION, LINEAR_ATTENTION = (
    "full_attention",
    "sliding_attention",
    "linear_attention",
)
CHUNKED_ATTENTION = "chunked_attention"  # counted as full


@dataclass(frozen=True)
class Linear:
    name: str = field(compare=False)  # equal dimensions are the same shape, whatever a family calls them
    inputs: int
    outputs: int
    copies: int = 1  # experts
    used: int = 1  # by one token
    is_module: bool = True  # or else a bare weight, which no target names


@dataclass(frozen=True)
class Block:
    linears: tuple[Linear, ...]
    attention_width: int = 0  # of the queries; 0 where attention is not quadratic
    kv_width: int = 0  # of the keys and values together
    window: int = 0  # of sliding attention
    before_attention: int = 0  # how many of the linears. Its output's comes next, and then the feed-forward's
    after_ffn: int = 0  # how many come last, and mix in Gemma 4's embedding for this layer

    def adapted(self, targets: str | None = None) -> list[Linear]:
        """Routed experts are one stacked tensor, which PEFT's DoRA does not adapt."""
        names = target_names(targets)
        return [m for m in self.linears if m.is_module and m.copies == 1 and (not names or m.name in names)]


@dataclass(frozen=True)
class Shape:
    """With no blocks, only the parameter counts are known."""

    blocks: tuple[Block, ...] = ()
    hidden: int = 0
    heads: int = 0
    vocab: int = 0
    tied: bool = False
    gated: bool = True
    family: str = field(default="", compare=False)
    has_vision_tower: bool = field(default=False, compare=False)  # which is not counted
    per_layer_embeddings: int = 0  # weights
    stated_params: float = 0
    stated_active_params: float = 0
    # Multi-token prediction: each predicts one token further ahead. Not among a model's published parameters.
    mtp_blocks: tuple[Block, ...] = ()

    @property
    def params(self) -> float:
        matrices = sum(m.inputs * m.outputs * m.copies for block in self.blocks for m in block.linears)
        tables = self.hidden * self.vocab * (1 if self.tied else 2) + self.per_layer_embeddings
        return self.stated_params or matrices + tables

    def block_counts(self, layers: int | None = None) -> Counter[Block]:
        """Of each kind, among the first `layers`."""
        return Counter(self.blocks[:layers]) if layers else self._all_block_counts

    @cached_property
    def _all_block_counts(self) -> Counter[Block]:
        return Counter(self.blocks)

    @property
    def layer_names(self) -> set[str]:
        return {matrix.name for block in self.block_counts() for matrix in block.adapted()}

    @property
    def experts(self) -> int:
        return max((matrix.copies for block in self.blocks for matrix in block.linears), default=1)

    def targeted_experts(self, targets: str | None) -> set[str]:
        """The routed experts' layers that PEFT takes these targets to mean."""
        if self.family in families.EXPERTS_LEFT_ALONE:
            return set()
        routed = {m.name for block in self.block_counts() for m in block.linears if m.copies > 1}
        return routed & (target_names(targets) or routed)


def target_names(targets: str | None) -> set[str]:
    """Empty for every linear layer."""
    return set((targets or "").replace(",", " ").split()) - {ALL_LINEAR}


@lru_cache(maxsize=1024)
def known_shape(model: str, stored: str | None = None) -> Shape | None:
    """From the `shape` column if there is one, else from the model's name."""
    if features := linear_features(model):
        return Shape((Block((Linear("linear", *features),)),))
    try:
        config = json.loads(stored) if stored else catalog.config_of(model)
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
    has_vision_tower = bool(config.get("vision_config") or config.get("vision_tower"))
    config = _language_half(config)
    if "total_params" in config:
        total = _count(config, "total_params")
        return Shape(stated_params=total, stated_active_params=_count(config, "active_params") or total)

    family = families.of(config)
    config = {**families.DEFAULTS.get(family, {}), **config}
    size = {dimension: _dimension(config, dimension) for dimension in NAMES}
    gated = bool(config.get("gated_ffn", family not in families.UNGATED))
    missing = [NAMES[dimension][0] for dimension in ESSENTIAL if not size[dimension]]
    missing += ["intermediate_size"] if gated and not (size["ffn"] or size["expert_ffn"]) else []
    missing += ["num_experts_per_tok"] if size["experts"] > 1 and not size["chosen_experts"] else []
    if missing:
        raise InputError(f"The model's config lacks {', '.join(missing)}.")
    if size["layers"] > MAX_LAYERS:
        raise InputError(f"The model's config has {size['layers']:,} layers; the limit is {MAX_LAYERS:,}.")
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        size["kv_heads"] = 1
    if family in families.ALWAYS_A_SHARED_EXPERT:
        size["shared_experts"] = 1

    kinds = list(zip(_attention_kinds(config, size, family), _routed_layers(config, size), strict=True))
    if family == "gemma4_text":
        blocks = tuple(_gemma_4_block(config, size, index, kind) for index, (kind, _) in enumerate(kinds))
    else:
        of_kind = {kind: _block(size, *kind, gated, family) for kind in set(kinds)}
        blocks = tuple(of_kind[kind] for kind in kinds)
    # It is one more block like the last, behind a projection of the hidden state and the next token together.
    joining = Linear("eh_proj", 2 * size["hidden"], size["hidden"])
    mtp = (replace(blocks[-1], linears=(joining, *blocks[-1].linears)),) * min(
        size["mtp_layers"], len(blocks)
    )
    tied = bool(config.get("tie_word_embeddings", family.startswith(families.TIED_BY_DEFAULT)))
    embedded = size["vocab_size_per_layer_input"] + size["hidden"]
    return Shape(
        *(blocks, size["hidden"], size["heads"], size["vocab"], tied, gated, family, has_vision_tower),
        per_layer_embeddings=embedded * len(blocks) * size["hidden_size_per_layer_input"],
        mtp_blocks=mtp,
    )


def layer_count(config: Mapping[str, Any]) -> int:
    """0 if the config does not say."""
    return _dimension(_language_half(config), "layers")


def layers_if_cut(job: Mapping[str, Any], config: Mapping[str, Any]) -> int | None:
    """Of a job in `dorabench.json`, whose model may have lost layers in its config or after loading."""
    whole = catalog.config_of(job["model"]) or config
    depth = job.get("depth") or layer_count(config)
    return depth if 0 < depth < layer_count(whole) else None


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


def _listed(config: Mapping[str, Any], name: str, length: int | None = None) -> list[Any] | None:
    value = config.get(name)
    if value is not None and not (isinstance(value, list) and len(value) >= (length or 0)):
        each = f" with an entry for each of the {length} layers" if length else ""
        raise InputError(f"In the model's config, {name} must be a list{each}.")
    return value and value[:length]


def _routed_layers(config: Mapping[str, Any], size: Mapping[str, int]) -> list[bool]:
    """Whether each layer has experts, which families say in many ways."""
    layers = range(size["layers"])
    if size["experts"] <= 1:
        return [False for _ in layers]
    if kinds := _listed(config, "mlp_layer_types", len(layers)):
        return [kind != "dense" for kind in kinds]
    if chosen := _listed(config, "moe_layers"):
        return [index in chosen for index in layers]
    if isinstance(config.get("moe_layer_freq"), list):  # a 1 or a 0 for each
        pattern = _listed(config, "moe_layer_freq", len(layers)) or []
    else:
        pattern = [index % (_count(config, "moe_layer_freq") or 1) == 0 for index in layers]
    dense = _listed(config, "mlp_only_layers") or []
    last = (
        len(layers)
        if config.get("moe_layer_end_index") in (None, -1)
        else _count(config, "moe_layer_end_index")
    )
    return [
        bool(pattern[i])
        and size["dense_layers"] <= i <= last
        and i not in dense
        and (i + 1) % (size["sparse_step"] or 1) == 0
        for i in layers
    ]


def _attention_kinds(config: Mapping[str, Any], size: Mapping[str, int], family: str) -> list[str]:
    layers, hybrid = range(size["layers"]), size["linear_num_value_heads"] > 0
    if kinds := _listed(config, "layer_types", len(layers)):
        known = [
            FULL_ATTENTION,
            SLIDING_ATTENTION,
            CHUNKED_ATTENTION,
            *([LINEAR_ATTENTION] if hybrid else []),
        ]
        if other := [kind for kind in kinds if kind not in known]:
            raise InputError(f"The model has layers of type {str(other[0])[:40]!r}, which cannot be counted.")
        return kinds
    if hybrid:
        return [
            LINEAR_ATTENTION if (i + 1) % (size["attention_interval"] or 4) else FULL_ATTENTION
            for i in layers
        ]
    if not size["window"] or not config.get("use_sliding_window", not family.startswith("qwen")):
        return [FULL_ATTENTION for _ in layers]
    interval = size["window_interval"] or families.FULL_ATTENTION_EVERY.get(family, len(layers) + 1)
    return [
        SLIDING_ATTENTION if i >= size["unwindowed_layers"] and (i + 1) % interval else FULL_ATTENTION
        for i in layers
    ]


def _block(size: Mapping[str, int], attention: str, routed: bool, gated: bool, family: str) -> Block:
    hidden, renamed = size["hidden"], families.layer_names(family)

    def ffn(width: int, copies: int = 1, used: int = 1) -> list[Linear]:
        names = ("gate_proj", "up_proj") if gated else ("up_proj",)
        up = [Linear(name, hidden, width, copies, used) for name in names]
        return [*up, Linear("down_proj", width, hidden, copies, used)] if width else []

    mixer, attention_width, kv_width = _token_mixer(size, attention)
    if routed:
        each = size["expert_ffn"] or size["ffn"] or 4 * hidden
        shared = size["shared_ffn"] or size["shared_experts"] * each
        router = Linear("gate", hidden, size["experts"], is_module=family not in families.ROUTER_LEFT_ALONE)
        feed_forward = [router, *ffn(each, size["experts"], size["chosen_experts"]), *ffn(shared)]
    else:
        feed_forward = ffn(size["dense_ffn"] or size["ffn"] or 4 * hidden)
    linears = tuple(replace(m, name=renamed.get(m.name, m.name)) for m in (*mixer, *feed_forward))
    window = size["window"] if attention == SLIDING_ATTENTION else 0
    return Block(linears, attention_width, kv_width, window, len(mixer) - 1)


def _gemma_4_block(config: Mapping[str, Any], size: Mapping[str, int], index: int, attention: str) -> Block:
    """Its full attention has wider heads, and its last layers take keys and values from earlier ones."""
    if config.get("enable_moe_block"):
        raise InputError("Gemma 4's mixture of experts cannot be counted. `dorabench estimate` follows it.")
    own, unused = dict(size), set()
    if attention == FULL_ATTENTION:
        # transformers saves these for each layer, and the maker's configs give them once.
        saved = config.get("per_layer_config")
        saved = next(iter(saved.values())) if isinstance(saved, Mapping) and saved else {}
        own["head_dim"] = _dimension(saved, "head_dim") or size["global_head_dim"]
        if config.get("attention_k_eq_v"):
            own["kv_heads"] = (
                _dimension(saved, "kv_heads") or size["num_global_key_value_heads"] or size["kv_heads"]
            )
            unused = {"v_proj"}
    if index >= size["layers"] - size["num_kv_shared_layers"]:
        own["ffn"] *= 2 if config.get("use_double_wide_mlp") else 1
        unused = {"k_proj", "v_proj"}
    block, width = _block(own, attention, False, True, ""), size["hidden_size_per_layer_input"]
    last = [
        Linear("per_layer_input_gate", size["hidden"], width),
        Linear("per_layer_projection", width, size["hidden"]),
    ]
    linears = (*(matrix for matrix in block.linears if matrix.name not in unused), *(last if width else ()))
    return replace(block, linears=linears, before_attention=3 - len(unused), after_ffn=2 if width else 0)


def _token_mixer(size: Mapping[str, int], attention: str) -> tuple[list[Linear], int, int]:
    hidden, heads = size["hidden"], size["heads"]
    hybrid = size["linear_num_value_heads"] > 0
    if attention == LINEAR_ATTENTION:  # a gated delta net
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
