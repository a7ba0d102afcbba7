"""Did it change?"""

from collections import Counter

import polars as pl
import streamlit as st

from perf.errors import InputError
from perf.store import changes
from perf.ui.kit import charts, filters, link, report
from perf.ui.kit.data import snapshot
from perf.ui.kit.text import listed
from perf.ui.views import runs, sample_charts, tables

NEWEST_REPEAT = f"""
    SELECT arg_max(run_id, created_at) AS run_id FROM results WHERE {filters.MATCH}
    GROUP BY workload_id, gpu, implementation HAVING count(*) > 1 ORDER BY max(created_at) DESC, run_id
    LIMIT 1"""
# The nearest earlier run of the same workload, on the same hardware if there is one.
PREDECESSOR = """
    SELECT a.run_id FROM results AS a JOIN (FROM results WHERE run_id = $run) AS b
    USING (workload_id, implementation)
    WHERE a.run_id != b.run_id
    ORDER BY a.gpu = b.gpu DESC, a.created_at < b.created_at DESC, a.created_at DESC, a.run_id LIMIT 1"""


def suggested(name: str, sql: str, **parameters: object) -> list[str]:
    return link.values(name)[-1:] or [row["run_id"] for row in snapshot().rows(sql, **parameters)]


report.title("Did it change?")
answer = st.container()
later = suggested("after", NEWEST_REPEAT, **filters.chosen())
earlier = suggested("before", PREDECESSOR, run=next(iter(later), ""))
options = runs.options([*earlier, *later])
left, right, narrow = st.columns([5, 5, 2])
threshold = max(0.0, link.number("threshold", float) or 0.0)
narrow.number_input("Ignore up to (%)", min_value=0.0, step=1.0, **link.bound("threshold", threshold))

try:
    if len(options) < 2:
        raise InputError("Fewer than two runs match these filters.")
    with left:
        a = link.select("before", "Run A", options, [*filter(options.get, earlier), list(options)[1]][0])
    with right:
        b = link.select("after", "Run B", options, next(filter(options.get, later), None))
    rows = changes.changes(snapshot(), a, b, threshold / 100)
except InputError as error:
    report.rows(pl.DataFrame())
    with answer:
        report.answer(f"{error} Repeat a run to compare it with itself.")
else:
    frame = pl.DataFrame(rows, infer_schema_length=None).with_columns(run_a=pl.lit(a), run_b=pl.lit(b))
    report.rows(frame)
    report.rows(frame.select("time_a_ms", "time_b_ms"), downloaded=False)
    counts = Counter(row["verdict"] for row in rows)
    differences = changes.environment_differences(snapshot(), a, b)
    with answer:
        verdicts = listed(f"{count} {verdict}" for verdict, count in counts.most_common())
        report.answer(f"From A to B: {verdicts}. {changes.drift(rows, differences) or ''}".strip())

    if timed := [row for row in rows if row["time_ratio"]][: charts.MAX_BARS]:
        report.chart(sample_charts.ratio_chart(timed), "B's time over A's, by implementation")
    table = frame.select(
        pl.col("workload", "implementation", "verdict").name.map(str.capitalize),
        pl.col("time_ratio").alias("B over A"),
        pl.Series(
            "95% interval", [tables.interval(r["ratio_low"], r["ratio_high"]) for r in rows], pl.String
        ),
        *(pl.col(f"time_{side}_ms").alias(f"{side.upper()} (ms)") for side in "ab"),
    )
    opened = frame.select(
        "workload_id", run_id=pl.when(pl.col("status_b").is_null()).then("run_a").otherwise("run_b")
    )
    report.table(table, {"B over A": "%.3f", "A (ms)": "%,.2f", "B (ms)": "%,.2f"}, of=opened)
    report.note(
        "A verdict needs the whole interval on one side of 1. The interval covers the noise within each "
        "run; a machine that was busier during one of them also counts as a change, and then peft moves too."
    )

    report.heading("What differs")
    if differences:
        report.table(pl.DataFrame(differences).rename(str.capitalize))
    else:
        report.note("Nothing that was recorded: the machine, versions and back ends are the same.")

    report.heading("Samples and history")
    shared = changes.shared_workloads(rows)
    in_b = snapshot().rows(changes.OF_RUN, run=b)
    workload = runs.choose_workload([row for row in in_b if row["workload_id"] in shared])
    series = [
        (f"{row['implementation']}, {side.upper()}", side.upper(), row[f"samples_{side}_ms"])
        for row in rows
        for side in "ab"
        if row["workload_id"] == workload and row[f"samples_{side}_ms"]
    ]
    history = pl.DataFrame(snapshot().query(changes.HISTORY, {"workloads": [workload], "run": b}))
    report.rows(history, downloaded=False)
    left, right = st.columns(2, gap="large")
    with left:
        if series:
            report.chart(sample_charts.samples_chart(series), "The raw samples of both runs")
        else:
            report.note("These runs have no raw samples.")
    with right:
        if len(history):
            report.chart(sample_charts.history_chart(history), "This workload's time in every run")
        report.note(f"This workload on B's hardware, in {history['run_id'].n_unique()} runs.")
