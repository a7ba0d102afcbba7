"""The Plan form. Each flag of `plan` is a link parameter, plan_<flag>; an empty field takes its default."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import streamlit as st

from perf import catalog
from perf.errors import InputError
from perf.estimate.question import BUDGET_FLAGS, LAYOUT_FLAGS, PLAN_SETTINGS, Question, ask
from perf.estimate.wording import count
from perf.ui.kit import access, config_upload, fields, filters, link

TOKENS = 1e8
OPENING = {"model": "Llama-3.1-8B", "gpu": "RTX 4090", "preset": "typical", "tokens": TOKENS}
FORM = fields.Form("plan_", PLAN_SETTINGS)
PASTED = "plan_config"
PARAMETERS = (PASTED, *FORM.parameters())
FIRST = ("model", "gpu", "quantization", "seq_len", "tokens", "price")
BELOW = ("impl", "mfu", *LAYOUT_FLAGS)
# A training config or a recipe replaces the job, but says nothing of these.
BUDGET = [FORM.prefix + name for name in BUDGET_FLAGS]


@dataclass(frozen=True)
class Filled:
    """The form as the link fills it in."""

    given: Mapping[str, Any]
    pasted: str | None
    question: Question | None
    problem: str | None

    @property
    def settled(self) -> dict[str, Any]:
        """What the empty fields come to."""
        return _defaults(self.given) | (_settings(self.question) if self.question else {})


def read() -> Filled:
    given, pasted = FORM.read(), link.one(PASTED, str)
    defaults = _defaults(given)
    # Whatever follows from other fields stays out of a shared link, so that it still follows them there.
    opening = {name: value for name, value in OPENING.items() if defaults.get(name) == value}
    FORM.spell_out(opening | {"tokens": count(TOKENS)} | ({"model": None} if pasted else {}))
    try:
        return Filled(given, pasted, ask(defaults | given, pasted, may_read=access.can_change()), None)
    except InputError as error:
        return Filled(given, pasted, None, FORM.with_titles(str(error)))


def draw_job(form: Filled) -> None:
    given, settled = form.given, form.settled
    with st.container(horizontal=True, key="plan-job"):
        hint = "Pick one, type a Hugging Face id or a folder, or paste a config.json under More settings."
        # A pasted config takes the model's place, until a model is chosen.
        shown = {**given, "model": None} if form.pasted else given
        FORM.draw_one("model", shown, settled, resets=[PASTED], help=hint)
        for name in FIRST[1:]:
            FORM.draw_one(name, given, settled)
    more = [name for name in ("preset", *FORM.settings) if name not in (*FIRST, *BELOW, "recipe")]
    changed = len(given.keys() & more)
    with st.container(horizontal=True):
        with st.popover("Upload your training config", icon=":material/upload_file:"):
            uploads = config_upload.ask(FORM, kept=[*BUDGET, "plan_gpu"], resets=[PASTED], phase="step")
        opened = st.toggle(
            f"More settings{f' ({changed} set)' * bool(changed)}", bool(form.pasted), key="_plan_more"
        )
    config_upload.show(uploads, phase="step")
    if opened:
        with st.container(border=True):
            FORM.draw(list(dict.fromkeys(more)), given, settled)
            pasting = link.bound(PASTED, form.pasted or "", ["plan_model"])
            st.text_area("A model's config.json, in place of the model", **pasting)
    if form.problem:
        st.error("These settings cannot be planned.", icon=":material/error:")
        st.text(form.problem)


def draw_sharding(form: Filled) -> None:
    chosen = form.given.keys() & {"recipe", *BELOW}
    with st.expander("Another method, several GPUs, or a pretraining recipe", expanded=bool(chosen)):
        FORM.draw_one(
            "recipe",
            form.given,
            {"recipe": None},
            resets=[parameter for parameter in PARAMETERS if parameter not in BUDGET],
            format_func=lambda name: name + " (no measurement)" * bool(catalog.recipes()[name]["alias_of"]),
        )
        FORM.draw(BELOW, form.given, form.settled)


def _defaults(chosen: Mapping[str, Any]) -> dict[str, Any]:
    """A typical fine-tune's step, on the model and GPU of the filters where those can be planned for."""
    if "recipe" in chosen:
        return {"tokens": TOKENS}
    plannable: dict[str, Mapping[str, Any]] = {
        "model": catalog.configs(),
        "gpu": catalog.gpus(),
        "precision": catalog.PEAK_COLUMNS,
    }
    filtered = {
        name: value
        for name, values in filters.chosen().items()
        for value in values
        if value in plannable[name]
    }
    return OPENING | filtered | {"phase": "gradient" if chosen.get("preset") == "paper" else "step"}


def _settings(question: Question) -> dict[str, Any]:
    scenario = question.scenario
    values = scenario.workload.flags() | asdict(scenario.layout) | {"impl": scenario.implementation}
    if not scenario.workload.rank:
        values |= dict.fromkeys(("rank", "adapter_precision", "dropout", "quantization", "targets"))
    return values | {"gpu": question.gpu.name, "price": None, "mfu": None, "tokens": question.tokens}
