"""Why one implementation is faster than another: the frames and charts of that page."""

from collections.abc import Sequence
from itertools import pairwise

import altair as alt
import polars as pl

from perf.spec.implementations import IMPLEMENTATIONS, NORM, PARTS, REST
from perf.spec.setting import Row
from perf.spec.workload import describe
from perf.ui.kit.charts import INK, colored, implementation_palette, palette
from perf.ui.kit.plot import Plot, design
from perf.ui.views.tables import interval

STEPS = {name: entry.idea for name, entry in IMPLEMENTATIONS.items() if entry.idea is not None}
ORDER = sorted(IMPLEMENTATIONS, key=lambda name: not IMPLEMENTATIONS[name].is_dora)


def in_order(rows: Sequence[Row]) -> list[Row]:
    timed = [row for row in rows if row["status"] == "ok" and row["time_ms"]]
    return sorted(timed, key=lambda row: [*ORDER, row["implementation"]].index(row["implementation"]))


def parts(row: Row) -> dict[str, float]:
    """The profile, made to add up to the timed median. Time outside operators goes to the rest."""
    profile = {part: row["profile_ms"].get(part) or 0.0 for part in PARTS}
    inside = sum(profile.values())
    scaled = {part: ms * row["time_ms"] / max(inside, row["time_ms"]) for part, ms in profile.items()}
    return scaled | {REST: scaled[REST] + max(0, row["time_ms"] - inside)}


def frame_of(rows: Sequence[Row]) -> pl.DataFrame:
    kept = ("run_id", "workload_id", "implementation", "backend", "status", "time_ms", "utilization_percent")
    lines = []
    for row in rows:
        useful, best = row["tflops_per_gpu"], row["matmul_tflops"]
        lines.append(
            {name: row[name] for name in (*kept, "tflops_per_gpu", "matmul_tflops")}
            | {"percent_of_matmul_rate": 100 * useful / best if useful and best else None}
            | (parts(row) if row["profile_ms"] else dict.fromkeys(PARTS))
        )
    return pl.DataFrame(lines)


def sentence(rows: Sequence[Row]) -> str:
    ladder = [row for row in rows if row["implementation"] in STEPS and row["profile_ms"]]
    if len(ladder) < 2:
        return f"{describe(rows[0])}. This run has no two profiled DoRA implementations to set side by side."
    slow, fast = ladder[0], ladder[-1]
    before, after = parts(slow), parts(fast)
    saving = max(PARTS, key=lambda part: before[part] - after[part])
    return (
        f"On {fast['gpu']}, {fast['implementation']} has {slow['time_ms'] / fast['time_ms']:.2f}× the speed "
        f"of {slow['implementation']}. The norm takes {after[NORM] / fast['time_ms']:.0%} of its time, "
        f"against {before[NORM] / slow['time_ms']:.0%}."
        + f" The largest saving is elsewhere: {saving}."
        * (saving != NORM)
    )


def steps(rows: Sequence[Row], speedups: Sequence[Row]) -> pl.DataFrame:
    pairs = {(row["baseline"], row["implementation"]): row for row in speedups}
    ladder = [row["implementation"] for row in rows if row["implementation"] in STEPS]
    names = list(STEPS)
    return pl.DataFrame(
        {
            "Step": f"{before} → {after}",
            "Speedup": pairs[before, after]["speedup"],
            "95% interval": interval(
                pairs[before, after]["speedup_low"], pairs[before, after]["speedup_high"]
            ),
            f"Over {ladder[0]}": pairs[ladder[0], after]["speedup"],
            "What changes": " ".join(
                STEPS[n] for n in names[names.index(before) + 1 : names.index(after) + 1]
            ),
        }
        for before, after in pairwise(ladder)
    )


def parts_chart(frame: pl.DataFrame) -> Plot:
    long = frame.drop_nulls(REST).unpivot(
        PARTS, index="implementation", variable_name="part", value_name="ms"
    )
    return Plot(_parts_design(), long.with_row_index("place"), palette(PARTS))


def _by_implementation() -> alt.Chart:
    return alt.Chart().encode(
        y=alt.Y("implementation:N", sort=None, title=None, axis=alt.Axis(labelColor=INK, labelLimit=200))
    )


@design
def _parts_design() -> alt.TopLevelMixin:
    bars = _by_implementation().mark_bar(size=22).properties(height=alt.Step(34))
    return bars.encode(
        x=alt.X("ms:Q", title="Time of one iteration (ms)", axis=alt.Axis(tickCount=6)),
        color=colored("part"),
        order="place:Q",
        tooltip=["implementation:N", "part:N", alt.Tooltip("ms:Q", format=".3~r")],
    )


def rate_chart(frame: pl.DataFrame) -> Plot:
    shown = frame.select(
        "implementation", pl.col("utilization_percent", "percent_of_matmul_rate").cast(float)
    )
    return Plot(_rate_design(), shown, implementation_palette(shown, "measured"))


@design
def _rate_design() -> alt.TopLevelMixin:
    title = "Bars: useful FLOP/s, in % of the matrix-product rate. Diamonds: utilization, in %"
    useful = (
        _by_implementation()
        .mark_bar(size=16)
        .encode(
            x=alt.X("percent_of_matmul_rate:Q", title=title, axis=alt.Axis(tickCount=5)),
            color=colored("implementation", legend=False),
        )
    )
    busy = _by_implementation().mark_point(shape="diamond", filled=True, size=90, color=INK)
    return alt.layer(useful, busy.encode(x="utilization_percent:Q")).properties(height=alt.Step(28))
