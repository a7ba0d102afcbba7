"""Did it change?"""

from collections import Counter

import polars as pl
import streamlit as st

from perf.errors import InputError
from perf.estimate.wording import listed
from perf.store import changes
from perf.ui import compare, result
from perf.ui.kit import link, report
from perf.ui.kit.data import snapshot
from perf.ui.kit.text import title_of

report.title("Did it change?")
answer = st.container()
a = b = ""
try:
    a, b = compare.choose_runs()
    threshold = link.number("threshold", "The change to ignore", compare.percentage) or 0.0
    with st.container(horizontal=True, vertical_alignment="bottom"):
        absolute = link.tabs("judge", "What to judge", compare.JUDGING, "speedup") == "absolute"
        link.text_field("threshold", label="Ignore changes of up to (%)", placeholder="0", width=220)
    rows = changes.changes(snapshot(), a, b, threshold / 100, absolute)
except InputError as error:
    report.rows(pl.DataFrame())
    with answer:
        report.answer(f"{error} Choose two runs of one workload, or repeat a run.")
        compare.offer_predecessor(a, b)
else:
    compare.record(rows, a, b, threshold / 100)
    counts = Counter(row["verdict"] for row in rows if row["verdict"] != "stock")
    with answer:
        verdicts = listed(f"{count} {verdict}" for verdict, count in counts.most_common())
        report.answer(" ".join([f"From A to B: {verdicts}.", *changes.remarks(rows)]))
    compare.draw_table(rows, a, b)
    report.note(
        changes.SLOWDOWN,
        f"For unchanged, the whole interval is within {threshold or 100 * changes.NEGLIGIBLE:g}% of 1.",
    )

    report.heading("History and samples")
    shared = {row["workload_id"] for row in rows if not row["verdict"].startswith("only in")}
    in_b = snapshot().rows(changes.OF_RUN, run=b)
    workload = result.choose_workload([row for row in in_b if row["workload_id"] in shared])
    chosen = [row for row in rows if row["workload_id"] == workload]
    history = pl.DataFrame(changes.history(snapshot(), chosen, b))
    report.rows(history, downloaded=False)
    if len(history):
        report.chart(compare.history_chart(history), "This workload in every run")
    report.note(f"This workload on B's hardware, in {history['run_id'].n_unique()} runs.")
    series = [
        (f"{side.upper()}: {title_of(row['implementation'])}", side.upper(), row[f"samples_{side}_ms"])
        for row in chosen
        for side in "ab"
        if row[f"samples_{side}_ms"]
    ]
    if series:
        report.chart(result.samples_chart(series), "The raw samples of both runs")
    else:
        report.note("These runs have no raw samples.")

    report.heading("What differs")
    if differences := changes.environment_differences(snapshot(), a, b):
        compare.draw_differences(differences)
    else:
        report.note("Nothing that was recorded: the machine, versions and back ends are the same.")
