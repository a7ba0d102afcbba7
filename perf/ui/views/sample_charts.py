"""Charts of raw times: a result's samples, two runs' ratios, and a workload's history."""

from collections.abc import Mapping, Sequence
from typing import Any

import altair as alt
import polars as pl

from perf.ui.kit import charts
from perf.ui.kit.charts import INK, colored
from perf.ui.kit.plot import Plot, design, slot

MAX_DOTS = 150
VERDICT_COLORS = {"faster": "#14958c", "slower": "#d64541", "inconclusive": "#8a94a0"}
RATIOS = {"time_ratio": "B over A", "ratio_low": "95% interval, from", "ratio_high": "95% interval, to"}
HISTORY = (
    "run_id",
    "implementation",
    "time_ms",
    "backend",
    "machine_id",
    "threads",
    "torch_version",
    "peft_version",
)


def samples_chart(series: Sequence[tuple[str, str, Sequence[float] | None]]) -> Plot:
    """A line of dots for each label, group and list of samples. Of a long list, evenly spaced ones."""
    drawn = [(label, group, samples) for label, group, samples in series if samples]
    dots = [
        (charts.row_label(place, label), group, index + 1, samples[index], middle)
        for place, (label, group, samples) in enumerate(drawn)
        for middle in [pl.Series(samples).median()]
        for index in range(0, len(samples), -(-len(samples) // MAX_DOTS))
    ]
    frame = pl.DataFrame(dots, schema=["label", "group", "sample", "ms", "median"], orient="row")
    return Plot(_samples_design(), frame, charts.palette(frame["group"]))


@design
def _samples_design() -> alt.TopLevelMixin:
    base = alt.Chart().encode(y=alt.Y("label:N", sort=None, title=None, axis=charts.row_axis()))
    points = base.mark_circle(size=60, opacity=0.6).encode(
        x=alt.X(
            "ms:Q",
            title="Samples and their median (ms)",
            scale=alt.Scale(zero=False, padding=20),
            axis=alt.Axis(tickCount=6),
        ),
        color=colored("group", legend=False),
        tooltip=[
            alt.Tooltip("sample:Q", title="Sample"),
            alt.Tooltip("ms:Q", title="Time (ms)", format=".5~r"),
        ],
    )
    median = base.mark_tick(color=INK, thickness=2, size=14).encode(x="median:Q")
    return alt.layer(points, median).properties(height=alt.Step(36))


def ratio_chart(changes: Sequence[Mapping[str, Any]]) -> Plot:
    several = len({row["workload_id"] for row in changes}) > 1
    labels = [
        charts.row_label(i, row["implementation"], row["workload"] * several) for i, row in enumerate(changes)
    ]
    columns = {name: pl.Series([row[name] for row in changes], dtype=pl.Float64) for name in RATIOS}
    frame = pl.DataFrame({"label": labels, "verdict": [row["verdict"] for row in changes], **columns})
    # One very wide interval must not squeeze the others.
    ends = [1.0, *(end for row in changes for end in _cut(row))]
    lists: dict[str, Any] = {
        **charts.palette(VERDICT_COLORS, VERDICT_COLORS),
        "domain": [0.97 * min(ends), 1.03 * max(ends)],
    }
    return Plot(_ratio_design(charts.row_pixels(labels)), frame, lists)


def _cut(row: Mapping[str, Any]) -> tuple[float, float]:
    ratio = row["time_ratio"]
    return max(row["ratio_low"] or ratio, ratio / 1.5), min(row["ratio_high"] or ratio, ratio * 1.5)


@design
def _ratio_design(step: int) -> alt.TopLevelMixin:
    base = alt.Chart().encode(
        y=alt.Y("label:N", sort=None, title=None, axis=charts.row_axis()),
        color=colored("verdict", entry_pixels=95),
    )
    dots = base.mark_circle(size=110, opacity=1).encode(
        x=alt.X(
            "time_ratio:Q",
            axis=alt.Axis(tickCount=5),
            title="B's time over A's, with its 95% interval",
            scale=alt.Scale(domain=slot("domain"), nice=False, clamp=True),
        ),
        tooltip=[alt.Tooltip(f"{name}:Q", title=title, format=".3f") for name, title in RATIOS.items()],
    )
    whiskers = base.mark_rule(strokeWidth=2).encode(x="ratio_low:Q", x2="ratio_high:Q")
    return alt.layer(dots, whiskers, charts.reference_line("x", 1.0)).properties(height=alt.Step(step))


def history_chart(history: pl.DataFrame) -> Plot:
    """A line joins only the runs of one machine, thread count and back end."""
    shown = history.select(*HISTORY, moment=pl.col("created_at").dt.strftime("%Y-%m-%dT%H:%M:%SZ"))
    return Plot(_history_design(), shown, charts.implementation_palette(shown, history["source"][0]))


@design
def _history_design() -> alt.TopLevelMixin:
    axis = alt.Axis(format="%Y-%m-%d %H:%M", tickCount=3)
    return (
        alt.Chart(height=400)
        .mark_line(point=True)
        .encode(
            x=alt.X("moment:T", title="Started (UTC)", scale=alt.Scale(type="utc", padding=20), axis=axis),
            y=alt.Y("time_ms:Q", title="Time (ms)"),
            color=colored("implementation"),
            detail=["machine_id:N", "threads:N", "backend:N"],
            tooltip=[f"{name}:N" for name in HISTORY],
        )
    )
