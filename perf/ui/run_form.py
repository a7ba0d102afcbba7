"""The Run form. Each flag of `run` is a link parameter, run_<flag>; an empty field takes its default."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

import streamlit as st

from perf import catalog
from perf.bench.request import CHOICES, COUNTS, Device, Plan, Request, plan_for
from perf.bench.workload import IMPLEMENTATIONS, model_label
from perf.errors import InputError
from perf.ui import link
from perf.ui.comparisons import Selection
from perf.ui.text import PHASE_HELP, glossary

PARAMETERS = tuple(f"run_{name}" for name in ("device", *(field.name for field in fields(Request))))
OPTIONS: dict[str, Sequence[str]] = {**CHOICES, "checkpointing": ("on", "off")}
LARGEST_COUNT = 10**9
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
FIELDS_IN_A_ROW = 4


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
    kept = {name: values for name, values in link.parameters().items() if name not in PARAMETERS}
    return kept | {name: values for name, values in form.items() if values}


def draw(devices: Sequence[Device]) -> Plan | None:
    """The plan that the form describes. If there is none, the page says why."""
    by_name = {device.name: device for device in devices}
    device = by_name[link.choice("run_device", by_name) or devices[0].name]
    given = {name: _read(name) for name in (*MAIN_FIELDS, *MORE_FIELDS)}
    model, implementations = link.one("run_model", str), link.values("run_impl")
    flags: dict[str, Any] = given | {"checkpointing": {"on": True, "off": False}.get(given["checkpointing"])}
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
    _draw_fields(MAIN_FIELDS, given, defaults)
    st.multiselect(
        "Implementations",
        _with(IMPLEMENTATIONS, implementations),
        placeholder=defaults.get("impl", "Default"),
        help=glossary(IMPLEMENTATIONS),
        **link.bound("run_impl", implementations),
    )
    with st.expander("More settings", expanded=any(given[name] is not None for name in MORE_FIELDS)):
        _draw_fields(MORE_FIELDS, given, defaults)
    if problem:
        st.error("These settings cannot run.", icon=":material/error:")
        st.text(problem)
    return plan


def _with(options: Iterable[str], chosen: Iterable[str]) -> list[str]:
    return list(dict.fromkeys([*options, *chosen]))


def _read(name: str) -> Any:
    if name in OPTIONS:
        return link.choice(f"run_{name}", OPTIONS[name])

    def number(text: str) -> float:
        value = int(text) if name in COUNTS else float(text)
        if not abs(value) <= LARGEST_COUNT:  # more than a browser's number field can hold, or NaN
            raise ValueError(text)
        return value

    return link.one(f"run_{name}", number)


def _settings(plan: Plan) -> dict[str, str]:
    """What each empty field comes to."""
    workload = vars(plan.workload)
    return {
        **{name: "not used" if value is None else str(value) for name, value in workload.items()},
        "model": model_label(workload),
        "layers": str(workload["layers"] or "all"),
        "checkpointing": "on" if workload["checkpointing"] else "off",
        "impl": ", ".join(plan.implementations),
        "preset": "none",
        "repeats": str(plan.repeats),
        "backend": plan.backend,
    }


def _draw_fields(
    texts: Mapping[str, tuple[str, str]], given: Mapping[str, Any], defaults: Mapping[str, str]
) -> None:
    for index, (name, (label, explanation)) in enumerate(texts.items()):
        if index % FIELDS_IN_A_ROW == 0:
            columns = st.columns(FIELDS_IN_A_ROW)
        column = columns[index % FIELDS_IN_A_ROW]
        shared: dict[str, Any] = {"help": explanation, "placeholder": defaults.get(name, "Default")}
        shared |= link.bound(f"run_{name}", given[name])
        if name in OPTIONS:
            column.selectbox(label, OPTIONS[name], index=None, **shared)
        else:
            column.number_input(label, value=None, step=1 if name in COUNTS else 0.05, **shared)
