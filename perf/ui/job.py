"""The job that travels from page to page. Each flag of `plan` is a link parameter, plan_<flag>.

Every estimate on every page is made here, from the flags that its link carries, so that it opens on itself.
"""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import streamlit as st

from perf import catalog
from perf.errors import InputError
from perf.estimate import pricing
from perf.estimate.estimator import Estimate, estimate
from perf.estimate.job import Job
from perf.estimate.question import BUDGET_FLAGS, PLAN_SETTINGS, Question, ask
from perf.store import runs
from perf.ui import comparisons, result
from perf.ui.kit import access, config_upload, fields, filters, link
from perf.ui.kit.data import store
from perf.ui.kit.text import refusal, title_of
from perf.workload.configs.tools import TOOLS
from perf.workload.implementations import (
    BASELINES,
    DORA,
    FULL_TRAINING,
    IMPLEMENTATIONS,
    LINEUPS,
    LORA,
    PAPERS_BASELINE,
    implementation,
)
from perf.workload.request import inapplicable
from perf.workload.setting import Row, flags_of
from perf.workload.settings import IMPLIED, ONLY_FOR_ADAPTERS, WORKLOAD_SETTINGS, model_label, settings_labels
from perf.workload.shape import known_shape

OPENING = {"model": "Llama-3.1-8B", "gpu": "RTX 4090", "preset": "typical"}
# What a map, or a filter for one GPU or one model, goes through.
POPULAR_MODELS = ("Qwen2.5-1.5B", "Llama-3.2-3B", "Qwen2.5-7B", "Llama-3.1-8B", "Qwen3-8B")
POPULAR_GPUS = ("T4", "L4", "RTX 3090", "RTX 4090", "L40S", "A100 80GB", "H100")
# A stored result's hardware need not be in the catalog.
FORM = fields.Form("plan_", PLAN_SETTINGS | {"gpu": replace(PLAN_SETTINGS["gpu"], choices=(), several=True)})
PASTED, TOOL = "plan_config", "plan_tool"
BUDGET = [FORM.prefix + name for name in BUDGET_FLAGS]
SETTINGS = [PASTED, TOOL, *(name for name in FORM.parameters() if name not in BUDGET)]
PAIR = ("implementation", "baseline")  # what a job's figure compares
PARAMETERS = (*SETTINGS, *BUDGET, "estimate")


