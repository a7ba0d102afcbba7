"""Why one implementation is faster than another: the frames and charts of that page."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import altair as alt
import polars as pl

from perf.ui import comparisons
from perf.ui.kit import charts
from perf.ui.kit.charts import SERIES_COLORS, row_label
from perf.ui.kit.plot import Plot, design
from perf.ui.kit.text import interval, title_of
from perf.workload.implementations import ELEMENTWISE, IMPLEMENTATIONS, NORM, PARTS, REST, implementation
from perf.workload.setting import Row

MAX_OPERATORS = 10
AS_LORA, BEYOND_LORA, WHOLE = "as long as LoRA takes", "what DoRA adds", "one iteration"
PART_COLORS = dict(zip(PARTS, SERIES_COLORS, strict=False)) | {BEYOND_LORA: SERIES_COLORS[2]}
PART_WORDS = {REST: REST, ELEMENTWISE: "the elementwise work"}
STEPS = {name: entry.idea for name, entry in IMPLEMENTATIONS.items() if entry.idea}
# PEFT's own, then ours step by step, then the prices to beat.
ORDER = sorted(
    IMPLEMENTATIONS,
    key=lambda name: (not (entry := IMPLEMENTATIONS[name]).is_dora, entry.fused, entry.norm == "factored"),
)


def timed(rows: Sequence[Row]) -> dict[str, Row]:
    """By implementation, in the order of the story."""
    ordered = sorted(rows, key=lambda row: [*ORDER, row["implementation"]].index(row["implementation"]))
    return {row["implementation"]: row for row in ordered if row["status"] == "ok" and row["time_ms"]}


def parts(row: Row) -> dict[str, float]:
    """The profile, made to add up to the timed median. Time outside operators goes to the rest."""
    profile = {part: row["profile_ms"].get(part) or 0.0 for part in PARTS}
    inside = sum(profile.values())
    scaled = {part: ms * row["time_ms"] / max(inside, row["time_ms"]) for part, ms in profile.items()}
    return scaled | {REST: scaled[REST] + max(0, row["time_ms"] - inside)}


def cause(rows: dict[str, Row], compared: Row) -> str:
    """What the two sides of a comparison differ in."""
    if not compared["speedup"]:
        return ""
    fast, slow = rows[compared["implementation"]], rows[compared["baseline"]]
    if slow["profile_ms"] and fast["profile_ms"]:
        before, after = parts(slow), parts(fast)
        saving = max(PARTS, key=lambda part: before[part] - after[part])
        own_share, their_share = after[NORM] / fast["time_ms"], before[NORM] / slow["time_ms"]
        text = f"The norm takes {own_share:.0%} of its time, against {their_share:.0%}."
        if saving != NORM and compared["speedup"] > 1:
            text += f" The largest saving is in {PART_WORDS.get(saving, f'the {saving}')}."
        return text
    if (lora := compared["lora_time_ms"]) and "lora" not in (fast["implementation"], slow["implementation"]):
        own_share, their_share = fast["time_ms"] / lora, slow["time_ms"] / lora
        return f"It takes {own_share:.2f} times as long as plain LoRA, against {their_share:.2f}."
    return ""


def frame_of(rows: dict[str, Row]) -> pl.DataFrame:
    kept = ("run_id", "workload_id", "gpu", "implementation", "backend", "status", "time_ms")
    lines = []
    for row in rows.values():
        useful, best = row["tflops_per_gpu"], row["matmul_tflops"]
        lines.append(
            {name: row[name] for name in (*kept, "utilization_percent", "tflops_per_gpu", "matmul_tflops")}
            | {"percent_of_matmul_rate": 100 * useful / best if useful and best else None}
            | (parts(row) if row["profile_ms"] else dict.fromkeys(PARTS))
        )
    return pl.DataFrame(lines)


def steps(rows: dict[str, Row], compared: Row, between: Callable[[str, str], Row]) -> pl.DataFrame:
    """From the baseline through each of our ideas that ran, up to the one compared.

    `between` compares two implementations, the baseline first.
    """
    names, baseline = list(STEPS), compared["baseline"]
    if compared["implementation"] not in names or baseline in names or not compared["speedup"]:
        return pl.DataFrame()
    ladder = [
        baseline,
        *(name for name in names[: names.index(compared["implementation"]) + 1] if name in rows),
    ]
    lines = []
    for before, after in pairwise(ladder):
        step, first = between(before, after), names.index(before) + 1 if before in names else 0
        lines.append(
            {
                "Step": f"{title_of(before)} → {title_of(after)}",
                "Speedup": comparisons.number(step),
                "95% interval": interval(step["speedup_low"], step["speedup_high"]),
                "So far": comparisons.number(between(baseline, after)),
                "What changes": " ".join(STEPS[name] for name in names[first : names.index(after) + 1]),
            }
        )
    frame = pl.DataFrame(lines)
    return frame if frame["95% interval"].count() else frame.drop("95% interval")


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


def parts_chart(rows: dict[str, Row]) -> Plot:
    """By the profiles. Without any, by how far each is from LoRA in the same run."""
    lora = rows["lora"]["time_ms"] if "lora" in rows else None

    def divided(row: Row) -> dict[str, float]:
        time_ms = row["time_ms"]
        if any(other["profile_ms"] for other in rows.values()):
            return parts(row) if row["profile_ms"] else {"not profiled": time_ms}
        if lora and implementation(row["implementation"]).is_dora:
            return {AS_LORA: min(lora, time_ms), BEYOND_LORA: max(0.0, time_ms - lora)}
        return {AS_LORA if lora else WHOLE: time_ms}

    lines = [
        (row_label(index, title_of(name)), name, part, ms)
        for index, (name, row) in enumerate(rows.items())
        for part, ms in divided(row).items()
    ]
    frame = pl.DataFrame(lines, ["label", "implementation", "part", "ms"], orient="row")
    return charts.rows_plot(
        _parts_design(), frame.with_row_index("place"), **charts.palette(frame["part"], PART_COLORS)
    )


@design
def _parts_design() -> alt.TopLevelMixin:
    bars, time = charts.by_row().mark_bar(size=16), charts.number_tooltips(",.3~r", ms="Time (ms)")
    return bars.encode(
        x=alt.X("ms:Q", title="Time of one iteration (ms)", axis=alt.Axis(tickCount=4)),
        color=charts.colored("part", entry_pixels=125),
        order="place:Q",
        tooltip=[*charts.tooltips(implementation="Implementation", part="Part"), *time],
    )
