"""The charts of the Throughput page, from `throughput.plotted`."""

import altair as alt
import polars as pl

from perf.ui.kit.charts import MAX_BARS, colored, palette, row_axis, row_label, row_pixels
from perf.ui.kit.plot import Plot, design, slot
from perf.ui.views.throughput import CURVES, RATES


def bars(points: pl.DataFrame, rate: str) -> Plot:
    """One a result: nothing is averaged."""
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
        ],
    )
    title = [RATES[rate], *["solid: recomputed; pale: reported"] * with_reported]
    base = base.encode(color=colored("group", legend=False))
    bar = base.mark_bar(size=10 if with_reported else 14)
    bar = bar.encode(x=alt.X("value:Q", title=title, axis=alt.Axis(tickCount=5)))
    reported = base.mark_bar(size=18, opacity=0.3).encode(x="reported:Q")
    return alt.layer(*[reported] * with_reported, bar).properties(height=alt.Step(step))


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
        color=colored("group").legend(title=None, orient="bottom", columns=2),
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
