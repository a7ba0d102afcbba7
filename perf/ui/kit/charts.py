"""The colours, legends and axes that all charts share. They adapt to the width that the page gives them."""

import json
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any, Literal

import altair as alt
import polars as pl

from perf.ui.kit.plot import Plot, slot
from perf.workload.implementations import IMPLEMENTATIONS, implementation

MAX_BARS = 36
OTHER_COLOR = "#8a94a0"
SERIES_COLORS = ("#14958c", "#3f8fdc", "#d9902f", "#8f7bd8", "#8a94a0", "#c06fb0", "#6aa84f", "#c8643c")
# The page's own text colour, which follows the theme without a rerun.
INK = "currentColor"
LABEL_CHARACTERS, LINE_PIXELS, GAP_PIXELS = 56, 13, 20
# Vega expressions. A downloaded chart has no container.
WIDTH = "(containerSize()[0] || 800)"
NARROW = f"{WIDTH} < 620"


def titled(value: str) -> str:
    """A Vega expression for the title of the implementation that `value` names. Other text stays."""
    names, titles = list(IMPLEMENTATIONS), [entry.label for entry in IMPLEMENTATIONS.values()]
    return f"{json.dumps(titles)}[indexof({json.dumps(names)}, {value})] || {value}"


def wrapping_legend(entry_pixels: int = 200, orient: Literal["top", "bottom"] = "bottom") -> alt.Legend:
    """Vega's own keeps to one line, and is cut."""
    return alt.Legend(
        title=None,
        orient=orient,
        labelExpr=titled("datum.label"),
        labelLimit=entry_pixels,
        labelOffset=6,
        columns=alt.ExprRef(f"max(1, floor({WIDTH} / {entry_pixels + 25}))"),
    )


def colored(field: str, legend: bool = True, entry_pixels: int = 200) -> alt.Color:
    """A design's colour, which `palette` fills in."""
    scale = alt.Scale(domain=slot("names"), range=slot("colors"))
    return alt.Color(f"{field}:N", scale=scale, legend=wrapping_legend(entry_pixels) if legend else None)


def palette(names: Iterable[str], colors: Mapping[str, str] | None = None) -> dict[str, list[str]]:
    """By default the series colours, in turn."""
    distinct = list(dict.fromkeys(names))
    colors = colors or dict(zip(distinct, cycle(SERIES_COLORS)))
    return {"names": distinct, "colors": [colors.get(name, OTHER_COLOR) for name in distinct]}


def implementation_palette(names: Iterable[str]) -> dict[str, list[str]]:
    colors = {name: implementation(name).color for name in names}
    return palette(colors, colors)


def tooltips(**titles: str) -> list[alt.Tooltip]:
    """Of text, by field."""
    return [alt.Tooltip(f"{field}:N", title=title) for field, title in titles.items()]


def number_tooltips(number_format: str = ",.4~r", /, **titles: str) -> list[alt.Tooltip]:
    return [alt.Tooltip(f"{field}:Q", title=title, format=number_format) for field, title in titles.items()]


def reference_line(channel: str, value: float) -> alt.Chart:
    rule = alt.Chart(alt.sequence(0, 1)).mark_rule(color=INK, strokeDash=[4, 3], opacity=0.7)
    return rule.encode(**{channel: alt.datum(value)})


def by_row() -> alt.Chart:
    """For `rows_plot`. The rows' `row_label`s stand beside them, or above them where space is short."""
    lines = "(length(split(datum.value, '\\n')) - 1)"
    above, beside = f"-2 - {lines} * {LINE_PIXELS}", f"(1 - {lines}) * {LINE_PIXELS / 2}"
    axis = alt.Axis(
        labelExpr="slice(split(datum.value, '\\n'), 1)",
        labelAlign=alt.ExprRef(f"{NARROW} ? 'left' : 'right'"),
        labelOffset=alt.ExprRef(f"{NARROW} ? {above} : {beside}"),
        labelPadding=alt.ExprRef(f"{NARROW} ? -4 : 10"),
        labelLimit=alt.ExprRef(f"min(400, {WIDTH} - 20)"),
        labelBaseline="middle",
        labelColor=INK,
        labelFontSize=12,
        labelLineHeight=LINE_PIXELS,
        labelOverlap=False,
        maxExtent=400,
        zindex=1,
    )
    return alt.Chart().encode(y=alt.Y("label:N", scale=alt.Scale(domain=slot("rows")), title=None, axis=axis))


def top_axis(**options: Any) -> alt.Axis:
    """For a chart `by_row`. It is in view however many rows follow."""
    padding = alt.ExprRef(f"{NARROW} ? 16 : 2")  # on a phone, the first row's label is above it
    return alt.Axis(orient="top", labelPadding=padding, **options)


def row_label(index: int, *lines: str) -> str:
    """The first line is not drawn. It keeps rows that read alike from stacking into one bar."""
    return "\n".join(
        [str(index), *(part for line in lines for part in textwrap.wrap(line, LABEL_CHARACTERS))]
    )


def rows_plot(design: str, data: pl.DataFrame, **lists: Sequence[Any]) -> Plot:
    """Of a design that is `by_row`, with the rows in the order of `data`'s labels."""
    labels = data["label"].unique(maintain_order=True).to_list()
    step = GAP_PIXELS + LINE_PIXELS * max(label.count("\n") for label in labels)
    return Plot(design, data, {"rows": labels, **lists}, row_pixels=step)
