"""Speedup, step time and memory along one axis. Estimates are dashed lines, and results solid points."""

from collections.abc import Sequence
from typing import Any

import altair as alt
import polars as pl
import streamlit as st

from perf.ui.comparisons import ESTIMATED, figure
from perf.ui.comparisons.chart import MARKS
from perf.ui.kit import charts, link, markup, report
from perf.ui.kit.charts import INK
from perf.ui.kit.plot import Plot, design, slot
from perf.ui.kit.text import PHASE_TITLES, title_of
from perf.ui.size import AXES
from perf.workload.implementations import implementation
from perf.workload.setting import Row

METRICS = {"speedup": "Speedup (×)", "seconds": "Step time (s)", "gib": "Memory (GiB)"}
SYMBOLS = {"yours": "★", "imported": "■", "measured": "●", "published": "◆", ESTIMATED: "- -○- -"}
HALF_A_STEP = 2**0.5


def draw(rows: Sequence[Row], against: str, size: int, ours: str | None) -> None:
    """`size` is the job's own, on this axis."""
    numbers = dict.fromkeys((*METRICS, "capacity"), pl.Float64)
    points = pl.DataFrame([_point(row, against, ours) for row in rows], schema_overrides=numbers)
    points = points.with_columns(own_size=size, url=pl.Series(link.urls(row["target"] for row in rows)))
    sizes = sorted({*points["size"], size})
    lists: dict[str, Any] = {"ticks": sizes, "domain": [sizes[0] / 1.15, sizes[-1] * 1.15]}
    lists |= charts.implementation_palette(points["implementation"])
    limits = {"speedup": pl.lit(1.0), "seconds": pl.lit(None, pl.Float64), "gib": pl.col("capacity")}
    metrics = list(METRICS.items())[: 2 if against == "memory" else None]
    for column, (metric, title) in zip(st.columns(len(metrics)), metrics, strict=True):
        shown = points.with_columns(value=metric, limit=limits[metric])
        with column:
            if shown["value"].count():
                report.chart(
                    Plot(_design(metric, against), shown, lists), f"{title} by {AXES[against].lower()}"
                )

    keys = [("━", implementation(name).color, title_of(name)) for name in lists["names"]]
    keys += [(SYMBOLS[name], "inherit", MARKS[name].title) for name in SYMBOLS if name in points["source"]]
    if points["is_host_bound"].any():
        keys.append(("■", "#d9902f40", "The host sets the pace"))
    report.html(markup.templates.legend(keys), pl.DataFrame({"Drawn": [text for *_, text in keys]}))


def _point(row: Row, against: str, ours: str | None) -> dict[str, Any]:
    estimate = row.get("estimate")
    mib = estimate.needed_mib if estimate else row["peak_mib"]
    return {
        "size": row[against],
        "implementation": row["implementation"],
        "title": title_of(row["implementation"]),
        "source": row["origin"],
        "figure": figure(row),
        "settings": ", ".join([PHASE_TITLES[row["phase"]], *row["facts"]]),
        "speedup": row["speedup"] if row["implementation"] != row["baseline"] else None,
        "seconds": row["time_ms"] and row["time_ms"] / 1000,
        "gib": mib and mib / 1024,
        "capacity": estimate and estimate.gpu.memory_mib / 1024,
        "is_host_bound": bool(estimate and estimate.host_bound and row["implementation"] == ours),
    }


@design
def _design(metric: str, against: str) -> alt.TopLevelMixin:
    along = alt.Scale(type="log", domain=slot("domain"), nice=False, clamp=True)
    axis = alt.Axis(values=slot("ticks"), format="d", grid=False, labelOverlap=True)
    x = alt.X("size:Q", title=AXES[against], scale=along, axis=axis)
    y = alt.Y("value:Q", title=METRICS[metric], axis=alt.Axis(tickCount=4, format=",.3~r"))
    tooltips = charts.tooltips(title="Implementation", source="Source", figure="Speedup", settings="Settings")
    if metric != "speedup":
        tooltips[2:3] = charts.number_tooltips(",.3~r", value=METRICS[metric])
    shapes = alt.Scale(domain=list(MARKS), range=[mark.shape for mark in MARKS.values()])

    chart, color = alt.Chart(), charts.colored("implementation", legend=False)
    values = chart.transform_filter("isValid(datum.value)").encode(x, y, color=color)
    estimated, stored = (
        values.transform_filter(f"datum.source {test} '{ESTIMATED}'") for test in ("==", "!=")
    )
    hollow = estimated.mark_point(size=36, strokeWidth=1.5, fill="transparent", opacity=1)
    solid = stored.mark_point(size=110, filled=True, opacity=1)
    once = chart.transform_aggregate(limit="max(limit)", size="max(own_size)")
    limit = once.transform_filter("isValid(datum.limit)").encode(y="limit:Q")
    label = "The GPU's capacity" if metric == "gib" else ""
    host = chart.transform_filter("datum.is_host_bound").transform_aggregate(
        low="min(size)", high="max(size)"
    )
    host = host.transform_calculate(size=f"datum.low / {HALF_A_STEP}", end=f"datum.high * {HALF_A_STEP}")
    return alt.layer(
        host.mark_rect(color="#d9902f", opacity=0.15, aria=False).encode(x=x, x2="end:Q"),
        once.mark_rule(color=INK, opacity=0.25, aria=False).encode(x=x),
        limit.mark_rule(color=INK, opacity=0.8, aria=False),
        limit.mark_text(color=INK, align="left", dx=4, dy=-7, text=label, aria=False).encode(x=alt.value(0)),
        estimated.mark_line(strokeDash=[5, 3], strokeWidth=1.8, aria=False),
        hollow.encode(href="url:N", tooltip=tooltips),
        solid.encode(alt.Shape("source:N", scale=shapes, legend=None), href="url:N", tooltip=tooltips),
    ).properties(height=270)
