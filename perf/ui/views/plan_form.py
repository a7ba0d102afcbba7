"""The Plan form. Each flag of `plan` is a link parameter, plan_<flag>; an empty field takes its default."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import streamlit as st

from perf import catalog
from perf.errors import InputError
from perf.estimate.question import BUDGET_FLAGS, PLAN_SETTINGS, Question, ask
from perf.ui.kit import access, fields, filters, link

DEFAULTS = {"model": "Qwen3-VL-8B", "gpu": "H200", "phase": "step", "tokens": 1e9}
FORM = fields.Form("plan_", PLAN_SETTINGS)
PARAMETERS = ("plan_config", *FORM.parameters())
WIDE_FIELDS = ("model", "recipe")
KEPT_BY_A_RECIPE = [f"plan_{name}" for name in ("recipe", *BUDGET_FLAGS)]
# Spelled out in a link, these would stop the search for the fewest GPUs.
SHARDING = ("tp", "pp", "cp", "ep", "zero")


def draw() -> Question | None:
    """The question that the form asks. If there is none, the page says why."""
    given, config = FORM.read(), link.one("plan_config", str)
    try:
        question = ask(_defaults(given.get("recipe"), given) | given, config, may_read=access.can_change())
        settled, problem = _settings(question), None
    except InputError as error:
        question, settled, problem = None, {}, str(error)

    left, right = st.columns(2)
    with left:
        hint = "Pick one, type a Hugging Face id or a folder, or paste a config under More settings."
        FORM.draw_one("model", given, settled, help=hint)
    with right:
        resets = [parameter for parameter in PARAMETERS if parameter not in KEPT_BY_A_RECIPE]
        FORM.draw_one(
            "recipe",
            given,
            {"recipe": None},
            format_func=lambda name: name + " (no measurement)" * bool(catalog.recipes()[name]["alias_of"]),
            **link.bound("plan_recipe", given.get("recipe"), resets),
        )
    FORM.draw(FORM.names(prominent=True, without=WIDE_FIELDS), given, settled)
    more = FORM.names(prominent=False, without=WIDE_FIELDS)
    with st.expander("Sharding and more settings", expanded=bool(config or given.keys() & more)):
        FORM.draw(more, given, settled)
        st.text_area("A config.json, in place of the model", **link.bound("plan_config", config or ""))
    FORM.spell_out(settled | dict.fromkeys([*SHARDING, *["model"] * bool(config)]))
    if problem:
        st.error("These settings cannot be planned.", icon=":material/error:")
        st.text(problem)
    return question


def _defaults(recipe: str | None, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """A real training's step, on the model and GPU of the filters where those can be planned for."""
    if recipe:
        return {"recipe": recipe, "tokens": DEFAULTS["tokens"]}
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
    return DEFAULTS | filtered | ({"phase": "gradient"} if "preset" in chosen else {})


def _settings(question: Question) -> dict[str, Any]:
    scenario = question.scenario
    values = scenario.workload.flags() | asdict(scenario.layout) | {"impl": scenario.implementation}
    if not scenario.workload.rank:
        values |= dict.fromkeys(("rank", "adapter_precision", "dropout", "quantization", "targets"))
    values |= {"gpu": question.gpu.name, "tokens": question.tokens and round(question.tokens), "preset": None}
    return values | {"price": question.price, "mfu": question.mfu}
