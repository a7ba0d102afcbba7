"""Altair charts, as functions from a frame to a chart."""

import textwrap

import altair as alt
import polars as pl

from perf.ui.comparisons import shared_facts

MOST_BARS = 30
# Mid-tones, which read on light and dark backgrounds. The paper's rows take the warm ones.
COLORS = {
    "measured": {
        "fused_reuse": "#14958c",
        "fused": "#3f8fdc",
        "factored": "#8f7bd8",
        "lora": "#6aa84f",
        "matmuls": "#4fb3c9",
        "peft": "#8a94a0",
        "peft_cached": "#66788c",
        "peft_compiled": "#c06fb0",
    },
    "published": {"paper_fused": "#d9902f", "factored": "#c8643c", "dense": "#b5a14a", "peft": "#9c8a78"},
}
OTHER_COLOR = "#8a94a0"
# The page's own text colour, which follows the theme without a rerun.
INK = "currentColor"
LABEL_CHARACTERS, LINE_PIXELS, GAP_PIXELS = 66, 12, 10


def speedup_chart(frame: pl.DataFrame, baseline: str) -> alt.LayerChart | alt.FacetChart:
    """One bar a row, with its 95% interval, against a line at 1.0. `frame` is of one source."""
    bars = _bars(frame.drop_nulls("speedup").head(MOST_BARS))
    names = bars["implementation"].unique(maintain_order=True).to_list()
    palette = COLORS.get(frame["source"][0], {})
    longest = max(bars["speedup"].to_list())
    # One very wide interval must not squeeze every bar: it is cut, and ends in an arrow.
    reach = min(max(1.0, *bars["end"].to_list()), 1.5 * max(1.0, longest))

    lines = max(label.count("\n") for label in bars["label"])
    axis = alt.Axis(
        labelExpr="slice(split(datum.value, '\\n'), 1)",
        labelLimit=400,
        labelColor=INK,
        labelFontSize=11,
        labelLineHeight=LINE_PIXELS,
        labelOffset=alt.ExprRef(expr=f"(2 - length(split(datum.value, '\\n'))) * {LINE_PIXELS / 2}"),
        labelOverlap=False,
        maxExtent=400,
    )
    bars = bars.with_columns(
        pl.col("end").clip(upper_bound=reach),
        value=pl.when(pl.col("end") > reach).then("→ " + pl.col("value")).otherwise("value"),
    )
    base = alt.Chart(bars).encode(
        y=alt.Y("label:N", sort=None, title=None, axis=axis),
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
            scale=alt.Scale(domain=[0, 1.2 * reach], nice=False),
            axis=alt.Axis(tickCount=5),
        ),
        color=alt.Color(
            "implementation:N",
            scale=alt.Scale(domain=names, range=[palette.get(name, OTHER_COLOR) for name in names]),
            legend=alt.Legend(title=None, orient="top", offset=4),
        ),
        opacity=alt.when(alt.datum.widened).then(alt.value(0.45)).otherwise(alt.value(1)),
    )
    interval = base.mark_rule(color=INK, strokeWidth=1.5, strokeCap="round").encode(
        x="speedup_low:Q", x2="end:Q"
    )
    value = base.mark_text(align="left", dx=6, color=INK, fontWeight=600).encode(x="end:Q", text="value:N")
    parity = alt.Chart(pl.DataFrame({"speedup": [1.0]})).mark_rule(color=INK, strokeDash=[4, 3], opacity=0.7)
    return alt.layer(bar, parity.encode(x="speedup:Q"), interval, value).properties(
        height=alt.Step(GAP_PIXELS + LINE_PIXELS * lines)
    )


def _bars(frame: pl.DataFrame) -> pl.DataFrame:
    shared = shared_facts(frame)
    labels = []
    for index, row in enumerate(frame.iter_rows(named=True)):
        distinct = [row["implementation"]] if frame["implementation"].n_unique() > 1 else []
        distinct += [fact for fact in row["facts"] if fact not in shared]
        lines = [f"{row['name']} · {row['gpu']}", ", ".join(distinct)]
        wrapped = [part for line in lines for part in textwrap.wrap(line, LABEL_CHARACTERS)]
        # The first line is not drawn. It keeps rows that read alike from stacking into one bar.
        labels.append("\n".join([str(index), *wrapped]))
    return frame.select(
        *("name", "gpu", "implementation", "speedup", "speedup_low", "speedup_high", "widened"),
        label=pl.Series(labels),
        settings=pl.col("facts").list.join(", "),
        end=pl.coalesce("speedup_high", "speedup"),
        value=pl.Series([f"{speedup:.2f}×" for speedup in frame["speedup"]]),
    )