@dataclass(frozen=True)
class LinkedJob:
    flags: Mapping[str, Any]
    pasted: str | None  # a config.json, in place of the model
    question: Question
    ours: str  # empty where nothing fuses
    baseline: str

    @property
    def hardware(self) -> str:
        return catalog.gpu_name(self.flags.get("gpu", self.question.gpu.name).partition(",")[0])

    @cached_property
    def contenders(self) -> list[str]:
        """The baseline, LoRA as it is and tuned by hand, and ours."""
        job = self.question.job
        rivals = [each.implementation for each in job.side_by_side() if not each.contender.is_dora]
        return list(dict.fromkeys([self.baseline, *(n for n in rivals if n in LINEUPS[LORA][:2]), self.ours]))

    def why_no_estimate(self) -> str | None:
        if not self.ours:
            return "Nothing in this job can be fused, so there is no speedup to estimate."
        if not _is_timed(self.baseline, self.question.job):
            return f"No time can be estimated for {title_of(self.baseline)}. Choose another baseline."
        if self.hardware not in [gpu.name for gpu in pricing.priced_gpus()]:
            return f"No time can be estimated for {self.hardware}. Choose a GPU to see an estimate."
        return None

    def query(self, **changes: Any) -> dict[str, Any]:
        """Of a link to this job, with some flags changed."""
        pair = {"implementation": self.ours, "baseline": self.baseline}
        method = self.question.job.contender.method
        own = {PASTED: self.pasted, TOOL: self.question.tool, link.METHOD: LORA if method == LORA else None}
        return {**FORM.as_parameters({**self.flags, **changes}), **own, **pair}

    def comparisons(
        self, names: Sequence[str] = (), gpus: Sequence[str | catalog.Gpu] = (), **settings: Any
    ) -> list[Row]:
        """Of these implementations on these GPUs, by default its own, with some settings changed."""
        if self.why_no_estimate():
            return []
        try:
            question = self.question.changed(settings)
        except InputError:  # more tokens than an iteration may have
            return []
        cards = [catalog.gpus()[gpu] if isinstance(gpu, str) else gpu for gpu in gpus or [self.hardware]]

        def of(name: str, gpu: catalog.Gpu) -> Estimate:
            return estimate(replace(question.job, implementation=name), gpu)

        rivals = {"lora_time_ms": LINEUPS[LORA].stock, "tuned_time_ms": LINEUPS[LORA].tuned}
        return [
            self._compared(of(name, gpu), of(self.baseline, gpu), question.given)
            | {
                key: _time(of(rival, gpu)) if rival in self.contenders else None
                for key, rival in rivals.items()
            }
            for name in names or [self.ours]
            for gpu in cards
        ]

    def _compared(self, own: Estimate, baseline: Estimate, given: Row) -> dict[str, Any]:
        work, name = own.job.workload, own.job.implementation
        # Without the budget: a price is for one GPU.
        flags = {**self.flags, **given, **dict.fromkeys(BUDGET_FLAGS), "gpu": own.gpu.name}
        asked = flags | {"impl": name}
        if self.pasted:
            asked["model"] = "config.json"
        row = dict.fromkeys(("run_id", "workload_id", "speedup_low", "speedup_high", "interval")) | vars(work)
        for side, each in (("", own), ("baseline_", baseline)):
            row |= {f"{side}status": "ok" if each.fits else "oom", f"{side}message": None}
            row |= {f"{side}time_ms": _time(each), f"{side}peak_mib": each.peak_mib}
        ours_ms, baseline_ms = _time(own), _time(baseline)
        return row | {
            **dict.fromkeys(("source", "origin"), comparisons.ESTIMATED),
            **{"name": model_label(row), "facts": settings_labels(row), "gpu": own.gpu.name},
            **{"implementation": name, "baseline": self.baseline, "estimate": own, "widened": False},
            "speedup": baseline_ms / ours_ms if ours_ms and baseline_ms else None,
            "needed_mib": own.needed_mib,
            "command": shlex.join(["dorabench", "plan", *flags_of(asked)]),
            "target": (
                "why",
                self.query(**flags) | {"implementation": name if own.job.contender.fused else self.ours},
            ),
        }


def _is_timed(name: str, job: Job) -> bool:
    return (
        implementation(name).estimated == "time and memory"
        and job.workload.phase in implementation(name).phases
    )


def _time(estimate: Estimate) -> float | None:
    return estimate.step_ms if estimate.fits else None


def resolve(
    flags: Row, pasted: str | None = None, ours: str = "", baseline: str = "", may_read: bool = False
) -> LinkedJob:
    """`ours` holds if it can be estimated. Only `may_read` asks the disk and the hub. Raises InputError."""
    asked = dict(flags)
    if "gpu" in flags:
        known = [name for name in flags["gpu"].split(",") if catalog.gpu_name(name) in catalog.gpus()]
        asked["gpu"] = ",".join(known) or OPENING["gpu"]
    question = ask(asked, pasted, may_read, link.choice(TOOL, [tool.title for tool in TOOLS]) or "")
    job = question.job.with_settings(model=flags["model"]) if pasted and "model" in flags else question.job
    lineup = LINEUPS.get(job.contender.method)
    if not (lineup and job.can_fuse and job.shape.blocks):
        ours = ""
    elif not _is_timed(ours, job):
        is_papers = flags.get("preset") == "paper"
        ours = lineup.ours(job.workload, "peft" if is_papers else comparisons.formula())
    if ours and job.contender.fused:
        job = replace(job, implementation=ours)
    own = [name for name in BASELINES if IMPLEMENTATIONS[name].is_dora == job.contender.is_dora]
    baseline = baseline or next(name for name in own if _is_timed(name, job))
    return LinkedJob(flags, pasted, replace(question, job=job), ours, baseline)


