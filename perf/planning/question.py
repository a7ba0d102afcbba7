"""From the flags of `plan` to a scenario: flags over a recipe or preset, over defaults."""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from perf import catalog
from perf.bench.request import HUB_ID, Device, Request, plan_for
from perf.bench.workload import FULL_TRAINING, linear_features
from perf.errors import InputError, close_names, unknown_name
from perf.estimate.layout import Layout
from perf.estimate.peak import SAVED_OUTPUTS, Scenario
from perf.estimate.shape import Shape, known_shape, shape_of

LAYOUT_FLAGS = ("num_gpus", "tp", "pp", "cp", "ep", "zero")
BUDGET_FLAGS = ("tokens", "price", "mfu")
DEFAULT_IMPLEMENTATION = "fused_reuse"
MOST_CONFIG_BYTES = 2**22


@dataclass(frozen=True)
class Question:
    scenario: Scenario
    gpu: catalog.Gpu
    fixed_layout: Mapping[str, int]  # what the user or the recipe chose
    recipe: Mapping[str, str] | None = None
    tokens: float | None = None
    price: float | None = None  # of one GPU for an hour
    mfu: float | None = None  # a fraction


def ask(flags: Mapping[str, Any], config: str | None = None, may_read: bool = True) -> Question:
    """`config` is a config.json's text, in place of a model. Without `may_read`, no file or hub is read."""
    given = {name: value for name, value in flags.items() if value is not None}
    recipe = _recipe(given.pop("recipe", None))
    given = {**(_recipe_flags(recipe) if recipe else {}), **given}
    if missing := [
        f"--{name}" for name in ("model", "gpu") if name not in given and not (config and name == "model")
    ]:
        raise InputError(f"A plan needs {' and '.join(missing)}, or a --recipe.")

    name = catalog.model_name(given.pop("model", ""))
    name, shape = ("the pasted config", _parse(config)) if config else (name, _shape(name, may_read))
    gpu = _gpu(given.pop("gpu"))
    implementation = given.pop("impl", DEFAULT_IMPLEMENTATION)
    if implementation not in SAVED_OUTPUTS:
        raise unknown_name("implementation", implementation, SAVED_OUTPUTS)
    budget = _budget({flag: given.pop(flag) for flag in BUDGET_FLAGS if flag in given})
    fixed = {flag: given.pop(flag) for flag in LAYOUT_FLAGS if flag in given}
    layout = _layout(fixed)
    layout.check(shape)
    workload = _workload(name, implementation, gpu, given)
    if (workload.layers or 0) > len(shape.blocks):
        raise InputError(
            f"--layers {workload.layers} is more than the {len(shape.blocks)} known layers of {name}."
        )
    return Question(Scenario(shape, workload, implementation, layout), gpu, fixed, recipe, **budget)


def _recipe(name: str | None) -> Mapping[str, str] | None:
    if name is not None and name not in catalog.recipes():
        raise unknown_name("recipe", name, catalog.recipes())
    return catalog.recipes()[name] if name else None


def _recipe_flags(recipe: Mapping[str, str]) -> dict[str, Any]:
    """Megatron's distributed optimizer is ZeRO-1. The recipes' table does not say what they recompute."""
    counts = {name: int(recipe[name]) for name in ("num_gpus", "tp", "pp", "cp", "ep", "seq_len")}
    batch, replicas = (
        int(recipe["micro_batch"]),
        counts["num_gpus"] // (counts["tp"] * counts["pp"] * counts["cp"]),
    )
    return {
        **{name: recipe[name] for name in ("model", "gpu", "precision")},
        **counts,
        "batch": batch,
        "grad_accum": int(recipe["global_batch"]) // (batch * replicas),
        "impl": FULL_TRAINING,
        "zero": 1,
    }


