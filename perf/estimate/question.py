"""From the flags of `plan` to a scenario: flags over a recipe or preset, over defaults."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from perf import catalog
from perf.errors import InputError, close_names, unknown_name
from perf.estimate.admission import with_known_targets
from perf.estimate.jobs import by_shape, find_gpu
from perf.estimate.layout import Layout
from perf.estimate.memory import Scenario
from perf.workload import models
from perf.workload.implementations import FULL_TRAINING, PLANNABLE
from perf.workload.request import SETTINGS, Request, gpu_device, plan_for
from perf.workload.setting import Setting, declared_in
from perf.workload.settings import NF4, NUM_GPUS, UNQUANTIZED, WORKLOAD_SETTINGS, Workload
from perf.workload.shape import known_shape, shape_of

LAYOUT_FLAGS = ("num_gpus", "tp", "pp", "cp", "ep", "zero")
BUDGET_FLAGS = ("tokens", "price", "mfu")
DEFAULT_IMPLEMENTATION = "fused_reuse"


class PlanOptions:
    """The flags that `plan` adds to a workload's, and those to which it gives more values."""

    model: Annotated[
        str,
        Setting(
            "Model to plan for",
            "A catalog name, Hugging Face id, folder or config.json.",
            suggestions=tuple(catalog.configs()),
        ),
    ]
    recipe: Annotated[
        str,
        Setting(
            "Recipe",
            "A pretraining recipe of Megatron-Bridge, as a starting point.",
            choices=tuple(catalog.recipes()),
        ),
    ]
    gpu: Annotated[
        str,
        Setting(
            "GPU to plan for",
            "A catalog name, such as H200, or the driver's name.",
            choices=tuple(catalog.gpus()),
            prominent=True,
        ),
    ]
    impl: Annotated[
        str,
        Setting(
            "Method",
            "full trains every weight, lora is LoRA, and the others are DoRA. "
            f"By default {DEFAULT_IMPLEMENTATION}.",
            choices=PLANNABLE,
            prominent=True,
        ),
    ]
    precision: Annotated[
        str,
        Setting(
            "Precision",
            "bf16, fp16, fp32, fp8-cs or fp8-mx.",
            choices=tuple(catalog.PEAK_COLUMNS),
            prominent=True,
        ),
    ]
    tokens: Annotated[
        float, Setting("Token budget", "All the tokens to process, such as 100M or 1e9.", prominent=True)
    ]
    price: Annotated[
        float, Setting("GPU-hour price", "Of one GPU for an hour, in any currency.", prominent=True)
    ]
    mfu: Annotated[
        float,
        Setting("MFU", "A fraction of the peak, such as 0.4, in place of any other time.", prominent=True),
    ]
    num_gpus: Annotated[int, NUM_GPUS]
    tp: Annotated[int, Setting("Tensor parallel", "Tensor-parallel size, with sequence parallelism.")]
    pp: Annotated[int, Setting("Pipeline stages", "Pipeline stages, one-forward-one-backward.")]
    cp: Annotated[int, Setting("Context parallel", "Context-parallel size, which splits each sequence.")]
    ep: Annotated[int, Setting("Expert parallel", "Expert-parallel size, for a mixture of experts.")]
    zero: Annotated[
        int, Setting("ZeRO stage", "1 shards optimizer state, 2 gradients too, and 3 weights too.")
    ]


_OWN = declared_in(PlanOptions)
# Its own come first, and win.
PLAN_SETTINGS = _OWN | WORKLOAD_SETTINGS | {"preset": SETTINGS["preset"]} | _OWN


