"""Why one implementation is faster than another: the frames and charts of that page."""

from collections.abc import Sequence
from itertools import pairwise

import altair as alt
import polars as pl

from perf.ui.kit.charts import (
    INK,
    SERIES_COLORS,
    colored,
    implementation_palette,
    palette,
    row_axis,
    row_label,
)
from perf.ui.kit.plot import Plot, design
from perf.ui.kit.text import interval, title_of
from perf.workload.implementations import ELEMENTWISE, IMPLEMENTATIONS, NORM, PARTS, REST, implementation
from perf.workload.setting import Row
from perf.workload.settings import model_label

PARAMETERS = ("explain", "estimate")
MAX_OPERATORS = 10
AS_LORA, BEYOND_LORA, WHOLE = "as long as LoRA takes", "what DoRA adds", "one iteration"
PART_COLORS = dict(zip(PARTS, SERIES_COLORS, strict=False)) | {BEYOND_LORA: SERIES_COLORS[2]}
PART_WORDS = {REST: REST, ELEMENTWISE: "the elementwise work"}
STEPS = {name: entry.idea for name, entry in IMPLEMENTATIONS.items() if entry.idea is not None}
# PEFT's own, then ours step by step, then the prices to beat.
ORDER = sorted(
    IMPLEMENTATIONS,
    key=lambda name: (not (entry := IMPLEMENTATIONS[name]).is_dora, entry.fused, entry.norm == "factored"),
)
BASELINES = ("peft", "peft_cached", "peft_paper")


def in_order(rows: Sequence[Row]) -> list[Row]:
    timed = [row for row in rows if row.get("status", "ok") == "ok" and row["time_ms"]]
    return sorted(timed, key=lambda row: [*ORDER, row["implementation"]].index(row["implementation"]))


def parts(row: Row) -> dict[str, float]:
    """The profile, made to add up to the timed median. Time outside operators goes to the rest."""
    profile = {part: row["profile_ms"].get(part) or 0.0 for part in PARTS}
    inside = sum(profile.values())
    scaled = {part: ms * row["time_ms"] / max(inside, row["time_ms"]) for part, ms in profile.items()}
    return scaled | {REST: scaled[REST] + max(0, row["time_ms"] - inside)}


def ends(rows: Sequence[Row]) -> tuple[Row, Row] | None:
    """The baseline, and the last step of ours. `rows` are `in_order`."""
    doras = [row for row in rows if implementation(row["implementation"]).is_dora]
    ours = [row for row in doras if implementation(row["implementation"]).fused] or doras
    pair = (doras[0], ours[-1]) if len(doras) > 1 else (rows[0], rows[-1])
    return pair if pair[0] is not pair[1] else None


def sentence(rows: Sequence[Row], estimated: bool) -> str:
    if not (pair := ends(rows)):
        return (
            f"Only {implementation(rows[0]['implementation']).title} has a time here, so nothing is compared."
        )
    slow, fast = pair
    entries = [implementation(row["implementation"]) for row in pair]
    is_papers = fast.get("source") == "published"
    theirs, ours = (
        f"the paper's copy of {e.title}" if is_papers and e.name == "peft" else e.title for e in entries
    )
    speedup = slow["time_ms"] / fast["time_ms"]
    claim = (
        f"is estimated at about {speedup:.1f}×"
        if estimated
        else f"{'have' if ours.endswith('kernels') else 'has'} {speedup:.2f}×"
    )
    opening = f"For {model_label(fast)} on {fast['gpu'] or 'unknown hardware'}, {ours} {claim} "
    opening += f"the speed of {theirs}."
    if slow["profile_ms"] and fast["profile_ms"]:
        before, after = parts(slow), parts(fast)
        saving = max(PARTS, key=lambda part: before[part] - after[part])
        own_share, their_share = after[NORM] / fast["time_ms"], before[NORM] / slow["time_ms"]
        norm = f"The norm takes {own_share:.0%} of its time, against {their_share:.0%}."
        largest = f" The largest saving is in {PART_WORDS.get(saving, f'the {saving}')}."
        return f"{opening} {norm}{largest * (saving != NORM and speedup > 1)}"
    if lora := _lora_ms(rows):
        shares = [f"{row['time_ms'] / lora:.2f}×" for row in (fast, slow)]
        return f"{opening} It takes {shares[0]} as long as plain LoRA, against {shares[1]}."
    return opening


def _lora_ms(rows: Sequence[Row]) -> float | None:
    return next((row["time_ms"] for row in rows if row["implementation"] == "lora"), None)


def frame_of(rows: Sequence[Row]) -> pl.DataFrame:
    kept = ("run_id", "workload_id", "gpu", "implementation", "backend", "status", "time_ms")
    lines = []
    for row in rows:
        useful, best = row["tflops_per_gpu"], row["matmul_tflops"]
        lines.append(
            {name: row[name] for name in (*kept, "utilization_percent", "tflops_per_gpu", "matmul_tflops")}
            | {"percent_of_matmul_rate": 100 * useful / best if useful and best else None}
            | (parts(row) if row["profile_ms"] else dict.fromkeys(PARTS))
        )
    return pl.DataFrame(lines)