def _gpu(text: str) -> catalog.Gpu:
    if (name := catalog.gpu_name(text)) not in catalog.gpus():
        raise unknown_name("GPU", text, catalog.gpus())
    return catalog.gpus()[name]


def _budget(values: dict[str, float]) -> dict[str, float]:
    for name, value in values.items():
        if not (0 < value < math.inf or (name == "price" and value == 0)):
            raise InputError(f"--{name} must be a number above 0, not {value:g}.")
    if values.get("mfu", 0) > 1:
        raise InputError(f"--mfu is a fraction, such as 0.4, and cannot be {values['mfu']:g}.")
    return values


def _layout(fixed: Mapping[str, int]) -> Layout:
    """Several GPUs with no other sharding named mean ZeRO-3, which is FSDP."""
    ways = Layout(**fixed)
    least = math.lcm(ways.tp * ways.pp * ways.cp, ways.pp * ways.ep)
    zero = 3 if ways.num_gpus > 1 and not fixed.keys() & {"tp", "pp", "ep"} else 0
    return replace(ways, num_gpus=fixed.get("num_gpus", max(1, least)), zero=fixed.get("zero", zero))


def _workload(name: str, implementation: str, gpu: catalog.Gpu, given: dict[str, Any]) -> Any:
    """As `run` would settle it on a GPU, but for a real training's loss over every token."""
    full = implementation == FULL_TRAINING
    if full and (stray := given.keys() & {"rank", "adapter_precision", "dropout"}):
        raise InputError(f"--{stray.pop().replace('_', '-')} does not apply to full training.")
    precision = given.get("precision", "bf16")
    if precision not in catalog.PEAK_COLUMNS:
        raise unknown_name("precision", precision, catalog.PEAK_COLUMNS)
    flags = {
        "phase": "step" if full else None,
        **given,
        "precision": "bf16" if "fp8" in precision else precision,
    }
    # `run` knows fewer models and implementations, and settles the rest alike for all of them.
    stand_in = name if linear_features(name) else next(iter(catalog.models()))
    request = Request(
        **flags, model=stand_in, impl="peft_cached" if implementation == "peft_cached" else "peft"
    )
    workload = plan_for(request, Device("cuda", gpu.name, gpu.memory_mib, "bf16")).workload
    if workload.loss_tokens and not given.keys() & {"loss_tokens", "preset"}:
        workload = replace(workload, loss_tokens=workload.seq_len)
    return replace(workload, model=name, precision=precision, rank=0 if full else workload.rank)


def _shape(name: str, may_read: bool) -> Shape:
    if shape := known_shape(name):
        return shape
    if not may_read:
        raise unknown_name("model", name, catalog.configs(), "For any other, paste its config.json.")
    path = os.path.expanduser(name)  # noqa: PTH111  (pathlib raises on odd names)
    if not os.path.exists(path):  # noqa: PTH110
        path = _download(name)
    file = Path(path) / "config.json" if Path(path).is_dir() else Path(path)
    try:
        with file.open(encoding="utf-8-sig") as opened:
            return _parse(opened.read(MOST_CONFIG_BYTES))
    except (OSError, UnicodeError) as error:
        raise InputError(f"{file} cannot be read: {error}") from error


def _download(name: str) -> str:
    hint = "A model is a catalog name, a Hugging Face id, a folder or a config.json."
    if not re.fullmatch(HUB_ID, name) or ("/" not in name and close_names(name, catalog.configs())):
        raise unknown_name("model", name, catalog.configs(), hint)
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(name, "config.json")
    except Exception as error:  # its HTTP client's errors have no common base
        cause = str(error).strip().partition("\n")[0]
        raise unknown_name("model", name, catalog.configs(), f"{hint} Hugging Face says: {cause}") from error


def _parse(text: str) -> Shape:
    try:
        return shape_of(json.loads(text.removeprefix("\ufeff")))
    except json.JSONDecodeError as error:
        raise InputError(f"The model's config is not JSON: {error}") from error
