"""The parts of the Compare page: choosing two runs, and the table of what changed."""

import math
from collections.abc import Sequence

import altair as alt
import polars as pl
import streamlit as st

from perf.errors import InputError
from perf.store import changes
from perf.ui import result
from perf.ui.kit import charts, filters, link, report
from perf.ui.kit.data import snapshot
from perf.ui.kit.plot import Plot, design, slot
from perf.ui.kit.text import interval, sentence_case, small_print, title_of
from perf.workload import numbers
from perf.workload.setting import Row

PARAMETERS = ("before", "after", "threshold")
VERDICT_COLORS = {"faster": "#14958c", "slower": "#d64541", "inconclusive": "#8a94a0"}
RATIOS = {"time_ratio": "B over A", "ratio_low": "95% interval, from", "ratio_high": "95% interval, to"}
HISTORY = ("run_id", "implementation", "time_ms", "backend", "machine_id", "threads", "torch_version")
SETTING_TITLES = {
    "gpu": "Hardware",
    "machine_id": "Machine",
    "torch_version": "PyTorch version",
    "peft_version": "PEFT version",
}


def percentage(text: str) -> float:
    if not 0 <= (value := numbers.real(text.removesuffix("%"))) < math.inf:
        raise InputError(f"{text!r} is not a percentage of 0 or more.")
    return value


def choose_runs() -> tuple[str, str]:
    """With no choice made, the newest run that repeats another, and the one before it."""
    later = link.values("after")[-1:] or changes.newest_repeats(snapshot(), filters.chosen())
    earlier = link.values("before")[-1:] or changes.predecessors(snapshot(), next(iter(later), ""))
    options = result.run_options(also=[*earlier, *later])
    if len(options) < 2:
        raise InputError("Fewer than two runs match these filters.")
    b = next(filter(options.get, later), next(iter(options)))
    a = next(filter(options.get, earlier), next(run for run in options if run != b))
    # Touching any of these puts both runs in the link, so that the other does not follow by itself.
    link.open_on({"before": [a], "after": [b], "threshold": link.values("threshold")})
    for name, label, run in (("before", "Run A, before", a), ("after", "Run B, after", b)):
        with st.container(gap="xsmall"):
            small_print(options[link.select(name, label, options, run, resets=["workload"])])
    return a, b


def offer_predecessor(a: str, b: str) -> None:
    """For two runs that cannot be compared."""
    if (earlier := changes.predecessors(snapshot(), b)) and earlier != [a]:
        label = "Set A to another run of B's workload"
        st.button(label, on_click=link.change, args=({"before": earlier}, ["workload"]))


def draw_table(rows: Sequence[Row], frame: pl.DataFrame) -> None:
    """It names the workload only where there are several."""
    intervals = [interval(row["ratio_low"], row["ratio_high"]) for row in rows]
    table = frame.select(
        pl.Series("Implementation", [title_of(row["implementation"]) for row in rows]),
        pl.col("verdict").alias("Verdict"),
        pl.col("time_ratio").alias("B over A"),
        pl.Series("95% interval", intervals, pl.String),
        *(pl.col(f"time_{side}_ms").alias(f"{side.upper()} (ms)") for side in "ab"),
        *([pl.col("workload").alias("Workload")] if frame["workload"].n_unique() > 1 else []),
    )
    opened = frame.select(
        "workload_id", run_id=pl.when(pl.col("status_b").is_null()).then("run_a").otherwise("run_b")
    )
    formats = {"B over A": "{:.3f}", "95% interval": "{}", "A (ms)": "{:,.2f}", "B (ms)": "{:,.2f}"}
    report.table(table, formats, link.urls(("result", link.of_result(row)) for row in opened.to_dicts()))


def draw_differences(differences: Sequence[Row]) -> None:
    rows = [(_setting_title(row["setting"]), row["a"], row["b"]) for row in differences]
    report.table(pl.DataFrame(rows, dict.fromkeys(("Setting", "A", "B"), pl.String), orient="row"))


def _setting_title(name: str) -> str:
    if name.startswith("backend of "):
        return f"Back end: {title_of(name.removeprefix('backend of '))}"
    return SETTING_TITLES.get(name) or sentence_case(
        name if name.startswith("tag ") else name.replace("_", " ")
    )


def ratio_chart(rows: Sequence[Row]) -> Plot:
    several = len({row["workload_id"] for row in rows}) > 1
    labels = [
        charts.row_label(i, title_of(row["implementation"]), row["workload"] if several else "")
        for i, row in enumerate(rows)
    ]
    columns = {name: pl.Series([row[name] for row in rows], dtype=pl.Float64) for name in RATIOS}
    frame = pl.DataFrame({"label": labels, "verdict": [row["verdict"] for row in rows], **columns})
    # One very wide interval must not squeeze the others.
    ends = [1.0, *(end for row in rows for end in _cut(row))]
    colors, domain = charts.palette(VERDICT_COLORS, VERDICT_COLORS), [0.97 * min(ends), 1.03 * max(ends)]
    return charts.rows_plot(_ratio_design(), frame, **colors, domain=domain)


def _cut(row: Row) -> tuple[float, float]:
    ratio = row["time_ratio"]
    return max(row["ratio_low"] or ratio, ratio / 1.5), min(row["ratio_high"] or ratio, ratio * 1.5)


@design
def _ratio_design() -> alt.TopLevelMixin:
    base = charts.by_row().encode(color=charts.colored("verdict", entry_pixels=95))
    dots = base.mark_circle(size=110, opacity=1).encode(
        x=alt.X(
            "time_ratio:Q",
            axis=alt.Axis(tickCount=5),
            title="B's time over A's, with its 95% interval",
            scale=alt.Scale(domain=slot("domain"), nice=False, clamp=True),
        ),
        tooltip=charts.number_tooltips(".3f", **RATIOS),
    )
    whiskers = base.mark_rule(strokeWidth=2).encode(x="ratio_low:Q", x2="ratio_high:Q")
    return alt.layer(dots, whiskers, charts.reference_line("x", 1.0))


def history_chart(history: pl.DataFrame) -> Plot:
    """A line joins only the runs of one machine, thread count and back end."""
    shown = history.select(*HISTORY, moment=pl.col("created_at").dt.strftime("%Y-%m-%dT%H:%M:%SZ"))
    return Plot(_history_design(), shown, charts.implementation_palette(shown["implementation"]))


@design
def _history_design() -> alt.TopLevelMixin:
    axis = alt.Axis(format="%Y-%m-%d %H:%M", tickCount=3)
    return (
        alt.Chart(height=400)
        .mark_line(point=True)
        .encode(
            x=alt.X("moment:T", title="Started (UTC)", scale=alt.Scale(type="utc", padding=20), axis=axis),
            y=alt.Y("time_ms:Q", title="Time (ms)"),
            color=charts.colored("implementation"),
            detail=["machine_id:N", "threads:N", "backend:N"],
            tooltip=[f"{name}:N" for name in HISTORY],
        )
    )
