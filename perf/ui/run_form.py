"""The Run form. Each flag of `run` is a link parameter, run_<flag>; an empty field takes its default."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import streamlit as st

from perf import catalog
from perf.bench.request import CHOICES, Device, Plan, Request, plan_for
from perf.bench.workload import IMPLEMENTATIONS, linear_features, model_label
from perf.errors import InputError
from perf.ui import fields, link
from perf.ui.comparisons import Selection
from perf.ui.text import PHASE_HELP, code, glossary

PARAMETERS = tuple(f"run_{name}" for name in ("device", "gpu", *Request.__dataclass_fields__))
OPTIONS: dict[str, Sequence[str]] = {**CHOICES, **fields.SWITCH}
FORM = fields.Form("run_", OPTIONS, decimals=["dropout"])
# Label and help, in rows as they are drawn.
MAIN_FIELDS = {
    "preset": ("Preset", "paper: the protocol of arXiv:2603.22276. The other fields override it."),
    "phase": ("Phase", PHASE_HELP),
    "precision": ("Precision", "The base model's. bf16 and fp16 run under autocast."),
    "layers": ("Layers", "Keep only the first N decoder layers."),
    "rank": ("Rank", "The adapter's rank; alpha is twice that."),
    "seq_len": ("Tokens", "Tokens in a sequence."),
    "grad_accum": ("Micro-batches", "Forward and backward passes in one timed iteration."),
    "repeats": ("Repeats", "Timed samples of each implementation. More give a narrower interval."),
}
MORE_FIELDS = {
    "batch": ("Batch", "Sequences in a micro-batch."),
    "loss_tokens": ("Loss tokens", "Compute logits and loss for the last N tokens."),
    "dropout": ("Dropout", "The adapter's dropout."),
    "checkpointing": ("Checkpointing", "Recompute activations in the backward pass."),
    "adapter_precision": ("Adapter precision", "fp32, or the base's precision."),
    "optimizer": ("Optimizer", "For the step phase."),
    "backend": ("Back end", "torch keeps fused DoRA on plain PyTorch."),
}


def prefilled(selection: Selection) -> dict[str, list[str]]:
    """The current link, with the form set to measure what `selection` asks for."""
    wanted = [name for name in (selection.baseline, *selection.implementations) if name in IMPLEMENTATIONS]
    form = {
        "run_model": list(selection.model[:1]),
        "run_precision": list(selection.precision[:1]),
        "run_phase": [selection.phase],
        "run_rank": [str(selection.rank)] if selection.rank else [],
        "run_impl": list(dict.fromkeys(["peft", *wanted])),
    }
    dropped = (*PARAMETERS, link.CUT_OFF)  # a cut-off would hide the new run
    kept = {name: values for name, values in link.parameters().items() if name not in dropped}
    return kept | {name: values for name, values in form.items() if values}


def url_for(settings: Mapping[str, Any], implementations: Iterable[str]) -> str:
    """The form, set to measure a stored workload with some of its columns changed."""
    form = {f"run_{name}": value for name, value in settings.items() if value is not None}
    form = {name: value for name, value in form.items() if name in PARAMETERS}
    if "run_checkpointing" in form:
        form["run_checkpointing"] = "on" if form["run_checkpointing"] else "off"
    if linear_features(settings["model"]):
        form = {name: value for name, value in form.items() if name not in ("run_layers", "run_loss_tokens")}
    elif form.get("run_loss_tokens", 0) > form.get("run_seq_len", 0):
        del form["run_loss_tokens"]
    ours = ["fused" if name == "paper_fused" else name for name in implementations]
    runnable = [name for name in dict.fromkeys(["peft", *ours]) if name in IMPLEMENTATIONS]
    return link.url("run", form | {"run_impl": runnable})


def draw(devices: Sequence[Device]) -> Plan | None:
    """The plan that the form describes. If there is none, the page says why."""
    by_name = {device.name: device for device in devices}
    gpu = link.one("run_gpu", str)
    suited = [device for device in devices if device.gpu == gpu]
    if gpu and not suited:
        st.info(f"This machine has no {code(gpu)}. The command below also runs on one that has.")
    device = by_name[link.choice("run_device", by_name) or (suited or devices)[0].name]
    given = FORM.read([*MAIN_FIELDS, *MORE_FIELDS])
    model, implementations = link.one("run_model", str), link.values("run_impl")
    flags = fields.as_flags(given)
    try:
        plan = plan_for(Request(model=model, impl=",".join(implementations) or None, **flags), device)
        defaults, problem = _settings(plan), None
    except InputError as error:
        plan, defaults, problem = None, {}, str(error)

    left, right = st.columns(2)
    left.selectbox(
        "Device",
        list(by_name),
        format_func=lambda name: f"{by_name[name].gpu}, {by_name[name].memory_mib / 1024:.0f} GiB ({name})",
        **link.bound("run_device", device.name),
    )
    right.selectbox(
        "Model to run",
        _with(["linear-4096x4096", *catalog.models()], [model] if model else []),
        index=None,
        accept_new_options=True,
        placeholder=defaults.get("model", "Default"),
        help="Pick one, or type `linear-<in>x<out>`, a Hugging Face id or a folder. "
        "Catalog models get random weights.",
        **link.bound("run_model", model),
    )
    FORM.draw(MAIN_FIELDS, given, defaults)
    st.multiselect(
        "Implementations",
        _with(IMPLEMENTATIONS, implementations),
        placeholder=defaults.get("impl", "Default"),
        help=glossary(IMPLEMENTATIONS),
        **link.bound("run_impl", implementations),
    )
    with st.expander("More settings", expanded=any(given[name] is not None for name in MORE_FIELDS)):
        FORM.draw(MORE_FIELDS, given, defaults)
    if plan:
        link.spell_out("run_model", plan.workload.model)
        link.spell_out("run_impl", plan.implementations)
        FORM.spell_out({name: defaults[name] for name in given})
    if problem:
        st.error("These settings cannot run.", icon=":material/error:")
        st.text(problem)
    return plan


def _with(options: Iterable[str], chosen: Iterable[str]) -> list[str]:
    return list(dict.fromkeys([*options, *chosen]))


def _settings(plan: Plan) -> dict[str, str]:
    """What each empty field comes to."""
    more = {
        "impl": ", ".join(plan.implementations),
        "preset": None,
        "repeats": plan.repeats,
        "backend": plan.backend,
    }
    return fields.placeholders(vars(plan.workload) | more | {"model": model_label(vars(plan.workload))})
