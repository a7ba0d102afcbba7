"""The parts of the Compare page: choosing two runs, and the table of what changed."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl
import streamlit as st

from perf.errors import InputError
from perf.store import changes, runs
from perf.ui.kit import filters, link, report
from perf.ui.kit.data import snapshot
from perf.ui.kit.text import PHASE_TITLES, described, interval, sentence_case, small_print, title_of
from perf.workload import numbers
from perf.workload.setting import Row
from perf.workload.settings import settings_labels, tokens_label

PARAMETERS = ("before", "after", "threshold")
SETTING_TITLES = {
    "gpu": "Hardware",
    "machine_id": "Machine",
    "torch_version": "PyTorch version",
    "peft_version": "PEFT version",
}


def percentage(text: str) -> float:
    if not 0 <= (value := numbers.real(text.removesuffix("%"))) < math.inf:
        raise InputError(f"{text!r} is not a percentage of 0 or more.")
    return value


def choose_runs() -> tuple[str, str]:
    """With no choice made, the newest run that repeats another, and the one before it."""
    later = link.values("after")[-1:] or changes.newest_repeats(snapshot(), filters.chosen())
    earlier = link.values("before")[-1:] or changes.predecessors(snapshot(), next(iter(later), ""))
    listed = runs.newest(snapshot(), filters.chosen(), [*earlier, *later])
    by_id, options = {row["run_id"]: row for row in listed}, labels(listed)
    if len(options) < 2:
        raise InputError("Fewer than two runs match these filters.")
    b = next(filter(options.get, later), next(iter(options)))
    a = next(filter(options.get, earlier), next(run for run in options if run != b))
    # Touching any of these puts both runs in the link, so that the other does not follow by itself.
    link.open_on({"before": [a], "after": [b], "threshold": link.values("threshold")})
    for name, label, run in (("before", "Run A, before", a), ("after", "Run B, after", b)):
        with st.container(gap="xsmall"):
            link.select(name, label, options, run, resets=["workload"])
            small_print(_in_full(by_id[run]))
    return a, b


def labels(listed: Sequence[Row]) -> dict[str, str]:
    """A narrow box cuts a label's end, so other settings follow only where they tell two runs apart."""
    outlines, details = [_outline(row) for row in listed], [_details(row) for row in listed]
    shared: dict[str, set[str]] = {}
    for outline, own in zip(outlines, details, strict=True):
        shared[outline] = shared.get(outline, set(own)) & set(own)
    return {
        row["run_id"]: " · ".join(
            [_moment(row), outline, *(text for text in own if text not in shared[outline]), row["run_id"]]
        )
        for row, outline, own in zip(listed, outlines, details, strict=True)
    }


def _moment(row: Row) -> str:
    return f"{row['moment']:%b %d %H:%M}" if row["moment"] else "Undated"


def _outline(row: Row) -> str:
    if row["mixed"]:
        return f"{row['size']} {row['source']} results on {row['gpu']}"
    sizes = [row["rank"] and f"rank {row['rank']}", row["seq_len"] and tokens_label(row["seq_len"])]
    return " · ".join([row["model"].rpartition("/")[2], *filter(None, sizes)])


def _details(row: Row) -> list[str]:
    layers = row["layers"] and f"{row['layers']} layer{'s' * (row['layers'] > 1)}"
    texts = [row["gpu"], layers, *settings_labels(row), PHASE_TITLES.get(row["phase"]), row["source"]]
    return [] if row["mixed"] else list(filter(None, texts))


def _in_full(row: Row) -> str:
    what = f"{row['size']} results on {row['gpu']}" if row["mixed"] else described(row)
    moment = f" {row['moment']:%Y-%m-%d %H:%M} UTC" if row["moment"] else ""
    return f"{what}. {row['source'].capitalize()}{moment}, run {row['run_id']}."


def offer_predecessor(a: str, b: str) -> None:
    """For two runs that cannot be compared."""
    if (earlier := changes.predecessors(snapshot(), b)) and earlier != [a]:
        label = "Set A to another run of B's workload"
        st.button(label, on_click=link.change, args=({"before": earlier}, ["workload"]))


def titled(rows: Sequence[Row]) -> list[dict[str, Any]]:
    return [{**row, "implementation": title_of(row["implementation"])} for row in rows]


def draw_table(rows: Sequence[Mapping[str, Any]], frame: pl.DataFrame) -> None:
    """It names the workload only where there are several."""
    intervals = [interval(row["ratio_low"], row["ratio_high"]) for row in rows]
    table = frame.select(
        pl.Series("Implementation", [title_of(row["implementation"]) for row in rows]),
        pl.col("verdict").alias("Verdict"),
        pl.col("time_ratio").alias("B over A"),
        pl.Series("95% interval", intervals, pl.String),
        *(pl.col(f"time_{side}_ms").alias(f"{side.upper()} (ms)") for side in "ab"),
        *([pl.col("workload").alias("Workload")] if frame["workload"].n_unique() > 1 else []),
    )
    opened = frame.select(
        "workload_id", run_id=pl.when(pl.col("status_b").is_null()).then("run_a").otherwise("run_b")
    )
    formats = {"B over A": "{:.3f}", "95% interval": "{}", "A (ms)": "{:,.2f}", "B (ms)": "{:,.2f}"}
    report.table(table, formats, urls=link.result_urls(opened.to_dicts()))


def draw_differences(differences: Sequence[Row]) -> None:
    rows = [(_setting_title(row["setting"]), row["a"], row["b"]) for row in differences]
    report.table(pl.DataFrame(rows, dict.fromkeys(("Setting", "A", "B"), pl.String), orient="row"))


def _setting_title(name: str) -> str:
    if name.startswith("backend of "):
        return f"Back end: {title_of(name.removeprefix('backend of '))}"
    return SETTING_TITLES.get(name) or sentence_case(
        name if name.startswith("tag ") else name.replace("_", " ")
    )
