"""The charts of the Throughput page."""

import altair as alt
import polars as pl

from perf.ui.kit import charts
from perf.ui.kit.charts import MAX_BARS, by_row, colored, palette, row_label, rows_plot
from perf.ui.kit.plot import Plot, design
from perf.ui.throughput import CURVES, RATES


def bars(points: pl.DataFrame, rate: str) -> Plot:
    """Of `throughput.plotted`. One a result: nothing is averaged."""
    shown = points.head(MAX_BARS)
    labels = [row_label(index, text) for index, text in enumerate(shown["text"])]
    built = _bars_design(rate, shown["reported"].count() > 0)
    return rows_plot(built, shown.with_columns(label=pl.Series(labels)), **palette(points["group"]))


@design
def _bars_design(rate: str, with_reported: bool) -> alt.TopLevelMixin:
    tooltips = charts.tooltips(text="Result", group="Group") + charts.number_tooltips(".1%", mfu="MFU")
    tooltips += charts.number_tooltips(value=RATES[rate], reported="Reported", peak_tflops="Of a peak of")
    base = by_row().encode(color=colored("group", legend=False), tooltip=tooltips)
    title = [RATES[rate], "solid: recomputed; pale: reported"] if with_reported else RATES[rate]
    bar = base.mark_bar(size=10 if with_reported else 14)
    bar = bar.encode(x=alt.X("value:Q", title=title, axis=charts.top_axis(tickCount=5)))
    reported = base.mark_bar(size=18, opacity=0.3).encode(x="reported:Q")
    return alt.layer(reported, bar) if with_reported else bar


def curves(points: pl.DataFrame, rate: str, against: str) -> Plot:
    """A line joins results that differ in little else, and passes through the median of repeats."""
    # Once colours repeat, a legend says nothing, and would leave the curves no room.
    built = _curves_design(rate, against, points["group"].n_unique() <= len(charts.SERIES_COLORS))
    return Plot(built, points.drop_nulls(["value", against]), palette(points["group"]))


@design
def _curves_design(rate: str, against: str, with_legend: bool) -> alt.TopLevelMixin:
    (other,) = CURVES.keys() - {against}
    base = alt.Chart().encode(
        x=alt.X(f"{against}:Q", title=CURVES[against], scale=alt.Scale(type="log", base=2, padding=14)),
        color=colored("group", with_legend, entry_pixels=150),
    )
    dots = base.mark_circle(size=60, opacity=0.9).encode(
        y=alt.Y("value:Q", title=RATES[rate]),
        tooltip=charts.tooltips(group="Group", text="Result") + charts.number_tooltips(value=RATES[rate]),
    )
    lines = base.mark_line().encode(y="median(value):Q", detail=["series:N", f"{other}:N"])
    return alt.layer(dots, lines).properties(height=420)
