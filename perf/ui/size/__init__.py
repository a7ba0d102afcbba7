"""At my size: which job it opens on, and the estimates and stored results around that job."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import polars as pl
import streamlit as st

from perf import catalog
from perf.estimate import pricing
from perf.estimate.wording import counted
from perf.store import runs
from perf.store.comparisons import Selection
from perf.ui import comparisons, job
from perf.ui.kit import filters, link
from perf.ui.kit.data import snapshot
from perf.ui.kit.text import SOURCES, described
from perf.workload.implementations import ADAPTERS, PAPERS_BASELINE, implementation
from perf.workload.setting import Row
from perf.workload.settings import PHASES, WORKLOAD_SETTINGS
from perf.workload.shape import known_shape

PARAMETERS = ("setup", "against", "cell")
AXES = {"seq_len": "Sequence length", "batch": "Batch", "rank": "Rank", "memory": "GPU memory (GiB)"}
SIZES = ("seq_len", "rank")  # in which a job's stored results may differ from it
STEPS = {"seq_len": [2**n for n in range(8, 14)], "rank": [2**n for n in range(3, 9)]}
STEPS |= {"batch": [2**n for n in range(6)], "memory": [12, 16, 24, 32, 48, 80]}
MAX_SETUPS, MAX_POINTS = 100, 400
# An adapter's optimizer costs little, so a result without it sits on the curve of whole steps.
ALIKE = [
    name for name in WORKLOAD_SETTINGS if name not in ("model", "optimizer", "upcast", "loss_tokens", *SIZES)
]


def setups() -> dict[str, Row]:
    """The stored jobs that pass the filters, and the link's, by id."""
    names = dict.fromkeys(
        [*sorted(comparisons.FUSED, key=comparisons.preference), *link.values("implementation")]
    )
    frame, wanted = (
        pl.DataFrame(runs.setups(snapshot(), list(names))),
        filters.chosen() | {"source": _sources()},
    )
    passing = frame.filter(
        "is_first", *(pl.col(name).is_in(values) for name, values in wanted.items() if values)
    )
    named = frame.filter(pl.col("setup").is_in([text[:8] for text in link.values("setup")]))
    return {row["setup"]: row for row in pl.concat([named, passing.head(MAX_SETUPS)]).to_dicts()}


def read(stored: Mapping[str, Row]) -> job.Reading:
    """Filters that only stored results can match open on one of those."""
    models, gpus = (set(link.values(name)) for name in ("model", "gpu"))
    is_known = models <= catalog.configs().keys() and gpus <= catalog.gpus().keys()
    if setup := link.one("setup", lambda text: stored[text[:8]]):
        st.query_params.pop(link.DIGEST, None)  # Share writes the job's settings, and a digest for those
    elif not job.is_named() and (_sources() or not is_known):
        setup = next(iter(stored.values()), None)
    defaults = link.one(
        "cell", lambda text: dict(zip(("rank", "seq_len"), map(int, text.split("x")), strict=True))
    )
    if not setup and (phase := link.choice("phase", PHASES)):
        defaults = {**(defaults or {}), "phase": phase}
    return job.read(setup, **defaults or {})


def _sources() -> list[str]:
    return [source] if (source := link.choice("source", SOURCES)) not in (None, "all") else []


def draw_setups(stored: Mapping[str, Row]) -> None:
    def label(setup: str) -> str:
        row = stored[setup]
        sizeless = described({**row, "rank": None, "seq_len": None, "loss_tokens": None})
        return " · ".join([sizeless, counted(row["sizes"], "size"), comparisons.origin(row), setup])

    resets = {*job.SETTINGS, *filters.DEPENDENT, *job.PAIR} - {"setup"}
    options = link.bound("setup", None, list(resets))
    st.selectbox("Open a job that has stored results", list(stored), None, label, **options)


def own_size(reading: job.Reading, against: str) -> int | None:
    if against == "memory":
        return round(reading.job.question.gpu.memory_mib / 1024) if reading.job else None
    return reading.settled.get(against)


