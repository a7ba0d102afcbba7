"""Why one implementation is faster than another: the frames and charts of that page."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import altair as alt
import polars as pl

from perf.estimate.estimator import Estimate, estimate
from perf.ui.kit import charts
from perf.ui.kit.charts import INK, row_label
from perf.ui.kit.plot import Plot, design
from perf.ui.kit.text import title_of
from perf.workload.implementations import IMPLEMENTATIONS, LINEUPS, PARTS, REST, implementation
from perf.workload.setting import Row

MAX_OPERATORS = 10
KINDS = WHOLE, STOCK, OURS, RIVAL = "A step's time", "Stock flags give this too", "Only fusing", "To compare"
COLORS = dict(zip(KINDS, ("#5f6b7a", "#d9902f", "#14958c", "#a3b83c"), strict=True))


class Step(NamedTuple):
    title: str
    kind: str
    time_ms: float  # once it has been taken
    idea: str = ""


def measured_steps(rows: dict[str, Row], baseline: str, ours: str) -> list[Step]:
    """Through each idea that ran, up to ours."""
    order, method = list(IMPLEMENTATIONS), implementation(ours).method
    ideas = [IMPLEMENTATIONS[name] for name in order[: [*order, ours].index(ours)] if name in rows]
    steps, before = [], implementation(baseline)
    for each in [*(one for one in ideas if one.idea and one.method == method), implementation(ours)]:
        if each.name != baseline:
            is_stock = (
                before.fused and replace(before.options, recompute="auto") == each.options != before.options
            )
            steps.append(Step(each.label, STOCK if is_stock else OURS, rows[each.name]["time_ms"], each.idea))
            before = each
    return steps


def estimated_steps(ours: Estimate) -> list[Step]:
    """One for each idea that changes this job."""
    job, wanted = ours.job, ours.job.contender.on(ours.job.workload).options
    lineup, is_dora = LINEUPS[job.contender.method], job.contender.is_dora
    options, steps = replace(wanted, dropout="peft", blocks=False, skip_padding=False, recompute="always"), []
    norm = "DoRA's norm needs no identity matrix, and each layer is one function."
    for title, name, option, idea in (
        ("No padding", lineup.tuned, "skip_padding", "Only real tokens are computed."),
        (
            "No recomputing",
            lineup.tuned,
            "recompute",
            "Only as many layers are checkpointed as memory needs.",
        ),
        ("The norm" if is_dora else "Fused layers", job.implementation, "", norm if is_dora else ""),
        ("Dropout", job.implementation, "dropout", IMPLEMENTATIONS[lineup.adapter_dropout].idea),
        ("Fused blocks", job.implementation, "blocks", "Each MLP runs as one unit, as do q, k and v."),
    ):
        if option and getattr(options, option) == getattr(wanted, option):
            continue
        options = replace(options, **{option: getattr(wanted, option)}) if option else options
        time_ms = estimate(replace(job, implementation=name, other_options=options), ours.gpu).step_ms
        steps.append(Step(title, STOCK if name == lineup.tuned else OURS, time_ms or 0, idea))
    return steps


def falling_frame(first: Step, steps: Sequence[Step], last: str, rivals: Sequence[Step]) -> pl.DataFrame:
    def whole(step: Step) -> tuple[Step, float, str]:
        return step, 0.0, f"{step.time_ms:,.0f} ms, {first.time_ms / step.time_ms:.2f}×"

    bars = [whole(first)]
    for before, step in pairwise([first, *steps]):
        bars.append((step, before.time_ms, f"{step.time_ms / before.time_ms - 1:+.0%}".replace("-", "−")))
    bars += map(whole, [Step(last, WHOLE, steps[-1].time_ms), *rivals])
    return pl.DataFrame(
        {"label": row_label(index, step.title), **step._asdict(), "from_ms": start, "text": text}
        for index, (step, start, text) in enumerate(bars)
    )


def falling_chart(frame: pl.DataFrame) -> Plot:
    return charts.rows_plot(_falling_design(), frame, **charts.palette(frame["kind"], COLORS))


@design
def _falling_design() -> alt.TopLevelMixin:
    rows = charts.by_row().transform_calculate(end="max(datum.time_ms, datum.from_ms)")
    scale = alt.Scale(nice=False, range=[0, alt.ExprRef("width - 110")])
    x = alt.X("time_ms:Q", title="Time of one step (ms)", scale=scale, axis=alt.Axis(tickCount=4))
    tooltips = charts.tooltips(title="Step", idea="What changes")
    return alt.layer(
        rows.mark_bar(size=18).encode(x, x2="from_ms:Q", color=charts.colored("kind"), tooltip=tooltips),
        rows.mark_text(align="left", dx=6, color=INK).encode(x="end:Q", text="text:N"),
    )


def timed(rows: Sequence[Row]) -> dict[str, Row]:
    """By implementation, the slowest first."""
    fine = [row for row in rows if row["status"] == "ok" and row["time_ms"]]
    return {row["implementation"]: row for row in sorted(fine, key=lambda row: -row["time_ms"])}


def parts(row: Row) -> dict[str, float]:
    """The profile, made to add up to the timed median. Time outside operators goes to the rest."""
    profile = {part: row["profile_ms"].get(part) or 0.0 for part in PARTS}
    inside = sum(profile.values())
    scaled = {part: ms * row["time_ms"] / max(inside, row["time_ms"]) for part, ms in profile.items()}
    return scaled | {REST: scaled[REST] + max(0, row["time_ms"] - inside)}


def operators(pair: Sequence[Row]) -> pl.DataFrame:
    """The costliest of either side."""
    sides = [{(entry["operator"], entry["part"]): entry for entry in row["operators"] or ()} for row in pair]
    keys = sorted({key for side in sides for key in side})
    costliest = sorted(keys, key=lambda key: -max(side[key]["time_ms"] for side in sides if key in side))[
        :MAX_OPERATORS
    ]
    columns: dict[str, list[object]] = {
        "Operator": [name for name, _ in costliest],
        "Part": [part for _, part in costliest],
    }
    for row, side in zip(pair, sides, strict=True):
        for unit, column in (("ms", "time_ms"), ("calls", "calls")):
            columns[f"{title_of(row['implementation'])} ({unit})"] = [
                side.get(key, {}).get(column) for key in costliest
            ]
    return pl.DataFrame(columns, strict=False)


def stacked_chart(amounts: dict[str, dict[str, float]], title: str) -> Plot:
    """A bar for each implementation, by its parts."""
    lines = [
        (row_label(index, title_of(name)), title_of(name), part, amount)
        for index, (name, own) in enumerate(amounts.items())
        for part, amount in own.items()
    ]
    frame = pl.DataFrame(lines, ["label", "implementation", "part", "amount"], orient="row")
    return charts.rows_plot(
        _stacked_design(title), frame.with_row_index("place"), **charts.palette(frame["part"])
    )


@design
def _stacked_design(title: str) -> alt.TopLevelMixin:
    bars, amount = charts.by_row().mark_bar(size=16), charts.number_tooltips(",.3~r", amount=title)
    return bars.encode(
        x=alt.X("amount:Q", title=title, axis=alt.Axis(tickCount=4)),
        color=charts.colored("part", entry_pixels=125),
        order="place:Q",
        tooltip=[*charts.tooltips(implementation="Implementation", part="Part"), *amount],
    )
