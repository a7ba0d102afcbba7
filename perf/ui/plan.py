"""The parts of the Plan page: a card for each implementation, the ways to run the job, and its memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import altair as alt
import polars as pl

from perf.estimate import wording
from perf.estimate.estimator import Estimate
from perf.estimate.search import Row, Way
from perf.ui.job import LinkedJob
from perf.ui.kit import charts, link, report
from perf.ui.kit.plot import Plot, design
from perf.ui.kit.text import title_of, unbroken
from perf.workload.request import SETTINGS


def card(row: Row) -> report.Figure:
    facts = [wording.needs(row.needed_mib, row.capacity_mib)]
    value = "No time is known" if row.fits else "Does not fit"
    if row.fits and row.step_ms:
        value = wording.duration(3600 * row.hours if row.hours else row.step_ms / 1000)
        facts.append(f"A step takes {wording.step_time(row.step_ms, row.step_range_ms)}, {row.time_source}.")
        if row.estimated_ms and row.time_source != "estimated":
            facts.append(f"The estimate is {wording.duration(row.estimated_ms / 1000)}.")
        if row.cost is not None:
            facts.append(f"It costs {row.cost:,.2f}.")
    return report.Figure(
        value, title_of(row.implementation), unbroken(" ".join(facts)), row.time_source or "estimated"
    )


def draw_ways(ways: Sequence[Way], linked: LinkedJob) -> None:
    """Each opens At my size on the job as it would then be."""
    columns: dict[str, list[Any]] = {
        "GPU": [way.row.gpu for way in ways],
        "In your config": ["; ".join(way.lines) or "no change" for way in ways],
        "Memory (GiB)": [way.row.needed_mib / 1024 for way in ways],
        "Fits": ["yes" if way.row.fits else "no" for way in ways],
        "Hours": [way.row.hours for way in ways],
        "Cost": [way.row.cost for way in ways],
        "The time is": [way.row.time_source for way in ways],
    }
    frame = pl.DataFrame({name: cells for name, cells in columns.items() if any(cells)})
    unpriced = {} if "=" in linked.flags.get("price", "") else {"price": None}  # a bare price is one GPU's
    urls = link.urls(("size", linked.query(**way.changes, **unpriced, gpu=way.row.gpu)) for way in ways)
    report.table(frame, {"Memory (GiB)": "{:,.1f}", "Hours": "{:,.1f}", "Cost": "{:,.2f}"}, urls)


def limits(fields: Mapping[str, Any]) -> pl.DataFrame:
    """Of `Answer.fields`."""

    def most(name: str, setting: str) -> str | None:
        return fields[name] and f"{fields[name]:,}{'+' if fields[name] == SETTINGS[setting].maximum else ''}"

    edges = {
        "Fewest GPUs": fields["fewest_gpus_layout"],
        "Largest rank": most("largest_rank", "rank"),
        "Longest sequence": most("longest_seq_len", "seq_len"),
        "GPUs on which it fits": ", ".join(fields["fits_on"]),
    }
    return pl.DataFrame({name: [value or "none"] for name, value in edges.items()})


def memory_chart(estimate: Estimate) -> Plot:
    parts = {**estimate.memory_mib, "CUDA context and slack": estimate.needed_mib - estimate.peak_mib}
    frame = pl.DataFrame([{"part": part, "gib": mib / 1024} for part, mib in parts.items() if mib])
    frame = frame.with_row_index("place").with_columns(capacity=estimate.gpu.memory_mib / 1024)
    return Plot(_memory_design(), frame, charts.palette(frame["part"]))


@design
def _memory_design() -> alt.TopLevelMixin:
    bar = alt.Chart().mark_bar(size=34)
    bar = bar.encode(
        x=alt.X("gib:Q", title=["Estimated memory per GPU (GiB)", "The dashed line is its capacity"]),
        color=charts.colored("part", entry_pixels=150),
        order="place:Q",
        tooltip=charts.tooltips(part="Part") + charts.number_tooltips(",.2f", gib="GiB"),
    )
    capacity = alt.Chart().mark_rule(color=charts.INK, strokeDash=[4, 3], strokeWidth=2)
    return alt.layer(bar, capacity.encode(x="max(capacity):Q")).properties(height=200)
