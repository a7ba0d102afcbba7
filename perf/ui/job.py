"""The job that travels from page to page. Each flag of `plan` is a link parameter, plan_<flag>.

Every estimate on every page is made here, from the flags that its link carries, so that it opens on itself.
"""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import streamlit as st

from perf import catalog
from perf.errors import InputError
from perf.estimate import pricing
from perf.estimate.estimator import Estimate, estimate_on
from perf.estimate.job import BASELINE, LORA, Job
from perf.estimate.question import BUDGET_FLAGS, PLAN_SETTINGS, Question, ask
from perf.store import measurements, runs
from perf.ui import comparisons, result
from perf.ui.kit import access, config_upload, fields, filters, link
from perf.ui.kit.data import snapshot, store
from perf.ui.kit.text import refusal, title_of
from perf.workload.implementations import BASELINES, FULL_TRAINING, IMPLEMENTATIONS, implementation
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
PASTED = "plan_config"
BUDGET = [FORM.prefix + name for name in BUDGET_FLAGS]
SETTINGS = [PASTED, *(name for name in FORM.parameters() if name not in BUDGET)]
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
        return {**FORM.as_parameters({**self.flags, **changes}), PASTED: self.pasted, **pair}

    def comparisons(self, names: Sequence[str] = (), gpus: Sequence[str] = (), **settings: Any) -> list[Row]:
        """Of these implementations on these GPUs, by default its own, with some settings changed."""
        if self.why_no_estimate():
            return []
        try:
            question, cards = self.question.changed(settings), tuple(gpus or [self.hardware])
        except InputError:  # more tokens than an iteration may have
            return []
        wanted = (self.baseline, *(names or [self.ours]))
        jobs = {name: replace(question.job, implementation=name) for name in wanted}
        estimates = {name: _estimates(job, cards, job.shape.family) for name, job in jobs.items()}
        loras: Sequence[Estimate | None] = estimates.get(LORA) or [None] * len(cards)
        return [
            self._compared(*sides, question.given)
            for name in names or [self.ours]
            for sides in zip(estimates[name], estimates[self.baseline], loras, strict=True)
        ]

    def as_planned(self) -> str:
        """Plan's speedup, where a mean length or stored times make it differ from the plain estimate."""
        if self.why_no_estimate():
            return ""
        question = replace(self.question, gpus=(catalog.gpus()[self.hardware],))
        timer, mean = measurements.timer(snapshot(), question), question.mean_seq_len
        jobs = (replace(question.job, implementation=name) for name in (self.ours, self.baseline))
        (ours,), (baseline,) = (timer.rows(job, question.gpus) for job in jobs)
        bases = ["scaled to stored times of this job"] if ours.is_scaled or baseline.is_scaled else []
        bases += [f"at the mean length of {mean}"] if mean else []
        if not (bases and ours.fits and baseline.fits and ours.step_ms and baseline.step_ms):
            return ""
        figure = comparisons.number(
            {"source": comparisons.ESTIMATED, "speedup": baseline.step_ms / ours.step_ms}
        )
        return f"{' and '.join(bases).capitalize()}, which Plan uses: {figure}."

    def _compared(self, own: Estimate, baseline: Estimate, lora: Estimate | None, given: Row) -> Row:
        work, name = own.job.workload, own.job.implementation
        # Without the budget: a price is for one GPU, and a mean length for one size.
        flags = {**self.flags, **given, **dict.fromkeys(BUDGET_FLAGS), "gpu": own.gpu.name}
        asked = flags | {"impl": name}
        if self.pasted:
            asked["model"] = "config.json"
        row = dict.fromkeys(("run_id", "workload_id", "speedup_low", "speedup_high", "interval")) | vars(work)
        for side, estimate in (("", own), ("baseline_", baseline)):
            row |= {f"{side}status": "ok" if estimate.fits else "oom", f"{side}message": None}
            row |= {f"{side}time_ms": _time(estimate), f"{side}peak_mib": estimate.peak_mib}
        ours_ms, baseline_ms = _time(own), _time(baseline)
        return row | {
            **dict.fromkeys(("source", "origin"), comparisons.ESTIMATED),
            **{"name": model_label(row), "facts": settings_labels(row), "gpu": own.gpu.name},
            **{"implementation": name, "baseline": self.baseline, "estimate": own, "widened": False},
            "speedup": baseline_ms / ours_ms if ours_ms and baseline_ms else None,
            "lora_time_ms": lora and _time(lora),
            "command": shlex.join(["dorabench", "plan", *flags_of(asked)]),
            "target": (
                "why",
                self.query(**flags) | {"implementation": self.ours if own is baseline else name},
            ),
        }


def _is_timed(name: str, job: Job) -> bool:
    return (
        implementation(name).estimated == "time and memory"
        and job.workload.phase in implementation(name).phases
    )


def _time(estimate: Estimate) -> float | None:
    return estimate.step_ms if estimate.fits else None


@lru_cache(maxsize=512)
def _estimates(job: Job, gpus: tuple[str, ...], _family: str) -> list[Estimate]:
    """Most of a click's estimates are those of the click before. Equal shapes may be of two families."""
    return estimate_on(job, [catalog.gpus()[name] for name in gpus])


