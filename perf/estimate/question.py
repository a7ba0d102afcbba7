"""From the flags of `plan` to a job and its budget: flags over a recipe or preset, over defaults."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from perf import catalog
from perf.errors import InputError, close_names, unknown_name
from perf.estimate.estimator import estimate
from perf.estimate.job import DPO, OBJECTIVES, SFT, Job, Layout, find_gpu, find_gpus
from perf.estimate.pricing import priced_gpus
from perf.workload import models, numbers
from perf.workload.implementations import (
    DORA,
    FULL_TRAINING,
    IMPLEMENTATIONS,
    LINEUPS,
    METHODS,
    PLANNABLE,
    RUNNABLE,
)
from perf.workload.lengths import FULL_LENGTH
from perf.workload.request import ANY_GPU, SETTINGS, Request, plan_for, with_loss_in_the_sequence
from perf.workload.setting import Setting, declared_in, flag
from perf.workload.settings import (
    NF4,
    NUM_GPUS,
    ONLY_FOR_ADAPTERS,
    PLAIN_LOSS,
    UNQUANTIZED,
    WORKLOAD_SETTINGS,
    Workload,
    with_known_targets,
)
from perf.workload.shape import known_shape, shape_of

LAYOUT_FLAGS = ("num_gpus", "tp", "pp", "cp", "ep", "zero", "fsdp2")
BUDGET_FLAGS = ("tokens", "examples", "epochs", "price", "mfu")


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
            "A catalog name, such as H200, or the driver's name. Of several, or of all, the best is chosen.",
            choices=tuple(catalog.gpus()),
            prominent=True,
        ),
    ]
    method: Annotated[
        str, Setting("Method", "What you train: dora, lora, or full for every weight.", choices=METHODS)
    ]
    impl: Annotated[
        str,
        Setting(
            "Implementation",
            "The one that the search is for. By default the line that we recommend.",
            choices=PLANNABLE,
        ),
    ]
    objective: Annotated[
        str, Setting("Objective", "sft, or dpo, whose batch counts pairs.", choices=OBJECTIVES)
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
        float, Setting("Token budget", "All the tokens to process, such as 100M or 1e9.", is_count=True)
    ]
    examples: Annotated[
        float, Setting("Examples", "In the training set, in place of a token budget.", is_count=True)
    ]
    epochs: Annotated[float, Setting("Epochs", "Passes over those examples. By default one.")]
    mean_seq_len: Annotated[
        int, Setting("Mean length", "An example's tokens. Time goes with it, and memory with --seq-len.")
    ]
    longest_is_seq_len: Annotated[
        bool, Setting("Longest at the cap", "Some example is as long as --seq-len, whatever --lengths lists.")
    ]
    price: Annotated[
        str,
        Setting(
            "GPU-hour price", 'In any currency: 2.5, or for several GPUs "H100=2.5,L4=0.8".', prominent=True
        ),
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
    fsdp2: Annotated[bool, Setting("FSDP2", "It shards as ZeRO-3 does, but fuses.")]


_OWN = declared_in(PlanOptions)
# Its own come first, and win.
PLAN_SETTINGS = _OWN | WORKLOAD_SETTINGS | {"preset": SETTINGS["preset"]} | _OWN


@dataclass(frozen=True)
class Question:
    job: Job
    gpus: tuple[catalog.Gpu, ...]
    given: Mapping[str, Any]  # the workload's flags. The job's other settings follow from them
    fixed_layout: Mapping[str, Any]  # what the user or the recipe chose
    recipe: Mapping[str, str] | None = None
    notes: tuple[str, ...] = ()
    tool: str = ""  # whose config describes the job
    prices: Mapping[str, float] = field(default_factory=dict)  # of one GPU for an hour, by its name
    tokens: float | None = None
    mfu: float | None = None  # a fraction

    @property
    def gpu(self) -> catalog.Gpu:
        return self.gpus[0]

    @property
    def chooses(self) -> bool:
        return len(self.gpus) > 1

    def changed(self, flags: Mapping[str, Any]) -> "Question":
        """As `ask` would give it with these flags too."""
        job, given = self.job, with_loss_in_the_sequence({**self.given, **flags})
        workload = _workload(job.workload.model, job.implementation, given)
        return replace(self, job=_checked(replace(job, workload=workload)), given=given)


def ask(
    flags: Mapping[str, Any], config: str | None = None, may_read: bool = True, tool: str = ""
) -> Question:
    """`config` is a config.json's text, in place of a model. Without `may_read`, no file or hub is read."""
    given = {name: value for name, value in flags.items() if value is not None}
    recipe = catalog.recipes()[_OWN["recipe"].checked(given.pop("recipe"))] if "recipe" in given else None
    given = {**(_recipe_flags(recipe) if recipe else {}), **given}
    if not (config or "model" in given):
        raise InputError("A plan needs --model, a --config that names one, or a --recipe.")
    name = catalog.model_name(given.pop("model", ""))
    name = "the pasted config" if config else name
    own = models.parse_config(config) if config else _own_config(name, may_read)
    shape = known_shape(name) if own is None else shape_of(own)
    assert shape

    budget = {flag: given.pop(flag) for flag in BUDGET_FLAGS if flag in given}
    gpus, prices = _gpus_and_prices(given.pop("gpu", None), budget.pop("price", None))
    method, implementation = _method_and_implementation(given.pop("method", None), given.pop("impl", None))
    lengths = given.pop("mean_seq_len", None), given.pop("longest_is_seq_len", False)
    objective = _OWN["objective"].checked(given.pop("objective", SFT))
    fixed = {flag: given.pop(flag) for flag in LAYOUT_FLAGS if flag in given}
    layout = _layout(fixed)
    layout.check(shape)

    stored_as = models.own_quantization(own)
    if stored_as and method != FULL_TRAINING and "quantization" not in given:
        if stored_as != NF4:
            raise InputError(
                f"The weights of {name} are stored in {stored_as}, which is neither counted nor fused. Set "
                f"--quantization to {UNQUANTIZED} or {NF4} to plan for the model that they were made from."
            )
        given["quantization"] = NF4
    work = _workload(name, implementation or method, given)
    if not implementation:  # the paper's protocol recomputes every layer
        implementation = LINEUPS[method].ours(work, "peft" if given.get("preset") == "paper" else "adapter")
    job = _checked(Job(shape, work, implementation, layout, objective, *lengths))
    if layout.num_gpus > 1 and fixed.keys() <= {"num_gpus", "cp"}:
        job = _sharded_if_need_be(job, gpus)
    notes = []
    if stored_as not in (None, job.workload.quantization):
        notes.append(f"The weights of {name} are stored in {stored_as}. This plan is for the original ones.")
    if unused := sorted(prices.keys() - {gpu.name for gpu in gpus}):
        notes.append(f"--gpu does not name {', '.join(unused)}, so that price is not used.")
    if len(gpus) == 1:
        job = job.on(gpus[0])
    return Question(job, gpus, given, fixed, recipe, tuple(notes), tool, prices, **_budget(budget, job))


