"""One training config while it is read: what it states, what its tool would default to, and the rest."""

import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from perf import catalog
from perf.workload.implementations import FULL_TRAINING
from perf.workload.lengths import FULL_LENGTH
from perf.workload.models import HUB_ID, folder_of
from perf.workload.settings import ADAMW_8BIT, ADAMW_BF16, FUSED_LOSS, NF4
from perf.workload.shape import ALL_LINEAR

OFF = (None, False, "", "false", "none", "no", "off", "null")
EMBEDDINGS_AND_HEAD = {"embed_tokens", "lm_head", "wte", "wpe"}


class Choice(NamedTuple):
    value: Any
    source: str  # the key that states it, or why it is assumed
    holds: Callable[[Mapping[str, Any]], bool] = lambda flags: True  # given the job's other flags


class Omission(NamedTuple):
    """Something that a benchmark does without. A plan may do the same, or model it, or refuse the job."""

    what: str
    why: str
    in_a_plan: Literal["noted", "modelled", "refused"] = "noted"
    settled_by: tuple[str, ...] = ()  # the flags of which any one lifts the refusal


class ConfigFile:
    """Keys of nested sections are dotted, as in `model.lora_rank`."""

    def __init__(self, name: str, document: Mapping[Any, Any]) -> None:
        self.name, self.tool, self.document = name, "", document
        self.values: dict[str, Any] = {}
        for key, value in document.items():
            inner = value if isinstance(value, Mapping) else {}
            self.values |= {f"{key}.{part}": entry for part, entry in inner.items()} or {str(key): value}
        self.values = {key: _shallow(value) for key, value in self.values.items()}
        self.unread = set(self.values)
        self.stated: dict[str, Choice] = {}
        self.defaults: dict[str, Choice] = {}
        self.not_modelled: list[Omission] = []
        self.planned: dict[str, Choice] = {}  # flags that only `plan` gets
        self.method = Choice(FULL_TRAINING, "it names no adapter")
        self.packed_by: str | None = None
        self.model_config: str | None = None  # as JSON

    def has(self, *keys: str) -> bool:
        return any(key in self.values for key in keys)

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.discard(key)
        return default if self.values.get(key) is None else self.values[key]

    def word(self, key: str, default: str = "") -> str:
        """For a key that takes one of a few words."""
        return str(self.get(key, default)).strip().lower()

    def is_on(self, key: str) -> bool:
        return is_on(self.get(key))

    def first(self, *keys: str) -> str | None:
        """Of a setting's names, newest first, the one that is given."""
        return next(iter([key for key in keys if self.get(key) is not None]), None)

    def state(self, setting: str, value: Any, key: str) -> None:
        self.stated[setting] = Choice(value, key)

    def assume(self, setting: str, value: Any, why: str | None = None) -> None:
        self.defaults[setting] = Choice(value, why or f"{self.tool}'s default")

    def take(self, setting: str, *keys: str, default: Any = None) -> None:
        if key := self.first(*keys):
            self.state(setting, self.get(key), key)
        elif default is not None:
            self.assume(setting, default)

    def leave_out(self, key: str, why: str, in_a_plan: Any = "noted", *settled_by: str) -> None:
        self.unread.discard(key)
        value = self.values.get(key)
        shown = value if isinstance(value, str) and len(value) < 60 else reprlib.repr(value)
        what = key if value is None else f"{key}: {shown}"
        self.not_modelled.append(Omission(what, why, in_a_plan, settled_by))

    def take_objective(self, key: str, objective: str) -> None:
        """For anything but supervised training."""
        why = "only a supervised step is measured, and only that or DPO is planned for"
        self.leave_out(key, why, "modelled" if objective == "dpo" else "refused")
        self.planned["objective"] = Choice(objective, key)

    def take_model(self, key: str) -> None:
        """A folder that is not on this machine may still be named after a model of the catalog."""
        name = self.get(key)
        is_missing = isinstance(name, str) and not folder_of(name) and not re.fullmatch(HUB_ID, name)
        if is_missing and (known := catalog.resembling(name)):
            self.assume("model", known, f"by the name of {key}, a folder that is not on this machine")
        else:
            self.take("model", key)

    def take_targets(self, key: str) -> None:
        """PEFT takes a list of names or paths, or else one regular expression."""
        given = self.get(key)
        paths = (
            given if isinstance(given, list) else re.split(r"[,\s]+", given) if isinstance(given, str) else []
        )
        paths = [path for path in paths if path != ""]
        if not paths or not all(isinstance(path, str) and re.fullmatch(r"[\w.-]+", path) for path in paths):
            self.leave_out(key, "only names of layers are understood, so every linear layer is adapted")
            return
        names = {path.rpartition(".")[2] for path in paths}
        if any(part.isdecimal() for path in paths for part in path.split(".")):
            self.leave_out(key, "layers of these names are adapted in every block")
        if left_out := sorted(names & EMBEDDINGS_AND_HEAD):
            why = "only the blocks' layers are adapted"
            self.not_modelled.append(Omission(f"{key}: {', '.join(left_out)}", why, "refused"))
        if names := names - EMBEDDINGS_AND_HEAD:
            self.state("targets", ALL_LINEAR if names & {"all", ALL_LINEAR} else ",".join(sorted(names)), key)

    def take_precision(self, **keys_by_precision: tuple[str, ...]) -> None:
        """The first precision of which a switch is on."""
        on = [(name, key) for name, keys in keys_by_precision.items() for key in keys if self.is_on(key)]
        if on:
            self.state("precision", *on[0])

    def take_four_bits(self, key: str, kind: str, double: str, double_by_default: bool) -> None:
        """`kind` and `double` are the keys of bitsandbytes' data type and of its double quantization."""
        self.state("quantization", NF4, key)
        if self.word(kind, NF4) != NF4:
            self.leave_out(kind, "NF4 is measured, which has the same size")
        if is_on(self.get(double, double_by_default)):
            self.leave_out(double, "double quantization is on; without it a weight takes 0.4 bits more")

    def take_optimizer(self, key: str) -> None:
        """After the method. A paged one holds the same state, until memory runs out."""
        name = self.word(key)
        if re.search(r"adamw_?(bnb_|torch_)?8bit$", name):
            self.state("optimizer", ADAMW_8BIT, key)
        elif name and not re.search(r"adamw?(_torch(_fused)?|_32bit|32bit|_hf)?$", name):
            self.leave_out_optimizer(key)

    def leave_out_optimizer(self, key: str) -> None:
        """Its state is most of a full training's memory, and little of an adapter's."""
        in_a_plan = "refused" if self.method.value == FULL_TRAINING else "noted"
        self.leave_out(key, "the step phase uses AdamW", in_a_plan, "optimizer")

    def keep_no_fp32_weights(self, why: str) -> None:
        """PyTorch's AdamW keeps its state in the dtype of what it trains, which halves a full training."""
        if "optimizer" not in self.stated:
            self.planned["optimizer"] = Choice(ADAMW_BF16, why, _trains_all_in_bf16)

    def take_liger(self, key: str) -> None:
        """After the objective. The setting includes Liger's loss, which DPO cannot use."""
        if self.is_on(key) and "objective" in self.planned:
            self.leave_out(key, "transformers' own layers run")
        elif self.is_on(key):
            self.state("liger", True, key)
            self.state("loss", FUSED_LOSS, key)

    def take_packing(self, *keys: str) -> None:
        for key in filter(self.is_on, keys):
            self.packed_by = key
            self.state("lengths", FULL_LENGTH, key)

    def take_method(self, dora_key: str, has_adapter: bool = True) -> None:
        if has_adapter:
            is_dora = self.is_on(dora_key)
            self.method = Choice("dora", dora_key) if is_dora else Choice("lora", f"{dora_key} is off")
        else:
            why = "it names no LoRA adapter; one is measured in its place"
            self.not_modelled.append(Omission("full training", why, "modelled"))

    def require_method(self, key: str, default: str, *known: str) -> str:
        if (method := self.word(key, default)) not in known:
            self.leave_out(key, "only LoRA, DoRA and full training are known", "refused")
        return method


def _trains_all_in_bf16(flags: Mapping[str, Any]) -> bool:
    return FULL_TRAINING in (flags["method"], flags.get("impl")) and flags.get("precision", "bf16") == "bf16"


def is_on(value: Any) -> bool:
    return bool(value) and (value.lower() if isinstance(value, str) else value) not in OFF


def _shallow(value: Any, depth: int = 1) -> Any:
    """Nothing deeper is read, and YAML's aliases can nest a small file into a huge value."""
    if isinstance(value, list) and depth:
        return [_shallow(entry, depth - 1) for entry in value]
    if isinstance(value, list | dict | set | tuple):
        return "…" if value else ""
    return value
