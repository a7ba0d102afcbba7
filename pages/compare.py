"""Did it change?"""

from collections import Counter

import polars as pl
import streamlit as st

from perf.errors import InputError
from perf.estimate.wording import listed
from perf.store import changes
from perf.ui import compare, result
from perf.ui.kit import charts, link, report
from perf.ui.kit.data import snapshot
from perf.ui.kit.text import title_of

report.title("Did it change?")
answer = st.container()
a = b = ""
try:
    a, b = compare.choose_runs()
    threshold = link.number("threshold", "The change to ignore", compare.percentage) or 0.0
    link.text_field("threshold", label="Ignore changes of up to (%)", placeholder="0", width=220)
    rows = changes.changes(snapshot(), a, b, threshold / 100)
except InputError as error:
    report.rows(pl.DataFrame())
    with answer:
        report.answer(f"{error} Choose two runs of one workload, or repeat a run.")
        compare.offer_predecessor(a, b)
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
        report.chart(compare.ratio_chart(timed), "B's time over A's, by implementation")
    compare.draw_table(rows, frame)
    report.note(
        "A verdict needs the whole interval on one side of 1. The interval covers the noise within each "
        "run; a machine that was busier during one of them also counts as a change, and then "
        "PEFT's own DoRA moves too."
    )

    report.heading("What differs")
    if differences:
        compare.draw_differences(differences)
    else:
        report.note("Nothing that was recorded: the machine, versions and back ends are the same.")

    report.heading("Samples and history")
    shared = changes.shared_workloads(rows)
    in_b = snapshot().rows(changes.OF_RUN, run=b)
    workload = result.choose_workload([row for row in in_b if row["workload_id"] in shared])
    series = [
        (f"{side.upper()}: {title_of(row['implementation'])}", side.upper(), row[f"samples_{side}_ms"])
        for row in rows
        for side in "ab"
        if row["workload_id"] == workload and row[f"samples_{side}_ms"]
    ]
    history = pl.DataFrame(snapshot().query(changes.HISTORY, {"workloads": [workload], "run": b}))
    report.rows(history, downloaded=False)
    left, right = st.columns(2, gap="large")
    with left:
        if series:
            report.chart(result.samples_chart(series), "The raw samples of both runs")
        else:
            report.note("These runs have no raw samples.")
    with right:
        if len(history):
            report.chart(compare.history_chart(history), "This workload's time in every run")
        report.note(f"This workload on B's hardware, in {history['run_id'].n_unique()} runs.")
