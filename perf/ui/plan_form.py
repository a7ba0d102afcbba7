"""The Plan form. Each flag of `plan` is a link parameter, plan_<flag>; an empty field takes its default."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import streamlit as st

from perf import catalog
from perf.bench.request import CHOICES
from perf.errors import InputError
from perf.estimate.peak import SAVED_OUTPUTS
from perf.planning.question import BUDGET_FLAGS, Question, ask
from perf.ui import access, fields, filters, link, run_form

DEFAULTS = {"model": "Qwen3-VL-8B", "gpu": "H200", "phase": "step", "tokens": 1e9}
WORKLOAD_TEXTS = run_form.MAIN_FIELDS | run_form.MORE_FIELDS
MAIN_FIELDS = {
    "gpu": ("GPU to plan for", "From the catalog."),
    "impl": (
        "Method",
        "full trains every weight, lora is LoRA, and the others are DoRA; peft is PEFT's own.",
    ),
    **{name: WORKLOAD_TEXTS[name] for name in ("phase", "precision", "rank", "seq_len", "batch")},
    "num_gpus": ("GPUs", "With no other sharding set, they use ZeRO-3."),
    "tokens": ("Token budget", "All the tokens to process."),
    "price": ("Price of a GPU-hour", "In any currency."),
    "mfu": ("MFU", "A fraction, such as 0.4, in place of the nearest stored measurement."),
    "checkpointing": WORKLOAD_TEXTS["checkpointing"],
}
MORE_FIELDS = {
    "tp": ("Tensor parallel", "With sequence parallelism."),
    "pp": ("Pipeline stages", "One-forward-one-backward."),
    "ep": ("Expert parallel", "For a mixture of experts."),
    "zero": ("ZeRO stage", "1 shards optimizer state, 2 gradients too, and 3 weights too."),
    "cp": ("Context parallel", "Splits each sequence."),
    **{
        name: WORKLOAD_TEXTS[name]
        for name in (
            "preset",
            "grad_accum",
            "loss_tokens",
            "layers",
            "dropout",
            "adapter_precision",
            "optimizer",
        )
    },
}
FLAGS = (*MAIN_FIELDS, *MORE_FIELDS)
PARAMETERS = tuple(f"plan_{name}" for name in ("model", "recipe", "config", *FLAGS))


def draw() -> Question | None:
    """The question that the form asks. If there is none, the page says why."""
    options: dict[str, Sequence[str]] = {**CHOICES, **fields.SWITCH, "impl": list(SAVED_OUTPUTS)}
    options |= {"gpu": list(catalog.gpus()), "precision": list(catalog.PEAK_COLUMNS)}
    form = fields.Form("plan_", options, decimals=(*BUDGET_FLAGS, "dropout"))
    given = form.read(FLAGS)
    model, config = link.one("plan_model", str), link.one("plan_config", str)
    recipe = link.choice("plan_recipe", catalog.recipes())
    chosen = {
        name: value
        for name, value in (fields.as_flags(given) | {"model": model}).items()
        if value is not None
    }
    try:
        question = ask(_defaults(recipe, chosen) | chosen, config, may_read=access.can_change())
        settled, problem = _settings(question), None
    except InputError as error:
        question, settled, problem = None, {}, str(error)

    left, right = st.columns(2)
    left.selectbox(
        "Model to plan for",
        list(dict.fromkeys([*catalog.configs(), *filter(None, [model])])),
        index=None,
        accept_new_options=True,
        placeholder=settled.get("model", "Default"),
        help="Pick one, type a Hugging Face id or a folder, or paste a config under More settings.",
        **link.bound("plan_model", model),
    )
    right.selectbox(
        "Recipe",
        list(catalog.recipes()),
        index=None,
        placeholder="None",
        format_func=lambda name: name + " (no measurement)" * bool(catalog.recipes()[name]["alias_of"]),
        help="A pretraining recipe of Megatron-Bridge, as a starting point.",
        **link.bound(
            "plan_recipe", recipe, [f"plan_{n}" for n in ("model", "config", *FLAGS) if n not in BUDGET_FLAGS]
        ),
    )
    form.draw(MAIN_FIELDS, given, settled)
    with st.expander(
        "Sharding and more settings", expanded=bool(config) or any(given[n] for n in MORE_FIELDS)
    ):
        form.draw(MORE_FIELDS, given, settled)
        st.text_area("A config.json, in place of the model", **link.bound("plan_config", config or ""))
    if question and not config:
        link.spell_out("plan_model", question.scenario.workload.model)
    form.spell_out(
        {
            name: text
            for name, text in settled.items()
            if name in FLAGS and name not in ("tp", "pp", "cp", "ep", "zero")
        }
    )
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


def _settings(question: Question) -> dict[str, str]:
    scenario = question.scenario
    values = asdict(scenario.workload) | asdict(scenario.layout) | {"impl": scenario.implementation}
    if not scenario.workload.rank:
        values |= dict.fromkeys(("rank", "adapter_precision", "dropout"))
    values |= {"gpu": question.gpu.name, "tokens": question.tokens and round(question.tokens), "preset": None}
    return fields.placeholders(values | {"price": question.price, "mfu": question.mfu})
