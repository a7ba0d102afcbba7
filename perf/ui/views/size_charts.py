"""The charts of the size page."""

import altair as alt
import polars as pl

from perf.ui.kit import link
from perf.ui.kit.charts import INK, colored, implementation_palette, reference_line
from perf.ui.kit.plot import Plot, design, slot

METRICS = {"speedup": "Speedup (×)", "time_ms": "Time (ms)", "peak_mib": "Peak memory (MiB)"}
AXES = {"seq_len": "Tokens", "rank": "Rank"}


def _urls(frame: pl.DataFrame) -> pl.Series:
    return pl.Series(
        link.result_urls(frame.select("run_id", "workload_id", "gpu").to_dicts()), dtype=pl.String
    )


def _tooltips(*columns: str) -> list[alt.Tooltip]:
    figures = [alt.Tooltip(f"{name}:Q", title=(METRICS | AXES)[name], format=",.4~r") for name in columns]
    return [alt.Tooltip("implementation:N", title="Implementation"), *figures]


def curves(frame: pl.DataFrame, metric: str, against: str) -> Plot:
    """Every implementation along one axis of the grid. `frame` has one value of the other."""
    points = frame.select("implementation", *AXES, *METRICS, url=_urls(frame))
    ticks = points[against].unique().sort().to_list()
    return Plot(
        _curves_design(metric, against),
        points,
        implementation_palette(points, frame["source"][0]) | {"ticks": ticks},
    )


@design
def _curves_design(metric: str, against: str) -> alt.TopLevelMixin:
    scale = (
        alt.Scale(type="log", nice=False, padding=10)
        if metric == "time_ms"
        else alt.Scale(zero=metric == "peak_mib")
    )
    lines = (
        alt.Chart()
        .mark_line(point=True)
        .encode(
            x=alt.X(
                f"{against}:Q",
                title=AXES[against],
                scale=alt.Scale(type="log", nice=False, padding=14),
                axis=alt.Axis(values=slot("ticks"), format="d"),
            ),
            y=alt.Y(f"{metric}:Q", title=METRICS[metric], scale=scale, axis=alt.Axis(tickCount=4)),
            color=colored("implementation", legend=metric == "speedup"),
            href="url:N",
            tooltip=_tooltips("rank", "seq_len", metric),
        )
    )
    return alt.layer(lines, *[reference_line("y", 1.0)] * (metric == "speedup")).properties(
        height=340 if metric == "speedup" else 240
    )


def pareto(points: pl.DataFrame) -> Plot:
    shown = points.select("implementation", "time_ms", "peak_mib", "on_front", url=_urls(points))
    return Plot(_pareto_design(), shown, implementation_palette(shown, points["source"][0]))


@design
def _pareto_design() -> alt.TopLevelMixin:
    base = alt.Chart().encode(
        x=alt.X(
            "peak_mib:Q",
            title=METRICS["peak_mib"],
            scale=alt.Scale(zero=False, padding=60),
            axis=alt.Axis(tickCount=5),
        ),
        y=alt.Y(
            "time_ms:Q",
            title=METRICS["time_ms"],
            scale=alt.Scale(zero=False, padding=24),
            axis=alt.Axis(tickCount=5),
        ),
    )
    on_front = base.transform_filter(alt.datum.on_front)
    dots = base.mark_point(size=110, filled=True, opacity=1).encode(
        color=colored("implementation"),
        href="url:N",
        tooltip=[*_tooltips("time_ms", "peak_mib"), alt.Tooltip("on_front:N", title="On the Pareto front")],
    )
    return alt.layer(
        on_front.mark_line(color=INK, interpolate="step-after", strokeDash=[4, 3]),
        on_front.mark_point(size=330, color=INK, strokeWidth=1.5),
        dots,
    ).properties(height=340)