def steps(rows: Sequence[Row], speedups: Sequence[Row] = ()) -> pl.DataFrame:
    """From the baseline through each of our ideas that ran. `speedups` give the intervals."""
    intervals = {
        (r["baseline"], r["implementation"]): interval(r["speedup_low"], r["speedup_high"]) for r in speedups
    }
    times = {row["implementation"]: row["time_ms"] for row in rows}
    baseline = [name for name in BASELINES if name in times][:1]
    ladder, names = (
        [*baseline, *(name for name in STEPS if name in times and name not in BASELINES)],
        list(STEPS),
    )

    def ideas(before: str, after: str) -> str:
        return " ".join(
            STEPS[name]
            for name in names[names.index(before) + 1 if before in names else 1 : names.index(after) + 1]
        )

    frame = pl.DataFrame(
        {
            "Step": f"{title_of(before)} → {title_of(after)}",
            "Speedup": times[before] / times[after],
            "95% interval": intervals.get((before, after)),
            "So far": times[ladder[0]] / times[after],
            "What changes": ideas(before, after),
        }
        for before, after in pairwise(ladder)
    )
    return frame if intervals else frame.drop("95% interval", strict=False)


def operators(pair: tuple[Row, Row], entries: Sequence[Row]) -> pl.DataFrame:
    """The costliest of either side. Each of `entries` has its implementation."""
    sides = [
        {(e["operator"], e["part"]): e for e in entries if e["implementation"] == row["implementation"]}
        for row in pair
    ]
    costliest = sorted(
        sorted(sides[0].keys() | sides[1].keys()),
        key=lambda key: -max(side[key]["time_ms"] for side in sides if key in side),
    )[:MAX_OPERATORS]
    columns: dict[str, list[object]] = {
        "Operator": [name for name, _ in costliest],
        "Part": [part for _, part in costliest],
    }
    for row, side in zip(pair, sides, strict=True):
        for unit, column in (("ms", "time_ms"), ("calls", "calls")):
            columns[f"{title_of(row['implementation'])} ({unit})"] = [
                side[key][column] if key in side else None for key in costliest
            ]
    return pl.DataFrame(columns)


def parts_chart(rows: Sequence[Row]) -> Plot:
    """By the profiles. Without any, by how far each is from LoRA in the same run."""
    lora = _lora_ms(rows)

    def divided(row: Row) -> dict[str, float]:
        time_ms = row["time_ms"]
        if any(other["profile_ms"] for other in rows):
            return parts(row) if row["profile_ms"] else {"not profiled": time_ms}
        if lora and implementation(row["implementation"]).is_dora:
            return {AS_LORA: min(lora, time_ms), BEYOND_LORA: max(0.0, time_ms - lora)}
        return {AS_LORA if lora else WHOLE: time_ms}

    lines = [
        (row_label(index, title_of(row["implementation"])), row["implementation"], part, ms)
        for index, row in enumerate(rows)
        for part, ms in divided(row).items()
    ]
    frame = pl.DataFrame(lines, ["label", "implementation", "part", "ms"], orient="row").with_row_index(
        "place"
    )
    return Plot(_parts_design(), frame, palette(frame["part"], PART_COLORS))


def _by_implementation() -> alt.Chart:
    return alt.Chart().encode(y=alt.Y("label:N", sort=None, title=None, axis=row_axis()))


@design
def _parts_design() -> alt.TopLevelMixin:
    bars = _by_implementation().mark_bar(size=16).properties(height=alt.Step(38))
    return bars.encode(
        x=alt.X("ms:Q", title="Time of one iteration (ms)", axis=alt.Axis(tickCount=4)),
        color=colored("part", entry_pixels=125),
        order="place:Q",
        tooltip=[
            alt.Tooltip("implementation:N", title="Implementation"),
            alt.Tooltip("part:N", title="Part"),
            alt.Tooltip("ms:Q", title="Time (ms)", format=",.3~r"),
        ],
    )


def rate_chart(frame: pl.DataFrame) -> Plot:
    shown = frame.select(
        "implementation",
        pl.col("utilization_percent", "percent_of_matmul_rate").cast(float),
        label=pl.Series(
            [row_label(index, title_of(name)) for index, name in enumerate(frame["implementation"])]
        ),
    )
    return Plot(_rate_design(), shown, implementation_palette(shown, "measured"))


@design
def _rate_design() -> alt.TopLevelMixin:
    title = ["Bars: useful FLOP/s, in % of the matrix-product rate", "Diamonds: utilization, in %"]
    base = _by_implementation().encode(
        tooltip=[
            alt.Tooltip("percent_of_matmul_rate:Q", title="Of the matrix-product rate (%)", format=".1f"),
            alt.Tooltip("utilization_percent:Q", title="Utilization (%)", format=".1f"),
        ]
    )
    useful = base.mark_bar(size=14).encode(
        x=alt.X("percent_of_matmul_rate:Q", title=title, axis=alt.Axis(tickCount=5)),
        color=colored("implementation", legend=False),
    )
    busy = base.mark_point(shape="diamond", filled=True, size=90, color=INK).encode(x="utilization_percent:Q")
    return alt.layer(useful, busy).properties(height=alt.Step(34))
