"""The Run form. Each flag of `run` is a link parameter, run_<flag>; an empty field takes its default."""

from collections.abc import Sequence
from typing import Any

import streamlit as st

from perf.errors import InputError
from perf.estimate.admission import admit
from perf.jobs import queue
from perf.ui import comparisons, job
from perf.ui.kit import access, config_upload, fields, link
from perf.ui.kit.text import caution, code, described, glossary, refusal, small_print, title_of
from perf.workload.implementations import DORA, LINEUPS, LORA, RUNNABLE
from perf.workload.models import own_config
from perf.workload.request import SETTINGS, Device, Plan, Request, gpu_device, plan_for
from perf.workload.setting import Row, as_text
from perf.workload.settings import model_label

FORM = fields.Form("run_", SETTINGS)
PARAMETERS = ("run_device", "run_gpu", *FORM.parameters())
CUT_DOWN = "_cut_down"  # a key of the session's state
WIDE_FIELDS = ("model", "preset", "impl")
# About half a minute of SmolLM2 on two cores. The loss is cut with the layers, so that it keeps its share.
QUICK_LOOK: Row = {"layers": 2, "seq_len": 256, "batch": 1, "grad_accum": 1, "loss_tokens": 16}


def draw(devices: Sequence[Device]) -> tuple[Plan | None, bool]:
    """The plan that the form describes, and whether it can run here. If not, the page says why."""
    is_quick_look = _open(devices[0])
    by_name, device = _devices(devices)
    is_here = device in devices
    config_upload.ask(FORM, FORM.parameters())
    config_upload.show()
    given = FORM.read()
    plan, problem, settled = None, None, dict[str, Any]()
    if comparisons.method() == LORA:
        given.setdefault("method", LORA)
    try:
        FORM.require_numbers()
        plan = plan_for(Request(**given), device)
        settled = plan.flags() | {"model": model_label(vars(plan.workload)), "preset": None, "method": DORA}
        spelt = plan.flags() | {"quantization": given.get("quantization")}  # a model may have its own
        for parameter, texts in FORM.as_parameters(spelt).items():
            link.spell_out(parameter, texts)
        ours = min(plan.implementations, key=comparisons.preference)
        flags, _ = job.of_row({**vars(plan.workload), "gpu": device.gpu, "implementation": ours})
        link.about(link.subject() | job.FORM.as_parameters(flags))
        # A visitor's link must not make the server read its disk or the hub.
        plan = admit(plan, own_config(plan.workload.model) if access.can_change() else None)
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
    FORM.draw_one("impl", given, settled, help=glossary(RUNNABLE), placeholder=usual)
    more = FORM.names(prominent=False, without=WIDE_FIELDS)
    with st.expander("More settings", expanded=any(name in given for name in more)):
        FORM.draw(more, given, settled)
    if problem:
        refusal(
            "These settings cannot run here." if plan and is_here else "These settings cannot run.", problem
        )
    if is_quick_look:
        st.caption("This is TRL's default job, cut down for a quick look. Clear a field for its full size.")
    for note in plan.notes if plan else ():
        caution(note)
    if device.name == "cpu" and plan and plan.workload.loss_tokens and (problem or plan.notes):
        st.button("Cut it down for this CPU", icon=":material/content_cut:", on_click=_cut_down, args=(plan,))
    if changes := st.session_state.pop(CUT_DOWN, None):
        small_print(f"Cut down: {'; '.join(changes)}.")
    return plan, is_here and problem is None


def _open(device: Device) -> bool:
    """An empty form opens on the link's job, or else on a quick look. Returns whether it is the latter."""
    if any(map(link.values, PARAMETERS)):
        return False
    flags: dict[str, Any] = {"preset": "sft", "model": "Llama-3.1-8B", "layers": 2, "loss_tokens": 128}
    if device.name == "cpu":
        flags |= {"model": "SmolLM2-135M", "precision": device.precision, **QUICK_LOOK, "batch": 3}
    if is_named := job.is_named():
        reading = job.read()
        flags = reading.settled | {"impl": None}
        if flags.get("num_gpus", 1) > 1 or flags.get("objective") == "dpo":
            st.info("A benchmark is of supervised training on one GPU, so this is not quite your job.")
        if reading.job and reading.job.ours:
            flags["impl"] = ",".join(reading.job.contenders)
        flags["method"] = flags.get("method") if flags.get("method") in LINEUPS else None
    cleared = dict.fromkeys((*PARAMETERS, *job.PARAMETERS, *job.PAIR, "run"))
    link.open_on({**cleared, **FORM.as_parameters(flags), "run_gpu": flags.get("gpu", "").split(",")[0]})
    return not is_named


def _cut_down(plan: Plan) -> None:
    now = plan.flags()
    smaller = {name: value for name, value in QUICK_LOOK.items() if not now[name] or value < now[name]}
    if now["precision"] != plan.device.precision:
        smaller |= {"precision": plan.device.precision, "adapter_precision": "fp32"}
    st.session_state[CUT_DOWN] = [
        f"{SETTINGS[name].title.lower()} from {as_text(now[name] or 'all')} to {value}"
        for name, value in smaller.items()
        if value != now[name]
    ] or ["nothing, since it is as small as a quick look already. Choose a smaller model or rank"]
    link.change(FORM.as_parameters(smaller))


def _devices(own: Sequence[Device]) -> tuple[dict[str, Device], Device]:
    """Those on offer, by name, and the chosen one. A GPU that the link asks for may be another machine's."""
    link.spell_out("run_gpu", gpu := link.one("run_gpu", str))
    suited = [device for device in own if device.gpu == gpu]
    if gpu and not suited and not gpu.startswith("CPU"):
        suited = [gpu_device(gpu)]
    by_name = {device.name: device for device in (*own, *suited)}
    device = by_name[link.choice("run_device", by_name) or (suited or own)[0].name]
    if device not in own:
        st.info(
            f"This machine has no {code(gpu)}. Run the command below on one that has, or pick a device. On "
            "Colab or Kaggle, the notebook `examples/measure.ipynb` measures a trainer of your own."
        )
        link.page_link("pages/run.py", "Take a quick look on this machine", "bolt")
    elif gpu and gpu != device.gpu:
        st.info(f"This link is for {code(gpu)}, but the form is set to {code(device.gpu)}.")
    return by_name, device


def _device_label(device: Device, is_here: bool) -> str:
    if not is_here:
        return f"{device.gpu}, on another machine"
    return f"{device.gpu}, {device.memory_mib / 1024:.0f} GiB ({device.name})"


def submit(plan: Plan) -> queue.Job:
    return queue.submit(plan, described({**vars(plan.workload), "gpu": plan.device.gpu}))
