"""Why is it faster?"""

import polars as pl
import streamlit as st

from perf.spec.implementations import PARTS
from perf.spec.workload import describe
from perf.ui.kit import filters, link, report
from perf.ui.kit.data import snapshot
from perf.ui.views import explanation, panels, runs

# The newest of the runs that show the most steps, with micro-batches for the last step to matter.
BEST_EXAMPLE = f"""
    SELECT run_id FROM results
    WHERE matmul_tflops IS NOT NULL AND implementation IN $steps AND run_id IN $listed AND {filters.MATCH}
    GROUP BY run_id ORDER BY count(*) DESC, max(grad_accum) > 1 DESC, max(created_at) DESC LIMIT 1"""

report.title("Why is it faster?")
answer = st.container()
options = runs.options(timed=True)
rows = []
if options:
    best = snapshot().rows(
        BEST_EXAMPLE, steps=list(explanation.STEPS), listed=list(options), **filters.chosen()
    )
    run = link.select("run", "Run", options, best[0]["run_id"] if best else None, resets=["workload"])
    stored = snapshot().rows("FROM throughput WHERE run_id = $run ORDER BY model, workload_id", run=run)
    workload = runs.choose_workload(stored)
    rows = explanation.in_order([row for row in stored if row["workload_id"] == workload])

frame = explanation.frame_of(rows)
report.rows(frame)
with answer:
    report.answer(explanation.sentence(rows) if rows else "No timed, measured run matches this selection.")
if not any(row["profile_ms"] for row in rows):
    st.page_link(link.RUN_PAGE, label="Every new run is profiled: start one", icon=":material/play_circle:")
else:
    report.chart(explanation.parts_chart(frame), "Where each implementation's time goes")
    report.note(
        f"{describe(rows[0])}. The parts are operators' times from torch.profiler, in an untimed pass, and "
        "each bar is as long as the timed median. The rest is attention, the head, the loss and Python."
    )
if any("widened" in (row["backend"] or "") for row in rows):
    report.note(panels.WIDENED.removeprefix("Pale bars: ").capitalize())

if rows:
    sql = "FROM speedups WHERE run_id = $run AND workload_id = $workload"
    steps = explanation.steps(rows, snapshot().rows(sql, run=run, workload=workload))
    if len(steps):
        report.heading("What each idea adds")
        report.table(steps, {name: "%.2f×" for name in steps.columns if steps[name].dtype.is_float()})

    report.heading("How far from the machine's limit")
    if frame["percent_of_matmul_rate"].count():
        report.chart(explanation.rate_chart(frame), "Useful FLOP/s beside utilization")
    figures = {
        "Useful GFLOP/s": 1000 * pl.col("tflops_per_gpu").cast(pl.Float64),
        "Matrix products (GFLOP/s)": 1000 * pl.col("matmul_tflops").cast(pl.Float64),
        "Of that (%)": pl.col("percent_of_matmul_rate"),
        "Utilization (%)": pl.col("utilization_percent"),
        **{f"{part.capitalize()} (ms)": pl.col(part) for part in PARTS},
    }
    table = frame.select(Implementation="implementation", **figures)
    report.table(table, dict.fromkeys(figures, "%,.1f"), of=frame)
    report.note(
        "Useful FLOPs are those that LoRA's mathematics needs: the norm and recomputation do not count. The "
        "matrix-product rate is this machine's best on large square matrices, measured in the same run. "
        "Utilization only says that the device was busy, so a slow implementation also shows 100%. It is "
        "from NVML, or psutil on a CPU, and blank where the run was too short to tell."
    )