def _method_and_implementation(method: str | None, name: str | None) -> tuple[str, str | None]:
    if name is None:
        method = _OWN["method"].checked(method or DORA)
        return str(method), FULL_TRAINING if method == FULL_TRAINING else None
    return IMPLEMENTATIONS[_OWN["impl"].checked(name)].method, name


def _sharded_if_need_be(job: Job, gpus: Sequence[catalog.Gpu]) -> Job:
    """Plain DDP where that fits, and otherwise ZeRO-3."""
    if any(estimate(job, gpu).fits for gpu in gpus):
        return job
    return replace(job, layout=replace(job.layout, zero=3))


def _checked(job: Job) -> Job:
    """With its targets and layers in their one spelling. What is not modelled is refused."""
    shape, work = job.shape, job.workload
    if (work.layers or 0) > len(shape.blocks):
        raise InputError(
            f"--layers {work.layers} is more than the {len(shape.blocks)} known layers of {work.model}."
        )
    if job.mean_seq_len is not None and work.lengths != FULL_LENGTH:
        raise InputError(f"--mean-seq-len does not apply beside --lengths, which is {work.lengths}.")
    if job.mean_seq_len is not None and _OWN["mean_seq_len"].checked(job.mean_seq_len) > work.seq_len:
        raise InputError(f"--mean-seq-len {job.mean_seq_len} exceeds --seq-len {work.seq_len}, the longest.")
    trains_adapter = shape.hidden and work.rank and work.phase != "inference"
    if job.objective == DPO and not (trains_adapter and work.loss == PLAIN_LOSS):
        raise InputError("DPO is modelled only for training a language model's adapter, with the plain loss.")
    if work.rank and shape.targeted_experts(work.target_modules):
        attention = dict.fromkeys(m.name for b in shape.blocks for m in b.linears[: b.before_attention + 1])
        raise InputError(
            f"{work.model} is a mixture of experts, and --targets {work.target_modules} includes them. "
            "PEFT's DoRA cannot adapt them, and its LoRA on them is not modelled here. "
            f"Give --targets {','.join(attention)}."
        )
    if shape.blocks and work.rank:
        work = with_known_targets(work, shape.layer_names)
    return replace(job, workload=replace(work, layers=None) if work.layers == len(shape.blocks) else work)


