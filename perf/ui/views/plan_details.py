"""The foot of the Plan page: one method's memory by part, its limits, and the estimate's error."""

from collections.abc import Mapping, Sequence
from typing import Any

import altair as alt
import polars as pl
import streamlit as st

from perf.estimate.memory import PARTS
from perf.ui.kit import report
from perf.ui.kit.charts import INK, SERIES_COLORS, colored, palette, reference_line
from perf.ui.kit.plot import Plot, design, slot
from perf.workload.request import SETTINGS

SOURCE_COLORS = {"measured": SERIES_COLORS[0], "published": SERIES_COLORS[2], "imported": SERIES_COLORS[3]}
CHECKED = ("source", "model", "gpu", "phase", "rank", "sharding", "peak_mib")


def draw(result: Mapping[str, Any], checks: Sequence[Mapping[str, Any]]) -> None:
    parts = _memory_frame(result)
    chart = _memory_chart(parts, result["capacity_mib"] / 1024)
    report.chart(chart, "Estimated memory per GPU, by part, against the capacity")
    report.table(pl.DataFrame({f"{name}, estimated": [value] for name, value in _edges(result).items()}))
    report.note(*result["notes"])

    with st.expander("The parts in figures, and their error against stored peaks"):
        report.table(parts.rename({"part": "Part", "estimated_gib": "GiB"}), {"GiB": "{:,.2f}"})
        if checks:
            report.chart(_error_chart(pl.DataFrame(checks)), "The estimate's error for each stored peak")
            report.note(
                f"Each stored peak of {result['implementation']} with a known shape. The paper's peaks "
                "include a vision tower, which the estimate leaves out."
            )
        else:
            report.note(
                f"No peak of {result['implementation']} is stored. Run or import one, and it appears here."
            )


def _edges(result: Mapping[str, Any]) -> dict[str, str]:
    def edge(name: str, limit: str) -> str:
        value = result[name]
        return "none" if value is None else f"{value:,}{'+' * (value == SETTINGS[limit].maximum)}"

    edges = {"Fewest GPUs": result["fewest_gpus_layout"] or "none"}
    if not result["peak_is_lower_bound"]:
        edges |= {"Largest rank": edge("largest_rank", "rank")} if result["rank"] else {}
        edges["Longest sequence"] = edge("longest_seq_len", "seq_len")
    if rate := result["tokens_per_s_per_gpu"]:
        edges["Tokens/s per GPU"] = f"{rate:,.0f}"
    return edges


def _memory_frame(result: Mapping[str, Any]) -> pl.DataFrame:
    mib = pl.Series([result[f"{part}_mib"] for part in PARTS], dtype=pl.Float64)
    return pl.DataFrame({"part": PARTS, "estimated_gib": mib / 1024})


def _memory_chart(parts: pl.DataFrame, capacity_gib: float) -> Plot:
    reach = 1.05 * max(capacity_gib, float(parts["estimated_gib"].sum()))
    frame = parts.with_row_index("place").with_columns(capacity=capacity_gib)
    return Plot(_memory_design(), frame, {**palette(PARTS), "domain": [0, reach]})


@design
def _memory_design() -> alt.TopLevelMixin:
    bar = (
        alt.Chart()
        .mark_bar(size=34)
        .encode(
            x=alt.X(
                "estimated_gib:Q",
                title="Estimated memory per GPU (GiB). The dashed line is its capacity",
                scale=alt.Scale(domain=slot("domain"), nice=False),
                axis=alt.Axis(tickCount=8),
            ),
            color=colored("part"),
            order="place:Q",
            tooltip=["part:N", alt.Tooltip("estimated_gib:Q", format=",.2f")],
        )
    )
    capacity = alt.Chart().mark_rule(color=INK, strokeDash=[4, 3], strokeWidth=2).encode(x="max(capacity):Q")
    return alt.layer(bar, capacity).properties(height=200)


def _error_chart(checks: pl.DataFrame) -> Plot:
    return Plot(
        _error_design(), checks.select(*CHECKED, "error_percent"), palette(checks["source"], SOURCE_COLORS)
    )


@design
def _error_design() -> alt.TopLevelMixin:
    dots = (
        alt.Chart()
        .mark_point(size=60, filled=True)
        .encode(
            x=alt.X(
                "peak_mib:Q",
                title="Stored peak (MiB)",
                scale=alt.Scale(type="log"),
                axis=alt.Axis(tickCount=4),
            ),
            y=alt.Y("error_percent:Q", title="The estimate's error (%)"),
            color=colored("source"),
            tooltip=[*(f"{name}:N" for name in CHECKED), alt.Tooltip("error_percent:Q", format="+.1f")],
        )
    )
    return alt.layer(dots, reference_line("y", 0.0)).properties(height=280)