@dataclass(frozen=True)
class Question:
    scenario: Scenario
    gpu: catalog.Gpu
    fixed_layout: Mapping[str, int]  # what the user or the recipe chose
    recipe: Mapping[str, str] | None = None
    notes: tuple[str, ...] = ()
    runnable_model: str | None = None  # as `run` takes it, if it can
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
    name = "the pasted config" if config else name
    own = models.parse_config(config) if config else _own_config(name, may_read)
    shape = known_shape(name) if own is None else shape_of(own)
    assert shape
    gpu = find_gpu(given.pop("gpu"))
    implementation = given.pop("impl", DEFAULT_IMPLEMENTATION)
    if implementation not in PLANNABLE:
        raise unknown_name("implementation", implementation, PLANNABLE)
    budget = _budget({flag: given.pop(flag) for flag in BUDGET_FLAGS if flag in given})
    fixed = {flag: given.pop(flag) for flag in LAYOUT_FLAGS if flag in given}
    layout = _layout(fixed)
    layout.check(shape)
    stored_as = models.own_quantization(own)
    if stored_as and implementation != FULL_TRAINING and "quantization" not in given:
        if stored_as != NF4:
            raise InputError(
                f"The weights of {name} are stored in {stored_as}, which cannot be counted. Set "
                f"--quantization to {UNQUANTIZED} or {NF4} to plan for the model that they were made from."
            )
        given["quantization"] = NF4
    workload = _workload(name, implementation, gpu, given)
    notes = []
    if stored_as not in (None, workload.quantization):
        notes.append(f"The weights of {name} are stored in {stored_as}. This plan is for the original ones.")
    if shape.blocks:
        workload = with_known_targets(workload, shape.layer_names)
    if (workload.layers or 0) > len(shape.blocks):
        raise InputError(
            f"--layers {workload.layers} is more than the {len(shape.blocks)} known layers of {name}."
        )
    if workload.layers == len(shape.blocks):
        workload = replace(workload, layers=None)
    scenario = Scenario(shape, workload, implementation, layout)
    return Question(scenario, gpu, fixed, recipe, tuple(notes), _runnable(name, config), **budget)


def _runnable(name: str, config: str | None) -> str | None:
    if config:
        return str(models.folder_for(config))
    file = Path(os.path.expanduser(name))  # noqa: PTH111  (pathlib raises on odd names)
    with suppress(InputError):
        return by_shape(models.runnable_name(str(file.parent) if file.name == "config.json" else name))
    return None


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


def _workload(name: str, implementation: str, gpu: catalog.Gpu, given: dict[str, Any]) -> Workload:
    """As `run` would settle it on a GPU, but for a real training's loss over every token."""
    full = implementation == FULL_TRAINING
    if full and (stray := given.keys() & {"rank", "adapter_precision", "dropout", "quantization", "targets"}):
        raise InputError(f"--{stray.pop().replace('_', '-')} does not apply to full training.")
    precision = given.get("precision", gpu.half_precision)
    if precision not in catalog.PEAK_COLUMNS:
        raise unknown_name("precision", precision, catalog.PEAK_COLUMNS)
    flags = {
        "phase": "step" if full else None,
        **given,
        "precision": "bf16" if "fp8" in precision else precision,
    }
    request = Request(**flags) | {"model": name}  # `run` knows fewer models
    if implementation == "peft_cached":
        request["impl"] = implementation  # to refuse it outside inference
    workload = plan_for(request, gpu_device(gpu)).workload
    if workload.loss_tokens and not given.keys() & {"loss_tokens", "preset"}:
        workload = replace(workload, loss_tokens=workload.seq_len)
    if full:  # whatever a preset says
        workload = replace(workload, rank=0, dropout=0.0, quantization=UNQUANTIZED)
    return replace(workload, precision=precision)


def _own_config(name: str, may_read: bool) -> Any:
    if not may_read and not known_shape(name):
        raise unknown_name("model", name, catalog.configs(), "For any other, paste its config.json.")
    misspelt = "/" not in name and not known_shape(name) and close_names(name, catalog.configs())
    if misspelt and not os.path.exists(name):  # noqa: PTH110  (pathlib raises on odd names)
        raise unknown_name("model", name, catalog.configs())
    return models.own_config(name) if may_read else None
