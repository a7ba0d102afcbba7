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
from perf.ui.kit.plot import Plot, design
from perf.ui.kit.text import column_title, small_print, title_of
from perf.workload import numbers
from perf.workload.setting import Row

PARAMETERS = ("before", "after", "threshold", "judge")
JUDGING = {"speedup": "Speedup over stock", "absolute": "Absolute times"}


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


def record(rows: Sequence[Row], a: str, b: str, threshold: float) -> None:
    """A shared link's digest is of the times alone, so that it does not depend on how they are judged."""
    runs = {"run_a": pl.lit(a), "run_b": pl.lit(b)}
    report.rows(pl.DataFrame(rows, infer_schema_length=None).with_columns(**runs), digested=False)
    times = pl.DataFrame(
        changes.changes(snapshot(), a, b, threshold, absolute=True), infer_schema_length=None
    )
    times = times.drop(changes.JUDGED).with_columns(
        pl.col("verdict").replace("unchanged", "inconclusive"), **runs
    )
    report.rows(times, downloaded=False)
    report.rows(times.select("time_a_ms", "time_b_ms"), downloaded=False)


def draw_table(rows: Sequence[Row], a: str, b: str) -> None:
    opened = (link.of_result(row | {"run_id": b if row["status_b"] else a}) for row in map(dict, rows))
    formats = {"Slowdown": "{}", "Speedup in A": "{:.2f}×", "Speedup in B": "{:.2f}×"}
    formats |= dict.fromkeys(("A (ms)", "B (ms)"), "{:,.2f}")
    table = pl.DataFrame(changes.brief(rows), infer_schema_length=None)
    report.table(table, formats, link.urls(("result", query) for query in opened))


def draw_differences(differences: Sequence[Row]) -> None:
    rows = [(column_title(row["setting"]), row["a"], row["b"]) for row in differences]
    report.table(pl.DataFrame(rows, dict.fromkeys(("Setting", "A", "B"), pl.String), orient="row"))


def history_chart(history: pl.DataFrame) -> Plot:
    """Of speedups, or else of times. A line joins only the runs of one machine, thread count and back end."""
    figure, title = (
        ("speedup", "Speedup over stock") if history["speedup"].count() else ("time_ms", "Time (ms)")
    )
    shown = history.drop_nulls(figure).with_columns(
        pl.col("created_at").dt.strftime("%Y-%m-%dT%H:%M:%SZ"),
        title=pl.col("implementation").map_elements(title_of, pl.String),
    )
    return Plot(_history_design(figure, title), shown, charts.implementation_palette(shown["implementation"]))


@design
def _history_design(figure: str, title: str) -> alt.TopLevelMixin:
    axis = alt.Axis(format="%Y-%m-%d %H:%M", tickCount=3)
    base = alt.Chart().encode(
        x=alt.X("created_at:T", title="Started (UTC)", scale=alt.Scale(type="utc", padding=20), axis=axis),
        color=charts.colored("implementation"),
    )
    facts = charts.tooltips(title="Implementation", run_id="Run", tags="Tags", backend="Back end")
    lines = base.mark_line(point=True).encode(
        y=alt.Y(f"{figure}:Q", title=title, scale=alt.Scale(zero=False)),
        detail=["machine_id:N", "threads:N", "backend:N"],
        tooltip=facts + charts.number_tooltips(**{figure: title}),
    )
    return alt.layer(lines, base.mark_rule().encode(y="speedup_low:Q", y2="speedup_high:Q"), height=340)
