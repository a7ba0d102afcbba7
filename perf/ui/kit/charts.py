"""The speedup chart, and the colours and axes that all charts share."""

import textwrap
from collections.abc import Iterable, Mapping
from itertools import cycle
from typing import Any

import altair as alt
import polars as pl

from perf.spec.implementations import implementation
from perf.ui.kit.plot import Plot, design, slot
from perf.ui.views.comparisons import shared_facts

MAX_BARS = 36
OTHER_COLOR = "#8a94a0"
SERIES_COLORS = ("#14958c", "#3f8fdc", "#d9902f", "#8f7bd8", "#8a94a0", "#c06fb0", "#6aa84f", "#c8643c")
# The page's own text colour, which follows the theme without a rerun.
INK = "currentColor"
LABEL_CHARACTERS, LINE_PIXELS, GAP_PIXELS = 66, 12, 10


def colored(field: str, legend: bool = True) -> alt.Color:
    """A design's colour, which `palette` fills in."""
    shown = alt.Legend(title=None, orient="top", offset=4, labelLimit=260) if legend else None
    return alt.Color(f"{field}:N", scale=alt.Scale(domain=slot("names"), range=slot("colors")), legend=shown)


def palette(names: Iterable[str], colors: Mapping[str, str] | None = None) -> dict[str, list[str]]:
    """By default the series colours, in turn."""
    distinct = list(dict.fromkeys(names))
    colors = colors or dict(zip(distinct, cycle(SERIES_COLORS)))
    return {"names": distinct, "colors": [colors.get(name, OTHER_COLOR) for name in distinct]}


def implementation_palette(frame: pl.DataFrame, source: str) -> dict[str, list[str]]:
    entries = map(implementation, frame["implementation"].unique())
    colors = {
        entry.name: (source != "measured" and entry.published_color) or entry.color for entry in entries
    }
    return palette(frame["implementation"], colors)


def reference_line(channel: str, value: float) -> alt.Chart:
    rule = alt.Chart(alt.sequence(0, 1)).mark_rule(color=INK, strokeDash=[4, 3], opacity=0.7)
    return rule.encode(**{channel: alt.datum(value)})


def row_axis() -> alt.Axis:
    """For labels made by `row_label`."""
    return alt.Axis(
        labelExpr="slice(split(datum.value, '\\n'), 1)",
        labelLimit=400,
        labelColor=INK,
        labelFontSize=11,
        labelLineHeight=LINE_PIXELS,
        labelOffset=alt.ExprRef(expr=f"(2 - length(split(datum.value, '\\n'))) * {LINE_PIXELS / 2}"),
        labelOverlap=False,
        maxExtent=400,
    )


def row_label(index: int, *lines: str) -> str:
    """The first line is not drawn. It keeps rows that read alike from stacking into one bar."""
    return "\n".join(
        [str(index), *(part for line in lines for part in textwrap.wrap(line, LABEL_CHARACTERS))]
    )


def row_pixels(labels: Iterable[str]) -> int:
    return GAP_PIXELS + LINE_PIXELS * max(label.count("\n") for label in labels)


def speedup_chart(frame: pl.DataFrame, baseline: str) -> alt.LayerChart | alt.FacetChart:
    """`speedup_plot` as an Altair chart with its data, for a notebook."""
    return speedup_plot(frame, baseline).chart()


def speedup_plot(frame: pl.DataFrame, baseline: str) -> Plot:
    """One bar a row, with its 95% interval, against a line at 1.0. `frame` is of one source."""
    bars = _bars(frame.drop_nulls("speedup").head(MAX_BARS))
    longest = max(bars["speedup"].to_list())
    # One very wide interval must not squeeze every bar: it is cut, and ends in an arrow.
    reach = min(max(1.0, *bars["end"].to_list()), 1.5 * max(1.0, longest))

    bars = bars.with_columns(
        pl.col("end").clip(upper_bound=reach),
        value=pl.when(pl.col("end") > reach).then("→ " + pl.col("value")).otherwise("value"),
    )
    lists: dict[str, Any] = {**implementation_palette(bars, frame["source"][0]), "domain": [0, 1.2 * reach]}
    return Plot(_speedup_design(baseline, row_pixels(bars["label"])), bars, lists)


@design
def _speedup_design(baseline: str, step: int) -> alt.TopLevelMixin:
    base = alt.Chart().encode(
        y=alt.Y("label:N", sort=None, title=None, axis=row_axis()),
        tooltip=[
            alt.Tooltip("name:N", title="Model"),
            alt.Tooltip("gpu:N", title="GPU"),
            alt.Tooltip("implementation:N", title="Implementation"),
            alt.Tooltip("settings:N", title="Settings"),
            alt.Tooltip("speedup:Q", title="Speedup", format=".3f"),
            alt.Tooltip("speedup_low:Q", title="95% interval, from", format=".3f"),
            alt.Tooltip("speedup_high:Q", title="95% interval, to", format=".3f"),
        ],
    )
    bar = base.mark_bar(size=14, cornerRadiusEnd=2).encode(
        x=alt.X(
            "speedup:Q",
            title=f"Speedup over {baseline} (×)",
            scale=alt.Scale(domain=slot("domain"), nice=False),
            axis=alt.Axis(tickCount=5),
        ),
        color=colored("implementation").legend(title=None, orient="top", offset=4, columns=1),
        opacity=alt.when(alt.datum.widened).then(alt.value(0.45)).otherwise(alt.value(1)),
    )
    interval = base.mark_rule(color=INK, strokeWidth=1.5, strokeCap="round").encode(
        x="speedup_low:Q", x2="end:Q"
    )
    value = base.mark_text(align="left", dx=6, color=INK, fontWeight=600).encode(x="end:Q", text="value:N")
    return alt.layer(bar, reference_line("x", 1.0), interval, value).properties(height=alt.Step(step))


def _bars(frame: pl.DataFrame) -> pl.DataFrame:
    shared = shared_facts(frame)
    labels, several = [], frame["implementation"].n_unique() > 1
    for index, row in enumerate(frame.select("name", "gpu", "implementation", "facts").to_dicts()):
        distinct = [row["implementation"]] if several else []
        distinct += [fact for fact in row["facts"] if fact not in shared]
        labels.append(row_label(index, f"{row['name']} · {row['gpu']}", ", ".join(distinct)))
    return frame.select(
        *("name", "gpu", "implementation", "speedup", "speedup_low", "speedup_high", "widened"),
        label=pl.Series(labels),
        settings=pl.col("facts").list.join(", "),
        end=pl.coalesce("speedup_high", "speedup"),
        value=pl.Series([f"{speedup:.2f}×" for speedup in frame["speedup"]]),
    )
