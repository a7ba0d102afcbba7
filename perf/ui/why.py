"""Why one implementation is faster than another: the frames and charts of that page."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import altair as alt
import polars as pl

from perf.estimate.estimator import Estimate, estimate
from perf.options import Options
from perf.ui.kit import charts
from perf.ui.kit.charts import INK, row_label
from perf.ui.kit.plot import Plot, design
from perf.ui.kit.text import title_of
from perf.workload.implementations import LINEUPS, PARTS, REST, Implementation, implementation
from perf.workload.setting import Row

MAX_OPERATORS = 10
WHOLE, RIVAL = "A step's time", "To compare"
STOCK, PARTLY_STOCK, OURS = "Stock flags give this too", "Stock flags give a part", "Only fusing"
COLORS = {WHOLE: "#5f6b7a", STOCK: "#d9902f", PARTLY_STOCK: "#8f7bd8", OURS: "#14958c", RIVAL: "#a3b83c"}
PADDING, RECOMPUTING = "no padding", "less recomputing"
IDEAS = {
    PADDING: "Only real tokens are computed.",
    RECOMPUTING: "Only as many layers are checkpointed as memory needs.",
    "the norm": "It comes from thin products, with no identity matrix, and ours is computed once a step.",
    "fused layers": "A layer is one function, with one elementwise pass each way.",
    "dropout": "It acts on the adapter's inputs only, with cheaper masks. That halves DoRA's base products.",
    "fused blocks": "Each MLP runs as one unit, as do q, k and v.",
}


class Step(NamedTuple):
    title: str
    kind: str
    time_ms: float  # once it has been taken
    ideas: Sequence[str] = ()


def _ideas(contender: Implementation, job: Row) -> set[str]:
    """Those that change something in this job."""
    holds = {
        PADDING: contender.options.skip_padding and job["padding"],
        RECOMPUTING: contender.options.recompute == "auto" and job["checkpointing"],
        "the norm": contender.norm == "factored",
        "fused layers": contender.runs_as_units,
        "dropout": contender.options.dropout == "adapter" and job["dropout"],
        "fused blocks": contender.options.blocks,
    }
    return {idea for idea in IDEAS if holds[idea]}


def _step(added: set[str], time_ms: float, otherwise: str, by_flags: set[str]) -> Step:
    ideas = [idea for idea in IDEAS if idea in added]
    kind = OURS if not added & by_flags else STOCK if added <= by_flags else PARTLY_STOCK
    return Step(", ".join(ideas).capitalize() or otherwise, kind, time_ms, ideas)


def measured_steps(rows: dict[str, Row], baseline: str, ours: str) -> list[Step]:
    """Through each contender of the run that adds some of our ideas to the one before it."""
    ideas = {name: _ideas(implementation(name), row) for name, row in rows.items()}
    method, chain = implementation(baseline).method, [baseline]
    for each in map(implementation, sorted(rows, key=lambda name: len(ideas[name]))):
        is_on_the_way = each.method == method and (each.fused or not each.runs_as_units)
        if is_on_the_way and ideas[chain[-1]] < ideas[each.name] < ideas[ours]:
            chain.append(each.name)
    return [
        _step(ideas[name] - ideas[before], rows[name]["time_ms"], title_of(name), {PADDING, RECOMPUTING})
        for before, name in pairwise([*chain, ours])
    ]


def estimated_steps(ours: Estimate) -> list[Step]:
    """What stock flags give comes first. They keep every layer or none, so keeping only some is our gain."""
    job, wanted = ours.job, replace(ours.job.options, skip_padding=ours.skips_padding)
    tuned, options = LINEUPS[job.contender.method].tuned, Options(blocks=False)
    stock_keeps = estimate(replace(job, implementation=tuned), ours.gpu).kept.layers
    by_flags = ["skip_padding", "recompute"] if stock_keeps else ["skip_padding"]
    changes = [(tuned, option) for option in by_flags]
    changes += [(job.implementation, option) for option in ("backend", "dropout", "blocks", "recompute")]
    steps, before = [], set[str]()
    facts = vars(job.workload) | {"padding": job.workload.examples.padding}
    for name, option in changes:
        options = replace(options, **{option: getattr(wanted, option)})
        found = estimate(replace(job, implementation=name, other_options=options), ours.gpu)
        if added := _ideas(found.job.contender, facts) - before:
            steps.append(_step(added, found.step_ms or 0, "", added if name == tuned else set()))
            before |= added
    return steps


def falling_frame(first: Step, steps: Sequence[Step], last: str, rivals: Sequence[Step]) -> pl.DataFrame:
    def whole(step: Step) -> tuple[Step, float, str]:
        return step, 0.0, f"{step.time_ms:,.0f} ms, {first.time_ms / step.time_ms:.2f}×"

    bars = [whole(first)]
    for before, step in pairwise([first, *steps]):
        bars.append((step, before.time_ms, f"{step.time_ms / before.time_ms - 1:+.0%}".replace("-", "−")))
    bars += map(whole, [Step(last, WHOLE, steps[-1].time_ms), *rivals])
    return pl.DataFrame(
        {"label": row_label(index, title), "title": title, "kind": kind, "time_ms": time_ms}
        | {"idea": " ".join(map(IDEAS.__getitem__, ideas)), "from_ms": start, "text": text}
        for index, ((title, kind, time_ms, ideas), start, text) in enumerate(bars)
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
