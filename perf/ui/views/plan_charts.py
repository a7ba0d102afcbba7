"""The charts of the Plan page."""

from collections.abc import Mapping
from typing import Any

import altair as alt
import polars as pl

from perf.estimate.memory import PARTS
from perf.ui.kit.charts import INK, SERIES_COLORS, colored, palette, reference_line
from perf.ui.kit.plot import Plot, design, slot

SOURCE_COLORS = {"measured": SERIES_COLORS[0], "published": SERIES_COLORS[2], "imported": SERIES_COLORS[3]}
CHECKED = ("source", "model", "gpu", "phase", "rank", "sharding", "peak_mib")


def memory_frame(result: Mapping[str, Any]) -> pl.DataFrame:
    mib = pl.Series([result[f"{part}_mib"] for part in PARTS], dtype=pl.Float64)
    return pl.DataFrame({"part": PARTS, "estimated_gib": mib / 1024})


def memory_chart(parts: pl.DataFrame, capacity_gib: float) -> Plot:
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
    return alt.layer(bar, capacity).properties(height=150)


def error_chart(checks: pl.DataFrame) -> Plot:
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