def estimates(linked: job.LinkedJob, against: str, own: int) -> list[Row]:
    """Of its contenders along one axis, and of the other implementations at its own size."""

    def at(size: int, names: Sequence[str]) -> list[Row]:
        if against != "memory":
            return linked.comparisons(names, (), **{against: size})
        card = linked.question.gpu
        card = card if size == own else replace(card, memory_mib=1024 * size)
        return [{**row, against: size} for row in linked.comparisons(names, [card])]

    sides = [each.implementation for each in linked.question.job.side_by_side()]
    others = [name for name in sides if name not in linked.contenders]
    rows = [row for size in sorted({*STEPS[against], own}) for row in at(size, linked.contenders)]
    return rows + (at(own, others) if others else [])


def across_the_filters(reading: job.Reading, linked: job.LinkedJob) -> list[Row]:
    """The job on each GPU and in each precision, where the link chooses several."""
    chosen, named = filters.chosen(), reading.given.get("gpu")
    priced = [gpu.name for gpu in pricing.priced_gpus()]
    gpus = [gpu for gpu in (named.split(",") if named else chosen["gpu"]) if gpu in priced]
    precisions = [] if "precision" in reading.given else chosen["precision"]
    if len(gpus) < 2 and len(precisions) < 2:
        return []
    changes = [{"precision": each} for each in precisions] or [{}]
    return [row for change in changes for row in linked.comparisons((), gpus, **change)]


def stored_results(reading: job.Reading, **where: Sequence[Any]) -> list[Row]:
    """Those with the job's settings, at any size. A setting that a result does not give may be any."""
    settled = reading.settled
    alike = {WORKLOAD_SETTINGS[name].column: [settled[name], None] for name in ALIKE if name in settled}
    alike |= {"layers": [settled.get("layers")], "num_gpus": [settled.get("num_gpus", 1), None]}
    alike["phase"] = ["inference"] if settled.get("phase") == "inference" else ["gradient", "step"]
    baseline = reading.job.baseline if reading.job else link.one("baseline", str) or "peft"
    # The paper calls its baseline peft, and a run without the cached one has no fairer.
    baselines = [baseline, "peft"] if baseline in (PAPERS_BASELINE, "peft_cached") else [baseline]
    selection = Selection(ADAPTERS, baselines, alike | where | {"source": _sources()})
    loss_tokens = settled.get("loss_tokens")
    most = math.inf if loss_tokens in (None, settled.get("seq_len")) else loss_tokens
    rows = [row for row in comparisons.stored(selection, MAX_POINTS) if row["rank"] and row["seq_len"]]
    return [row for row in rows if row["loss_tokens"] in (None, min(most, row["seq_len"]))]


def stored_for_the_model(reading: job.Reading) -> list[Row]:
    """On the job's GPU. A model is known by its shape, whatever it is stored as."""

    def is_it(row: Row) -> bool:
        if reading.job:
            return known_shape(row["model"], row["shape"]) == reading.job.question.job.shape
        return bool(row["model"] == reading.flags.get("model"))

    gpu = reading.job.hardware if reading.job else reading.flags.get("gpu")
    names = sorted({row["model"] for row in runs.models(snapshot()) if is_it(row)})
    where: Row = {"model": names, "gpu": [None if gpu == "unknown" else gpu]}
    found = stored_results(reading, **where) if names else []
    if found and (named := link.values("run")) and not any(row["run_id"] in named for row in found):
        found += stored_results(reading, **where, run_id=named)  # a newer run of the job hides it
    return list(filter(is_it, found))


def of_fusing(rows: Sequence[Row]) -> list[Row]:
    """A run of stock LoRA or DoRA says nothing of fusing, and counts only if the link names it."""
    named = {*link.values("implementation"), *link.values("run")}
    return [
        row
        for row in comparisons.of_ours(rows)
        if implementation(row["implementation"]).fused or named & {row["implementation"], row["run_id"]}
    ]
