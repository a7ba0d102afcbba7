"""The charts of the Throughput page."""

import altair as alt
import polars as pl

from perf.ui.kit.charts import INK, MAX_BARS, colored, palette, row_axis, row_label, row_pixels
from perf.ui.kit.plot import Plot, design, slot
from perf.ui.throughput import CURVES, FIGURES, RATES
from perf.ui.throughput.fine_tunes import ESTIMATED
from perf.workload.implementations import implementation


def bars(points: pl.DataFrame, rate: str) -> Plot:
    """Of `throughput.plotted`. One a result: nothing is averaged."""
    shown = points.head(MAX_BARS)
    labels = [row_label(index, text) for index, text in enumerate(shown["text"])]
    built = _bars_design(rate, shown["reported"].count() > 0, row_pixels(labels))
    return Plot(
        built, shown.with_columns(label=pl.Series(labels)), palette(points["group"]) | {"rows": labels}
    )


@design
def _bars_design(rate: str, with_reported: bool, step: int) -> alt.TopLevelMixin:
    base = alt.Chart().encode(
        y=alt.Y("label:N", scale=alt.Scale(domain=slot("rows")), title=None, axis=row_axis()),
        tooltip=[
            alt.Tooltip("text:N", title="Result"),
            alt.Tooltip("group:N", title="Group"),
            alt.Tooltip("value:Q", title=RATES[rate], format=",.4~r"),
            alt.Tooltip("reported:Q", title="Reported", format=",.4~r"),
            alt.Tooltip("mfu:Q", title="MFU", format=".1%"),
            alt.Tooltip("peak_tflops:Q", title="Of a peak of", format=",.4~r"),
        ],
    )
    title = [RATES[rate], *["solid: recomputed; pale: reported"] * with_reported]
    base = base.encode(color=colored("group", legend=False))
    bar = base.mark_bar(size=10 if with_reported else 14)
    bar = bar.encode(x=alt.X("value:Q", title=title, axis=alt.Axis(tickCount=5)))
    reported = base.mark_bar(size=18, opacity=0.3).encode(x="reported:Q")
    return alt.layer(*[reported] * with_reported, bar).properties(height=alt.Step(step))


def side_by_side(lines: pl.DataFrame, rate: str) -> Plot:
    """Of `fine_tunes.lines`. An estimate's bar is hollow."""
    shown = lines.drop_nulls("value")
    labels = [row_label(index, text) for index, text in enumerate(shown["text"])]
    colors = {name: implementation(name).color for name in shown["implementation"]}
    texts = [f"{FIGURES[rate][1]}".format(value) for value in shown["value"]]
    return Plot(
        _side_by_side_design(rate, row_pixels(labels)),
        shown.select(
            "text", "implementation", "kind", "value", label=pl.Series(labels), figure=pl.Series(texts)
        ),
        palette(colors, colors) | {"rows": labels, "values": [0, 1.15 * max(shown["value"])]},
    )


@design
def _side_by_side_design(rate: str, step: int) -> alt.TopLevelMixin:
    base = alt.Chart().encode(
        y=alt.Y("label:N", scale=alt.Scale(domain=slot("rows")), title=None, axis=row_axis()),
        x=alt.X(
            "value:Q", title=RATES[rate], scale=alt.Scale(domain=slot("values")), axis=alt.Axis(tickCount=5)
        ),
        tooltip=[
            alt.Tooltip("text:N", title="Run"),
            alt.Tooltip("kind:N", title="Source"),
            alt.Tooltip("value:Q", title=RATES[rate], format=",.4~r"),
        ],
    )
    color, is_estimate = colored("implementation", legend=False), alt.datum.kind == ESTIMATED
    solid = base.transform_filter(~is_estimate).mark_bar(size=14).encode(color=color)
    hollow = base.transform_filter(is_estimate).mark_bar(
        size=14, filled=False, strokeDash=[4, 2], strokeWidth=1.5
    )
    figures = base.mark_text(align="left", dx=6, color=INK).encode(text="figure:N")
    return alt.layer(solid, hollow.encode(color=color), figures).properties(height=alt.Step(step + 4))


def curves(points: pl.DataFrame, rate: str, against: str) -> Plot:
    """A line joins results that differ in little else, and passes through the median of repeats."""
    return Plot(
        _curves_design(rate, against), points.drop_nulls(["value", against]), palette(points["group"])
    )


@design
def _curves_design(rate: str, against: str) -> alt.TopLevelMixin:
    (other,) = CURVES.keys() - {against}
    base = alt.Chart().encode(
        x=alt.X(f"{against}:Q", title=CURVES[against], scale=alt.Scale(type="log", base=2, padding=14)),
        color=colored("group", entry_pixels=150),
    )
    dots = base.mark_circle(size=60, opacity=0.9).encode(
        y=alt.Y("value:Q", title=RATES[rate]),
        tooltip=[
            alt.Tooltip("group:N", title="Group"),
            alt.Tooltip("text:N", title="Result"),
            alt.Tooltip("value:Q", title=RATES[rate], format=",.4~r"),
        ],
    )
    lines = base.mark_line().encode(y="median(value):Q", detail=["series:N", f"{other}:N"])
    return alt.layer(dots, lines).properties(height=420)
