"""The Run form. Each flag of `run` is a link parameter, run_<flag>; an empty field takes its default."""

from collections.abc import Iterable, Sequence
from typing import Any

import streamlit as st

from perf.errors import InputError
from perf.estimate.admission import admit
from perf.jobs import grid, queue
from perf.store.comparisons import Selection
from perf.ui.kit import access, config_upload, fields, link
from perf.ui.kit.text import caution, code, described, glossary, title_of
from perf.ui.views.view import DEFAULT_IMPLEMENTATIONS
from perf.workload.implementations import IMPLEMENTATIONS, RUNNABLE
from perf.workload.models import folder_of, own_config
from perf.workload.request import SETTINGS, Device, Plan, Request, inapplicable, plan_for
from perf.workload.setting import Row
from perf.workload.settings import WORKLOAD_SETTINGS, model_label

FORM = fields.Form("run_", SETTINGS)
PARAMETERS = ("run_device", "run_gpu", *FORM.parameters())
WIDE_FIELDS = ("model", "preset", "impl")
# About half a minute of SmolLM2 on two cores. The loss is cut with the layers, so that it keeps its share.
QUICK_LOOK = {"layers": 2, "seq_len": 256, "batch": 1, "grad_accum": 1, "loss_tokens": 16}


def prefilled(selection: Selection) -> dict[str, list[str]]:
    """The current link, with the form set to measure what `selection` asks for."""
    wanted = [name for name in (selection.baseline, *selection.implementations) if name in RUNNABLE]
    if tuple(selection.implementations) == DEFAULT_IMPLEMENTATIONS:  # the form then has no dropout
        wanted = [name for name in wanted if IMPLEMENTATIONS[name].dropout == "peft"]
    form = {
        "run_model": list(selection.model[:1]),
        "run_gpu": list(selection.gpu[:1]),
        "run_precision": list(selection.precision[:1]),
        "run_phase": [selection.phase],
        "run_rank": [str(selection.rank)] if selection.rank else [],
        "run_impl": list(dict.fromkeys(["peft", *wanted])),
    }
    kept = {name: values for name, values in link.parameters().items() if name not in (*PARAMETERS, "mode")}
    return kept | {name: values for name, values in form.items() if values}


def url_for(row: Row, implementations: Iterable[str]) -> str:
    """The form, set to measure a stored workload with some of its columns changed."""
    flags = {name: row.get(setting.column) for name, setting in WORKLOAD_SETTINGS.items()}
    flags |= {"backend": row.get("backend")} | dict.fromkeys(inapplicable(row))
    if (flags["loss_tokens"] or 0) > (flags["seq_len"] or 0):
        flags["loss_tokens"] = None
    form = FORM.as_parameters(flags) | ({"run_gpu": [row["gpu"]]} if row["gpu"] else {})
    ours = ["fused" if name == "paper_fused" else name for name in implementations]
    runnable = [name for name in dict.fromkeys(["peft", *ours]) if name in RUNNABLE]
    return link.to("run", **dict.fromkeys((*PARAMETERS, "mode")) | form | {"run_impl": runnable})


def draw(devices: Sequence[Device]) -> tuple[Plan | None, bool]:
    """The plan that the form describes, and whether it can run here. If not, the page says why."""
    by_name, device = _devices(devices)
    is_here = device in devices
    config_upload.draw(FORM)
    opening = not any(link.values(parameter) for parameter in PARAMETERS)
    if opening:
        link.open_on({parameter: [] for parameter in PARAMETERS} | FORM.as_parameters(_opening_flags(device)))
    given = FORM.read()
    plan, problem, settled = None, None, dict[str, Any]()
    try:
        plan = plan_for(Request(**given), device)
        settled = plan.flags() | {"model": model_label(vars(plan.workload)), "preset": None}
        FORM.spell_out(plan.flags() | {"quantization": given.get("quantization")})  # a model may have its own
        plan = _admitted(plan)
        settled |= {"quantization": plan.workload.quantization}
    except InputError as error:  # a plan that is too large for this machine stays, as a command for another
        problem = FORM.with_titles(str(error))

    left, middle, right = st.columns([3, 3, 2])
    left.selectbox(
        "Device",
        list(by_name),
        format_func=lambda name: _device_label(by_name[name], by_name[name] in devices),
        **link.bound("run_device", device.name),
    )
    with middle:
        FORM.draw_one("model", given, settled, label="Model to run")
    with right:
        FORM.draw_one("preset", given, settled)
    FORM.draw(FORM.names(prominent=True, without=WIDE_FIELDS), given, settled)
    usual = " · ".join(map(title_of, plan.implementations)) if plan else "Default"
    FORM.draw_one("impl", given, settled, help=glossary(RUNNABLE), format_func=title_of, placeholder=usual)
    more = FORM.names(prominent=False, without=WIDE_FIELDS)
    with st.expander("More settings", expanded=any(name in given for name in more)):
        FORM.draw(more, given, settled)
    if problem:
        st.error(
            "These settings cannot run here." if plan and is_here else "These settings cannot run.",
            icon=":material/error:",
        )
        st.text(problem)
    if opening:
        st.caption(
            "This is the typical fine-tune, cut down for a quick look. Clear a field for its full size."
        )
    for note in plan.notes if plan else ():
        caution(note)
    if device.name == "cpu" and plan and plan.workload.loss_tokens and (problem or plan.notes):
        shorter = FORM.as_parameters(_quick_look(device))
        st.button(
            "Cut it down for this CPU", icon=":material/content_cut:", on_click=link.change, args=(shorter,)
        )
    return plan, is_here and problem is None


def _devices(own: Sequence[Device]) -> tuple[dict[str, Device], Device]:
    """Those on offer, by name, and the chosen one. A GPU that the link asks for may be another machine's."""
    gpu = link.one("run_gpu", str)
    suited = [device for device in own if device.gpu == gpu]
    if gpu and not suited and not gpu.startswith("CPU"):
        suited = [grid.device_elsewhere(gpu)]
    by_name = {device.name: device for device in (*own, *suited)}
    device = by_name[link.choice("run_device", by_name) or (suited or own)[0].name]
    if device not in own:
        st.info(f"This machine has no {code(gpu)}. Run the command below on one that has, or pick a device.")
    elif gpu and gpu != device.gpu:
        st.info(f"This link is for {code(gpu)}, but the form is set to {code(device.gpu)}.")
    return by_name, device


def _device_label(device: Device, is_here: bool) -> str:
    if not is_here:
        return f"{device.gpu}, on another machine"
    return f"{device.gpu}, {device.memory_mib / 1024:.0f} GiB ({device.name})"


def submit(plan: Plan) -> queue.Job:
    return queue.submit(plan, described({**vars(plan.workload), "gpu": plan.device.gpu}))


def _quick_look(device: Device) -> dict[str, Any]:
    return QUICK_LOOK | {"precision": device.precision}


def _opening_flags(device: Device) -> dict[str, Any]:
    if device.name == "cpu":
        return {"preset": "typical", "model": "SmolLM2-135M", **_quick_look(device)}
    return {"preset": "typical", "model": "Llama-3.1-8B", "layers": 2, "loss_tokens": 128}


def _admitted(plan: Plan) -> Plan:
    """A visitor's link must not make the server read its disk or the hub."""
    model = plan.workload.model
    if not access.can_change():
        return admit(plan)
    return admit(plan, own_config(model) if folder_of(model) else _hub_config(model))


@st.cache_resource(ttl=600, max_entries=64, show_spinner="Looking up the model")
def _hub_config(model: str) -> Any:
    return own_config(model)