def resolve(
    flags: Row, pasted: str | None = None, ours: str = "", baseline: str = "", may_read: bool = False
) -> LinkedJob:
    """`ours` holds if it can be estimated. Only `may_read` asks the disk and the hub. Raises InputError."""
    asked = dict(flags)
    if "gpu" in flags:
        known = [name for name in flags["gpu"].split(",") if catalog.gpu_name(name) in catalog.gpus()]
        asked["gpu"] = ",".join(known) or OPENING["gpu"]
    question = ask(asked, pasted, may_read, config_upload.tool())
    job = question.job.with_settings(model=flags["model"]) if pasted and "model" in flags else question.job
    rivals = [each.method for each in job.side_by_side() if each.method.is_dora == job.method.is_dora]
    fused = [method.name for method in rivals if method.fused]
    if not fused or not _is_timed(ours, job):
        ours = min(fused, key=comparisons.preference, default="")
    if ours and job.method.fused:
        job = replace(job, implementation=ours)
    if not baseline:
        baseline = next(name for name in BASELINES if _is_timed(name, job)) if job.method.is_dora else LORA
    return LinkedJob(flags, pasted, replace(question, job=job), ours, baseline)


def of_row(row: Row) -> tuple[dict[str, Any], str | None]:
    """The flags of a stored row's job, and its model's config where the name does not give that."""
    known = IMPLIED | {column: value for column, value in row.items() if value is not None}
    flags = {name: known[s.column] for name, s in WORKLOAD_SETTINGS.items() if s.column in known}
    unused = list(inapplicable(flags))
    if flags.get("loss_tokens") == flags.get("seq_len"):
        unused.append("loss_tokens")
    if row["implementation"] == FULL_TRAINING:
        flags["impl"] = FULL_TRAINING
        unused += ONLY_FOR_ADAPTERS
    elif not implementation(row["implementation"]).is_dora:
        flags["impl"] = "fused_lora"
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
        return {"gpu": self.job.hardware, "price": None, **self.flags, **values, "impl": job.implementation}


def read(row: Row | None = None, **defaults: Any) -> Reading:
    """The link's settings, or else the job of the stored `row` or of what the link names."""
    baseline = link.choice("baseline", IMPLEMENTATIONS)
    if not any(map(link.values, SETTINGS)) and (row := row or _named_row()):
        flags, pasted = of_row(row)
        link.open_on(
            {**dict.fromkeys(filters.DEPENDENT), **FORM.as_parameters(flags | defaults), PASTED: pasted}
        )
        ran = {each["implementation"] for each in result.named_rows()}
        baseline = baseline or next((name for name in BASELINES if name in ran), None)
        if row.get("source") == "published" and baseline in (None, BASELINE):
            baseline = "peft_paper"
    given, pasted = FORM.read(), link.one(PASTED, str)
    known: Row = {"model": catalog.configs(), "gpu": catalog.gpus(), "precision": catalog.PEAK_COLUMNS}
    filtered = {name: v for name, values in filters.chosen().items() for v in values if v in known[name]}
    opening = {} if "recipe" in given else OPENING | filtered | defaults
    flags = {name: value for name, value in opening.items() if not (pasted and name == "model")} | given
    # Plan's own choice of method counts until the formula is chosen.
    method = (
        [flags["impl"]]
        if flags.get("impl") in comparisons.FUSED["peft"] and not link.values(link.FORMULA)
        else []
    )
    ours = min(link.values("implementation") or method, key=comparisons.preference, default="")
    baseline = baseline or ("peft_paper" if flags.get("preset") == "paper" else "")
    try:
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
            st.multiselect("GPUs to compare", offered, select_all=False, **link.bound("plan_gpu", gpus))
        else:
            st.selectbox("GPU to train on", offered, **link.bound("plan_gpu", next(iter(gpus), None)))
        for name in first:
            FORM.draw_one(
                name, given, settled, help=None, **({"label": "Length"} if name == "seq_len" else {})
            )
    more = [name for name in FORM.settings if name not in ("model", "gpu", "recipe", *first, *elsewhere)]
    with st.container(horizontal=True, vertical_alignment="center"):
        is_exact = reading.job and reading.job.ours == "fused_reuse" and settled["dropout"]
        usual = "peft" if is_exact else "adapter"
        link.tabs(link.FORMULA, "Dropout formula", comparisons.FORMULAS, usual, ["implementation"])
        replaced = [*(name for name in SETTINGS if name != "plan_gpu"), *PAIR]
        config_upload.ask(FORM, replaced, for_plan=True)
        is_open = st.toggle("More settings", key="_more_settings")
    config_upload.show()
    if is_open:
        with st.container(border=True):
            FORM.draw(more, given, settled, PAIR)
            usual = reading.job.baseline if reading.job else BASELINE
            link.select("baseline", "Baseline", {name: title_of(name) for name in IMPLEMENTATIONS}, usual)
            pasting = link.bound(PASTED, link.one(PASTED, str) or "", ["plan_model"])
            st.text_area("A model's config.json, in place of the model", **pasting)
    if reading.problem:
        refusal("This job cannot be estimated.", reading.problem)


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