def of_row(row: Row) -> tuple[dict[str, Any], str | None]:
    """The flags of a stored row's job, and its model's config where the name does not give that."""
    known = IMPLIED | {column: value for column, value in row.items() if value is not None}
    flags = {name: known[s.column] for name, s in WORKLOAD_SETTINGS.items() if s.column in known}
    unused = list(inapplicable(flags))
    if flags.get("loss_tokens") == flags.get("seq_len"):
        unused.append("loss_tokens")
    flags["method"] = implementation(row["implementation"]).method
    if flags["method"] == FULL_TRAINING:
        unused += ONLY_FOR_ADAPTERS
    shape = row.get("shape")
    pasted = shape if shape and known_shape(row["model"], shape) != known_shape(row["model"]) else None
    flags = {name: value for name, value in flags.items() if name not in unused}
    return flags | {"gpu": row["gpu"] or "unknown", "preset": OPENING["preset"]}, pasted


def is_named() -> bool:
    """Whether the link says which job, by its settings or by something stored."""
    return any(map(link.values, (*SETTINGS, "run", "estimate")))


@dataclass(frozen=True)
class Reading:
    """What the link says. `job` is None if there is a `problem`."""

    given: Mapping[str, Any]
    flags: Mapping[str, Any]
    job: LinkedJob | None
    problem: str | None = None

    @property
    def settled(self) -> dict[str, Any]:
        """What the empty fields come to."""
        if not self.job:
            return dict(self.flags)
        job = self.job.question.job
        values = job.workload.flags() | vars(job.layout) | {"objective": job.objective}
        names = {"method": job.contender.method, "impl": job.implementation}
        return {"gpu": self.job.hardware, "price": None, **self.flags, **values, **names}


def read(row: Row | None = None, **defaults: Any) -> Reading:
    """The link's settings, or else the job of the stored `row` or of what the link names."""
    baseline = link.choice("baseline", IMPLEMENTATIONS)
    if not any(map(link.values, SETTINGS)) and (row := row or _named_row()):
        flags, pasted = of_row(row)
        link.open_on(
            {**dict.fromkeys(filters.DEPENDENT), **FORM.as_parameters(flags | defaults), PASTED: pasted}
        )
        ran = {each["implementation"] for each in result.named_rows()}
        fair = BASELINES if flags["method"] == DORA else [LINEUPS[LORA].stock]
        baseline = baseline or next((name for name in fair if name in ran), None)
        if row.get("source") == "published" and baseline in (None, LINEUPS[DORA].stock):
            baseline = PAPERS_BASELINE
    elif not (defaults or any(map(link.values, SETTINGS))):
        link.open_on({**dict.fromkeys(SETTINGS), "plan_preset": "sft"})
    given, pasted = FORM.read(), link.one(PASTED, str)
    known: Row = {"model": catalog.configs(), "gpu": catalog.gpus(), "precision": catalog.PEAK_COLUMNS}
    filtered = {name: v for name, values in filters.chosen().items() for v in values if v in known[name]}
    is_lora = comparisons.method() == LORA and "impl" not in given
    opening = (
        {} if "recipe" in given else OPENING | filtered | defaults | ({"method": LORA} if is_lora else {})
    )
    flags = {name: value for name, value in opening.items() if not (pasted and name == "model")} | given
    # Plan's own choice of implementation counts until the formula is chosen.
    planned = (
        [flags["impl"]] if flags.get("impl") in comparisons.FUSED and not link.values(link.FORMULA) else []
    )
    ours = min(link.values("implementation") or planned, key=comparisons.preference, default="")
    baseline = baseline or (PAPERS_BASELINE if flags.get("preset") == "paper" and not is_lora else "")
    try:
        FORM.require_numbers()
        job = resolve(flags, pasted, ours, baseline, access.can_change())
    except InputError as error:
        link.about({**FORM.as_parameters(flags), PASTED: pasted})
        return Reading(given, flags, None, FORM.with_titles(str(error)))
    link.about(job.query())  # what follows from other settings stays out, so that it still follows them
    return Reading(given, flags, job)


