"""Speedups of any source on one axis. A point's shape and the words beside it say where it comes from."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import altair as alt
import polars as pl

from perf.ui.comparisons import ESTIMATED, figure, number, shared_facts, titles
from perf.ui.kit import charts, link, report
from perf.ui.kit.charts import INK, LINE_PIXELS
from perf.ui.kit.plot import Plot, design, slot
from perf.ui.kit.text import PHASE_TITLES, title_of
from perf.workload.implementations import LINEUPS, LORA, WIDENED_NOTE
from perf.workload.setting import Row

STAR = "M0-1.5.4-.5 1.45-.45.62.22.9 1.25 0 .65-.9 1.25-.62.22-1.45-.45-.4-.5Z"
TUNED = LINEUPS[LORA].tuned
TICK = "M-.08-1.6H.08V1.6H-.08Z"
VALUE_PIXELS = 124
SHORT_FACT = 5  # characters, as in a precision. A second line in one label makes every row taller
# One very wide interval, or LoRA on a single token, must not squeeze every other point.
ROOM_BEYOND_THE_POINTS = 1.4


class Mark(NamedTuple):
    title: str
    shape: str
    color: str
    hollow: bool = False


MARKS = {
    "yours": Mark("Yours, measured", STAR, "#d4577f"),
    "imported": Mark("Imported", "square", "#8f7bd8"),
    "measured": Mark("Measured", "circle", "#14958c"),
    "published": Mark("Published", "diamond", "#d9902f"),
    ESTIMATED: Mark("Estimated", "circle", "#3f8fdc", hollow=True),
    LORA: Mark("Plain LoRA", TICK, "#6aa84f"),
    TUNED: Mark("LoRA, tuned", "triangle-up", "#a3b83c"),
}


def by_origin(rows: Iterable[Row]) -> dict[str, list[Row]]:
    parts = defaultdict(list)
    for row in rows:
        parts[row["origin"]].append(row)
    return {origin: parts[origin] for origin in MARKS if origin in parts}


def draw(rows: Sequence[Row]) -> None:
    """Those with a speedup, and their small print. An estimate shares the line of the result it is `of`."""
    parts = by_origin(row for row in rows if row["speedup"])
    timed = [row for part in parts.values() for row in part[: charts.MAX_BARS]]
    if not timed:
        return
    own_lines = [row for row in timed if row.get("of") not in timed]
    lines = [
        (label, [row, *(other for other in timed if other.get("of") is row)])
        for label, row in zip(labelled(own_lines), own_lines, strict=True)
    ]
    against, *others = {titles(row)[1] for row in timed}
    against = "its baseline" if others else against
    report.chart(_plot(lines, against), f"Speedup over {against}, by model and hardware")

    notes = ["Click a point to see where it comes from. Whiskers are 95% intervals."]
    for origin, part in parts.items():
        methods = list({title_of(row["implementation"]) for row in part})
        if facts := [*(methods if len(methods) == 1 else []), *shared_facts(part)]:
            notes.append(f"{MARKS[origin].title}: {', '.join(facts)}.")
        if len(part) > charts.MAX_BARS:
            notes.append(f"The first {charts.MAX_BARS} of {part[0].get('matches', len(part)):,} are drawn.")
    if any(row["widened"] for row in timed):
        notes.append(f"Pale points: {WIDENED_NOTE}")
    report.note(*notes)
    citations = {row["citation"] for row in timed if row["source"] in ("published", "imported")}
    report.note(*(f"From {citation}." for citation in sorted(citations - {None})))


def labelled(rows: Sequence[Row]) -> list[list[str]]:
    """For each row its model and hardware, and then what tells it from the others."""
    facts = [[title_of(row["implementation"]), *row["facts"]] for row in rows]
    namesakes = defaultdict(list)
    for row, own in zip(rows, facts, strict=True):
        namesakes[row["name"], row["gpu"]].append(set(own))
    labels = []
    for row, own in zip(rows, facts, strict=True):
        shared = set.intersection(*namesakes[row["name"], row["gpu"]])
        telling = [fact for fact in own if fact not in shared]
        if row["phase"] == "inference":
            telling.insert(0, "inference")
        if row["baseline"] != rows[-1]["baseline"]:
            telling.append(f"over {titles(row)[1]}")
        texts = [f"{row['name']} · {row['gpu']}", ", ".join(telling)]
        labels.append([" · ".join(texts), ""] if 0 < len(texts[1]) <= SHORT_FACT else texts)
    return labels


def _plot(lines: Sequence[tuple[Sequence[str], Sequence[Row]]], against: str) -> Plot:
    rows = [row for _, members in lines for row in members]
    speedups = [1.0, *(row["speedup"] for row in rows)]
    least, most = min(speedups) / ROOM_BEYOND_THE_POINTS, max(speedups) * ROOM_BEYOND_THE_POINTS
    urls, points = iter(link.urls(row["target"] for row in rows)), list[Row]()
    for index, (texts, members) in enumerate(lines):
        for place, row in enumerate(members):
            offset = LINE_PIXELS * (place - (len(members) - 1) / 2)
            placed = {"label": charts.row_label(index, *texts), "offset": offset, "url": next(urls)}
            point = _point(row, least, most) | placed
            ticks = (_tick(name, row, point) for name in (LORA, TUNED))
            points += [*(tick for tick in ticks if tick and least <= tick["speedup"] <= most), point]

    frame = pl.DataFrame(points, infer_schema_length=None)
    ends = [1.0, *frame["low"], *frame["high"]]
    marks = [mark for mark in MARKS.values() if mark.title in frame["mark"]]
    return charts.rows_plot(
        _design(against),
        frame,
        domain=[min(ends) - 0.03 * (max(ends) - min(ends)), 1.02 * max(ends)],
        marks=[mark.title for mark in marks],
        shapes=[mark.shape for mark in marks],
        strokes=[mark.color for mark in marks],
        fills=["transparent" if mark.hollow else mark.color for mark in marks],
    )


def _point(row: Row, least: float, most: float) -> dict[str, Any]:
    what, value = f"{row['name']} on {row['gpu']}", f"{figure(row)} {row['origin']}"
    return {
        "mark": MARKS[row["origin"]].title,
        "what": what,
        "source": row["source"],
        "implementation": f"{title_of(row['implementation'])}, over {titles(row)[1]}",
        "settings": ", ".join([PHASE_TITLES.get(row["phase"], "Phase unknown"), *row["facts"]]),
        "speedup": row["speedup"],
        "figure": figure(row),
        "interval": row["interval"] or "none",
        "low": max(least, row["speedup_low"] or row["speedup"]),
        "high": min(most, row["speedup_high"] or row["speedup"]),
        "value": value,
        "spoken": f"Speedup {value}: {what}",
        "opacity": 0.45 if row["widened"] else 1.0,
    }


def _tick(name: str, row: Row, point: Row) -> dict[str, Any] | None:
    """Beneath the point. It opens nothing, since the point's link is for another figure."""
    column = "lora_time_ms" if name == LORA else "tuned_time_ms"
    # On the line of a run, an estimated tick would be taken for a measured one.
    is_beside_a_run = "of" in row and (row["of"][column] or row["of"]["source"] != "published")
    if is_beside_a_run or not row[column] or name in (row["implementation"], row["baseline"]):
        return None
    speedup, title = row["speedup"] * row["time_ms"] / row[column], MARKS[name].title
    text = number({**row, "speedup": speedup})
    return {
        **point,
        **dict.fromkeys(("speedup", "low", "high"), speedup),
        **{"mark": title, "implementation": title, "figure": text},
        **{"interval": "none", "value": None, "url": None, "spoken": f"{title} {text}: {point['what']}"},
    }


