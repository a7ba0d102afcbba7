"""What exactly was measured?"""

import polars as pl
import streamlit as st

from perf.formats import readable
from perf.spec.workload import describe
from perf.store.changes import OF_RUN
from perf.store.schema import ENVIRONMENT, WORKLOAD
from perf.ui.kit import link, report
from perf.ui.kit.data import snapshot
from perf.ui.views import runs, sample_charts

ORIGINS = {
    "measured": "Measured by dorabench",
    "published": "Published by others, not measured here",
    "imported": "Imported, not measured here",
}
OUTCOME = {
    "Implementation": "implementation",
    "Back end": "backend",
    "Status": "status",
    "Time (ms)": "time_ms",
    "Standard deviation": "std_ms",
    "Samples": "n",
    "Peak (MiB)": "peak_mib",
    "Output error": "output_error",
    "Gradient error": "gradient_error",
    "Tokens/s per GPU": "tokens_per_s_per_gpu",
    "Reported TFLOP/s per GPU": "reported_tflops_per_gpu",
    "Note": "message",
}
FORMATS = {
    **dict.fromkeys(("Time (ms)", "Standard deviation"), "%,.2f"),
    **dict.fromkeys(("Peak (MiB)", "Tokens/s per GPU"), "%,.0f"),
    **dict.fromkeys(("Output error", "Gradient error"), "%.1e"),
}


def draw_facts(heading: str, facts: dict[str, object]) -> None:
    report.heading(heading)
    known = {name: readable(value) for name, value in facts.items() if value is not None}
    report.table(pl.DataFrame({"Setting": list(known), "Value": list(known.values())}))


report.title("What exactly was measured?")
answer = st.container()
if not (options := runs.options(link.values("run"))):
    report.rows(pl.DataFrame())
    with answer:
        report.answer("No stored run matches this selection.")
else:
    run = link.select("run", "Run", options, resets=["workload"])
    stored = snapshot().query(OF_RUN, {"run": run})
    in_run = stored.to_pylist(maps_as_pydicts="lossy")
    workload = runs.choose_workload(in_run)
    rows = [row for row in in_run if row["workload_id"] == workload]
    frame, first = pl.DataFrame(stored).filter(workload_id=workload), rows[0]
    report.rows(frame)
    with answer:
        report.answer(f"{ORIGINS.get(first['source'], first['source'])}: {describe(first)}.")

    if frame["samples_ms"].list.len().sum():
        series = [(row["implementation"], "", row["samples_ms"]) for row in rows]
        report.chart(sample_charts.samples_chart(series), "Each implementation's raw samples")
    else:
        report.note("This result has no raw samples.")
    report.table(
        frame.select(**{name: column for name, column in OUTCOME.items() if frame[column].count()}), FORMATS
    )
    report.note(
        "The correctness check: errors are relative, against DoRA's definition in higher precision. An "
        "implementation is timed only if they are within twice stock PEFT's, or near the dtype's rounding."
        if frame["output_error"].count()
        else "This result has no correctness check."
    )

    report.heading("Where it comes from")
    cited = first["citation"] or (
        f"dorabench {first['dorabench_version'] or ''}, run {run}"
        if first["command"]
        else (first["tags"] or {}).get("file", run)
    )
    report.note(f"Cite: {cited}.", *([f"Import {first['import_id']}."] if first["import_id"] else []))
    if first["command"]:
        report.command(first["command"])
    else:
        report.note("It was not run by dorabench, so no command reproduces it.")

    left, right = st.columns(2, gap="large")
    with left:
        draw_facts("Workload", {name: first[name] for name in WORKLOAD})
    with right:
        environment = {name: first[name] for name in ("created_at", *ENVIRONMENT) if name != "tags"}
        draw_facts("Environment and tags", environment | (first["tags"] or {}))