def _named_row() -> Row | None:
    if estimate := link.one("estimate", lambda text: runs.estimate(store().at(None), text)):
        return dict(estimate)
    return min(
        result.named_rows(), key=lambda row: comparisons.preference(row["implementation"]), default=None
    )


def draw_form(reading: Reading, first: Sequence[str], elsewhere: Sequence[str] = ()) -> None:
    """The model, the GPU and the fields `first` in a row, and the others behind a switch."""
    given, settled = reading.given, reading.settled
    with st.container(horizontal=True, key="job"):
        hint = "Pick one, type a Hugging Face id or a folder, or paste a config.json under More settings."
        FORM.draw_one("model", reading.flags, settled, [PASTED], label="Model to train", help=hint)
        gpus = [gpu for gpu in settled.get("gpu", "").split(",") if gpu]
        offered = list(dict.fromkeys([*sorted(catalog.gpus()), *gpus]))
        if link.page() == "plan":
            st.multiselect(
                "GPUs to compare", offered, select_all=False, wrap=True, **link.bound("plan_gpu", gpus)
            )
        else:
            st.selectbox("GPU to train on", offered, **link.bound("plan_gpu", next(iter(gpus), None)))
        for name in first:
            FORM.draw_one(
                name, given, settled, help=None, **({"label": "Length"} if name == "seq_len" else {})
            )
    more = [
        name for name in FORM.settings if name not in ("model", "gpu", "recipe", "method", *first, *elsewhere)
    ]
    with st.container(horizontal=True, vertical_alignment="center"):
        draw_switches(reading.job.ours if reading.job else "")
        replaced = [*(name for name in SETTINGS if name != "plan_gpu"), *PAIR]
        config_upload.ask(FORM, replaced, for_plan=True)
        is_open = st.toggle("More settings", key="_more_settings")
    config_upload.show()
    if is_open:
        with st.container(border=True):
            FORM.draw(more, given, settled, PAIR)
            usual = reading.job.baseline if reading.job else LINEUPS[DORA].stock
            link.select("baseline", "Baseline", {name: title_of(name) for name in IMPLEMENTATIONS}, usual)
            pasting = link.bound(PASTED, link.one(PASTED, str) or "", ["plan_model"])
            st.text_area("A model's config.json, in place of the model", **pasting)
    if reading.problem:
        refusal("This job cannot be estimated.", reading.problem)


def draw_switches(shown: str = "", stale: Sequence[str] = ()) -> None:
    """The method and the dropout formula, which hold on every page. They follow the contender `shown`."""
    ours = implementation(shown) if shown else None
    method, resets = (
        ours.method if ours else comparisons.method(),
        ["plan_method", "plan_impl", *PAIR, *stale],
    )
    link.tabs(link.METHOD, "Method", comparisons.METHODS, method, resets, shown=method)
    formula = ours.options.dropout if ours else "adapter"
    link.tabs(link.FORMULA, "Dropout formula", comparisons.FORMULAS, formula, ["implementation"])


def draw_links(query: Mapping[str, Any]) -> None:
    """To the same job or result on the other pages."""
    pages = {
        "size": ("Explore its size", "tune"),
        "why": ("Where its time goes", "query_stats"),
        "plan": ("Plan it", "calculate"),
        "run": ("Measure it", "play_circle"),
        **({"result": ("All its figures", "description")} if "run" in query else {}),
    }
    with st.container(horizontal=True):
        for path, (label, icon) in pages.items():
            if path != link.page():
                link.page_link(f"pages/{path}.py", label, icon, **query)