@design
def _design(against: str) -> alt.TopLevelMixin:
    def by_mark(channel: Any, values: str) -> Any:
        scale = alt.Scale(domain=slot("marks"), range=slot(values))
        return channel("mark:N", scale=scale, legend=charts.wrapping_legend(110, "top"))

    scale = alt.Scale(domain=slot("domain"), nice=False, range=[0, alt.ExprRef(f"width - {VALUE_PIXELS}")])
    axis = charts.top_axis(tickCount=4, labelExpr="datum.value + '×'", grid=False)
    x = alt.X("speedup:Q", title=f"Times the speed of {against}", scale=scale, axis=axis)
    tooltips = charts.tooltips(what="Model", implementation="Implementation", source="Source")
    tooltips += charts.tooltips(figure="Speedup", interval="95% interval", settings="Settings")
    base = charts.by_row().encode(tooltip=tooltips, description="spoken:N")
    points = base.mark_point(size=130, strokeWidth=2).encode(
        x="speedup:Q",
        shape=by_mark(alt.Shape, "shapes"),
        stroke=by_mark(alt.Stroke, "strokes"),
        fill=by_mark(alt.Fill, "fills"),
        opacity=alt.Opacity("opacity:Q", scale=None),
    )
    ours = base.transform_filter("isValid(datum.url)").encode(href="url:N")
    values = ours.mark_text(align="left", color=INK, fontSize=12, dy=alt.ExprRef("datum.offset"), aria=False)
    return alt.layer(
        ours.mark_bar(size=6, opacity=0.22, color="#8a94a0").encode(x=x, x2=alt.datum(1)),
        charts.reference_line("x", 1.0),
        ours.mark_rule(color=INK, strokeWidth=1.2, aria=False).encode(x="low:Q", x2="high:Q"),
        points.transform_filter("!isValid(datum.url)"),
        points.transform_filter("isValid(datum.url)").encode(href="url:N"),
        values.encode(x=alt.value(alt.ExprRef(f"width - {VALUE_PIXELS - 14}")), text="value:N"),
    )
