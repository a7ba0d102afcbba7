"""At my size: which job it opens on, and the estimates and stored results around that job."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl
import streamlit as st

from perf import catalog
from perf.store import runs
from perf.store.comparisons import Selection
from perf.ui import comparisons, job
from perf.ui.kit import filters, link
from perf.ui.kit.data import snapshot
from perf.ui.kit.text import SOURCES, counted, described, title_of
from perf.workload.implementations import ADAPTERS, implementation
from perf.workload.setting import Row
from perf.workload.settings import PHASES, WORKLOAD_SETTINGS
from perf.workload.shape import known_shape

PARAMETERS = ("setup", "against", "cell")
AXES = {"seq_len": "Sequence length", "rank": "Rank"}
STEPS = {"seq_len": [2**n for n in range(7, 14)], "rank": [2**n for n in range(2, 9)]}
MAX_SETUPS, MAX_POINTS = 100, 400
# An adapter's optimizer costs little, so a result of forward and backward passes sits on a whole step's curve.
MAY_DIFFER = ("model", "layers", "phase", "optimizer", "loss_tokens", *AXES)


def setups() -> dict[str, Row]:
    """The stored jobs that pass the filters, and the link's, by id."""
    names = link.values("implementation") if link.values("setup") else []
    frame = pl.DataFrame(runs.setups(snapshot(), sorted({*comparisons.FUSED["adapter"], *names})))
    wanted = filters.chosen() | {"source": _sources()}
    passing = frame.filter(
        True, *(pl.col(column).is_in(values) for column, values in wanted.items() if values)
    )
    order = comparisons.preferred(set(frame["implementation"]), comparisons.formula())
    best = passing.with_row_index().sort(
        pl.col("implementation").replace_strict(order, range(len(order)), default=0)
    )
    best = best.unique(["run_id", "workload_id", "gpu"], keep="first").sort("index").drop("index")
    named = frame.filter(pl.col("setup").is_in([text.partition("-")[0] for text in link.values("setup")]))
    return {row["setup"]: row for row in pl.concat([named, best.head(MAX_SETUPS)]).to_dicts()}


def read(stored: Mapping[str, Row]) -> job.Reading:
    """Filters that only stored results can match open on one of those."""
    chosen, setup = filters.chosen(), link.one("setup", lambda text: stored[text.partition("-")[0]])
    is_known = (
        set(chosen["model"]) <= catalog.configs().keys() and set(chosen["gpu"]) <= catalog.gpus().keys()
    )
    if setup:
        st.query_params.pop(link.DIGEST, None)  # it is of stored rows alone, and the page shows estimates too
    elif not job.is_named() and (_sources() or not is_known):
        setup = next(iter(stored.values()), None)
    defaults = link.one("cell", _size) or {}
    if not setup and (phase := link.choice("phase", PHASES)):
        defaults["phase"] = phase
    return job.read(setup, **defaults)


def _size(text: str) -> dict[str, Any]:
    if not (match := re.fullmatch(r"(\d{1,9})x(\d{1,9})", text)):
        raise ValueError(text)
    return {"rank": int(match[1]), "seq_len": int(match[2])}


def _sources() -> list[str]:
    return [source for source in [link.choice("source", SOURCES)] if source not in (None, "all")]


def draw_setups(stored: Mapping[str, Row]) -> None:
    def label(setup: str) -> str:
        row = stored[setup]
        sizeless = described({**row, "rank": None, "seq_len": None, "loss_tokens": None})
        whose = "yours" if row["source"] == "measured" and not row["shipped"] else row["source"]
        return f"{sizeless} · {title_of(row['implementation'])} · {counted(row['sizes'], 'size')} · {whose} · {setup}"

    resets = [*job.SETTINGS, *filters.DEPENDENT, "implementation", "baseline"]
    st.selectbox(
        "Open a job that has stored results",
        list(stored),
        index=None,
        format_func=label,
        **link.bound("setup", None, [name for name in resets if name != "setup"]),
    )


def estimates(linked: job.LinkedJob, against: str) -> list[Row]:
    """Of each implementation, along one axis."""
    names = [each.implementation for each in linked.question.job.side_by_side()]
    names = list(dict.fromkeys([linked.baseline, *names, linked.ours or linked.baseline]))
    sizes = sorted({*STEPS[against], getattr(linked.question.job.workload, against)})
    return [row for size in sizes for row in linked.comparisons(names, (), **{against: size})]


def stored_results(reading: job.Reading, **where: Sequence[Any]) -> list[Row]:
    """Those with the job's settings, at any size. A setting that a result does not give may be any."""
    settled, baseline = reading.settled, reading.job.baseline if reading.job else link.one("baseline", str)
    alike = {
        s.column: [settled[name], None]
        for name, s in WORKLOAD_SETTINGS.items()
        if name in settled.keys() - MAY_DIFFER
    }
    alike |= {
        "layers": [settled.get("layers")],
        "num_gpus": [settled.get("num_gpus", 1), None],
        "source": _sources(),
    }
    alike["phase"] = ["inference"] if settled.get("phase") == "inference" else ["gradient", "step"]
    # The paper calls its baseline peft, and a run without the cached one has no fairer.
    selection = Selection(ADAPTERS, list(dict.fromkeys([baseline or "peft", "peft"])), alike | where)
    cap = settled.get("loss_tokens") if settled.get("loss_tokens") != settled.get("seq_len") else None
    return [
        row
        for row in comparisons.stored(selection, MAX_POINTS)
        if row["rank"]
        and row["seq_len"]
        and row["loss_tokens"] in (None, min(cap or row["seq_len"], row["seq_len"]))
    ]


def stored_for_the_model(reading: job.Reading) -> list[Row]:
    """On the job's GPU. A model is known by its shape, whatever it is stored as."""
    shape, gpu = (
        reading.job and reading.job.question.job.shape,
        catalog.gpu_name(reading.flags.get("gpu", "").partition(",")[0]),
    )

    def is_it(row: Row) -> bool:
        return bool(
            known_shape(row["model"], row["shape"]) == shape
            if shape
            else row["model"] == reading.flags.get("model")
        )

    if not (names := sorted({row["model"] for row in runs.models(snapshot()) if is_it(row)})):
        return []
    return list(filter(is_it, stored_results(reading, model=names, gpu=[None if gpu == "unknown" else gpu])))


def ours(rows: Sequence[Row]) -> list[Row]:
    """Of the one implementation that stands for fusing, the newest first."""
    names = {row["implementation"] for row in rows if row["implementation"] != row["baseline"]}
    wanted = comparisons.preferred(names & set(link.values("implementation")) or names, comparisons.formula())
    found = [row for row in rows if [row["implementation"]] == wanted[:1]]
    return sorted(found, key=lambda row: (not row["widened"], row["created_at"]), reverse=True)


def pareto_front(rows: Sequence[Row]) -> list[bool]:
    """A DoRA is on the front if no other of its run is as good in both time and memory, and better in one."""

    def costs(row: Row) -> tuple[float, float] | None:
        is_rival = implementation(row["implementation"]).is_dora and row["time_ms"] and row["peak_mib"]
        return (row["time_ms"], row["peak_mib"]) if is_rival else None

    def beats(one: tuple[float, float] | None, other: tuple[float, float]) -> bool:
        return bool(one and one != other and one[0] <= other[0] and one[1] <= other[1])

    return [
        own is not None
        and not any(beats(costs(rival), own) for rival in rows if rival["run_id"] == row["run_id"])
        for row, own in zip(rows, map(costs, rows), strict=True)
    ]
