"""Speedups of any source on one axis. A point's shape and the words beside it say where it comes from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import altair as alt
import polars as pl

from perf.ui.kit import link
from perf.ui.kit.charts import (
    INK,
    LINE_PIXELS,
    reference_line,
    row_axis,
    row_label,
    row_pixels,
    wrapping_legend,
)
from perf.ui.kit.plot import Plot, design, slot
from perf.ui.kit.text import interval, title_of
from perf.workload.implementations import IMPLEMENTATIONS
from perf.workload.setting import Row

STAR = "M0-1.5.4-.5 1.45-.45.62.22.9 1.25 0 .65-.9 1.25-.62.22-1.45-.45-.4-.5Z"
LORA = "lora"
VALUE_PIXELS = 118
# One very wide interval, or LoRA on a single token, must not squeeze every other point.
ROOM_BEYOND_THE_POINTS = 1.4


class Mark(NamedTuple):
    title: str
    shape: str
    color: str
    hollow: bool = False


MARKS = {
    "yours": Mark("Yours, measured", STAR, "#d4577f"),
    "measured": Mark("Measured", "circle", "#14958c"),
    "imported": Mark("Imported", "square", "#8f7bd8"),
    "published": Mark("Published", "diamond", "#d9902f"),
    "estimated": Mark("Estimated", "circle", "#3f8fdc", hollow=True),
    LORA: Mark("Plain LoRA", "M-.08-1.6H.08V1.6H-.08Z", IMPLEMENTATIONS[LORA].color),
}


def urls(rows: Sequence[Row]) -> list[str]:
    """Of each row's result, or of an estimate's breakdown."""
    results = iter(link.result_urls(row for row in rows if row["origin"] != "estimated"))
    return [
        link.to("why", explain="estimate", estimate=row["estimate"])
        if row["origin"] == "estimated"
        else next(results)
        for row in rows
    ]


def speedup_plot(lines: Sequence[tuple[Sequence[str], Sequence[Row]]], baseline_title: str) -> Plot:
    """Each of `lines` has the lines of its label, and the comparisons to draw beside it."""
    rows = [row for _, members in lines for row in members]
    speedups = [1.0, *(row["speedup"] for row in rows)]
    least, most = min(speedups) / ROOM_BEYOND_THE_POINTS, max(speedups) * ROOM_BEYOND_THE_POINTS
    addresses, labels, points = iter(urls(rows)), [], []
    for index, (texts, members) in enumerate(lines):
        labels.append(label := row_label(index, *texts))
        for place, row in enumerate(members):
            offset = LINE_PIXELS * (place - (len(members) - 1) / 2)
            point = _point(row, least, most) | {"label": label, "offset": offset, "url": next(addresses)}
            points.append(point)
            if (lora := _lora(row, point)) and least <= lora["speedup"] <= most:
                points.insert(0, lora)  # beneath the others

    frame = pl.DataFrame(points, infer_schema_length=None)
    ends = [1.0, *frame["low"], *frame["high"]]
    drawn = {point["mark"] for point in points}
    marks = [mark for mark in MARKS.values() if mark.title in drawn]
    lists: dict[str, Sequence[Any]] = {
        "rows": labels,
        "domain": [min(ends) - 0.03 * (max(ends) - min(ends)), 1.02 * max(ends)],
        "marks": [mark.title for mark in marks],
        "shapes": [mark.shape for mark in marks],
        "strokes": [mark.color for mark in marks],
        "fills": ["transparent" if mark.hollow else mark.color for mark in marks],
    }
    return Plot(_design(baseline_title, row_pixels(labels)), frame, lists)


def figure(row: Row) -> str:
    """An estimate does not claim a second decimal."""
    return f"≈{row['speedup']:.1f}×" if row["origin"] == "estimated" else f"{row['speedup']:.2f}×"


def _point(row: Row, least: float, most: float) -> dict[str, Any]:
    what, value = f"{row['name']} on {row['gpu']}", f"{figure(row)} {row['origin']}"
    return {
        "mark": MARKS[row["origin"]].title,
        "what": what,
        "source": row["source"],
        "implementation": f"{title_of(row['implementation'])} ({row['implementation']})",
        "settings": ", ".join(row["facts"]),
        "speedup": row["speedup"],
        "interval": interval(row["speedup_low"], row["speedup_high"]) or "none",
        "low": max(least, row["speedup_low"] or row["speedup"]),
        "high": min(most, row["speedup_high"] or row["speedup"]),
        "value": value,
        "spoken": f"Speedup {value}: {what}",
        "opacity": 0.45 if row["widened"] else 1.0,
    }


def _lora(row: Row, point: Row) -> dict[str, Any] | None:
    if not row["lora_time_ms"] or LORA in (row["implementation"], row["baseline"]):
        return None
    speedup = row["baseline_time_ms"] / row["lora_time_ms"]
    return {
        **point,
        **dict.fromkeys(("speedup", "low", "high"), speedup),
        "mark": MARKS[LORA].title,
        "implementation": f"{title_of(LORA)} ({LORA})",
        "interval": "none",
        "value": None,
        "spoken": f"LoRA {speedup:.2f}× {row['origin']}: {point['what']}",
    }


@design
def _design(baseline_title: str, step: int) -> alt.TopLevelMixin:
    def by_mark(channel: Any, values: str) -> Any:
        scale = alt.Scale(domain=slot("marks"), range=slot(values))
        return channel("mark:N", scale=scale, legend=wrapping_legend(125))

    x = alt.X(
        "speedup:Q",
        title=f"Times the speed of {baseline_title}",
        scale=alt.Scale(domain=slot("domain"), nice=False, range=[0, alt.ExprRef(f"width - {VALUE_PIXELS}")]),
        axis=alt.Axis(tickCount=4, labelExpr="datum.label + '×'", grid=False, format="~g"),
    )
    base = alt.Chart().encode(
        y=alt.Y("label:N", scale=alt.Scale(domain=slot("rows")), title=None, axis=row_axis()),
        href="url:N",
        tooltip=[
            alt.Tooltip("what:N", title="Model"),
            alt.Tooltip("implementation:N", title="Implementation"),
            alt.Tooltip("source:N", title="Source"),
            alt.Tooltip("speedup:Q", title="Speedup", format=".2f"),
            alt.Tooltip("interval:N", title="95% interval"),
            alt.Tooltip("settings:N", title="Settings"),
        ],
    )
    ours = base.transform_filter("isValid(datum.value)")
    stems = ours.mark_bar(size=6, opacity=0.22, color="#8a94a0").encode(
        x=x, x2=alt.datum(1), description="spoken:N"
    )
    whiskers = ours.mark_rule(color=INK, strokeWidth=1.2, aria=False).encode(x="low:Q", x2="high:Q")
    points = base.mark_point(size=130, strokeWidth=2).encode(
        x="speedup:Q",
        shape=by_mark(alt.Shape, "shapes"),
        stroke=by_mark(alt.Stroke, "strokes"),
        fill=by_mark(alt.Fill, "fills"),
        opacity=alt.Opacity("opacity:Q", scale=None),
        description="spoken:N",
    )
    values = ours.mark_text(
        align="left", color=INK, fontSize=12, dy=alt.ExprRef("datum.offset"), aria=False
    ).encode(x=alt.value(alt.ExprRef(f"width - {VALUE_PIXELS - 14}")), text="value:N")
    return alt.layer(stems, reference_line("x", 1.0), whiskers, points, values).properties(
        height=alt.Step(step)
    )