def _recipe_flags(recipe: Mapping[str, str]) -> dict[str, Any]:
    """Megatron's distributed optimizer is ZeRO-1. The recipes' table does not say what they recompute."""
    counts = {name: int(recipe[name]) for name in ("num_gpus", "tp", "pp", "cp", "ep", "seq_len")}
    batch = int(recipe["micro_batch"])
    replicas = counts["num_gpus"] // (counts["tp"] * counts["pp"] * counts["cp"])
    return {
        **{name: recipe[name] for name in ("model", "gpu", "precision")},
        **counts,
        "batch": batch,
        "grad_accum": int(recipe["global_batch"]) // (batch * replicas),
        "impl": FULL_TRAINING,
        "zero": 1,
    }


def _gpus_and_prices(names: str | None, price: object) -> tuple[tuple[catalog.Gpu, ...], dict[str, float]]:
    """Without names, the GPUs that have a price are meant, or else all."""
    gpus, text, prices = find_gpus(names) if names else [], str(price), {}
    if "=" in text:
        for entry in re.split(r",(?=[^,=]*=)", text):  # not at a decimal comma
            name, _, number = entry.partition("=")
            prices[find_gpu(name).name] = numbers.real(number)
    elif price is not None:
        if len(gpus) != 1:
            raise InputError('With several GPUs, --price names each one, as in "H100=2.5,RTX 4090=0.4".')
        prices[gpus[0].name] = numbers.real(text)
    if not all(0 <= value < math.inf for value in prices.values()):
        raise InputError(f"--price must be 0 or more, not {text}.")
    return tuple(gpus or [find_gpu(name) for name in prices] or priced_gpus()), prices


def _budget(values: dict[str, Any], job: Job) -> dict[str, Any]:
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise InputError(f"{flag(name)} must be a number above 0, not {value:g}.")
    if values.get("mfu", 0) > 1:
        raise InputError(f"--mfu is a fraction, such as 0.4, and cannot be {values['mfu']:g}.")
    examples, epochs = values.pop("examples", None), values.pop("epochs", None)
    if (examples and "tokens" in values) or (epochs and not examples):
        raise InputError("The budget is either --tokens, or --examples with --epochs.")
    if examples:
        values["tokens"] = (
            examples * (epochs or 1) * job.tokens / (job.workload.batch * job.workload.grad_accum)
        )
    return values


def _layout(fixed: Mapping[str, Any]) -> Layout:
    ways = Layout(**fixed)
    if ways.fsdp2 and fixed.get("zero", 3) != 3:
        raise InputError(f"--fsdp2 shards the weights, which --zero {ways.zero} does not.")
    least = math.lcm(ways.sharers, ways.pp * ways.ep)
    return replace(ways, num_gpus=fixed.get("num_gpus", max(1, least)), zero=3 if ways.fsdp2 else ways.zero)


def _workload(name: str, implementation: str, given: dict[str, Any]) -> Workload:
    """As `run` would settle it on a GPU, but as a real training: whole steps, and a loss on every token."""
    full = implementation == FULL_TRAINING
    if full and (stray := given.keys() & ONLY_FOR_ADAPTERS):
        raise InputError(f"{flag(stray.pop())} does not apply to full training.")
    precision = _OWN["precision"].checked(given.get("precision", "bf16"))
    flags = {
        "phase": "gradient" if given.get("preset") == "paper" and not full else "step",
        **given,
        "precision": "bf16" if "fp8" in precision else precision,
    }
    request = Request(**flags) | {"model": name}  # `run` knows fewer models
    if implementation in RUNNABLE:
        request["impl"] = implementation  # to refuse it in a phase that it does not have
    work = plan_for(request, ANY_GPU).workload
    if work.loss_tokens and not given.keys() & {"loss_tokens", "preset"}:
        work = replace(work, loss_tokens=work.seq_len)
    if full:  # whatever a preset says
        work = replace(work, rank=0, dropout=0.0, quantization=UNQUANTIZED)
    return replace(work, precision=precision)


def _own_config(name: str, may_read: bool) -> Any:
    if not may_read and not known_shape(name):
        raise unknown_name("model", name, catalog.configs(), "For any other, paste its config.json.")
    misspelt = "/" not in name and not known_shape(name) and close_names(name, catalog.configs())
    if misspelt and not os.path.exists(name):  # noqa: PTH110  (pathlib raises on odd names)
        raise unknown_name("model", name, catalog.configs(), models.ANY_OTHER_MODEL)
    return models.own_config(name) if may_read else None
