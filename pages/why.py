"""Why is it faster?"""

from collections.abc import Sequence

import polars as pl
import streamlit as st

from perf.estimate import wording
from perf.store import estimated, traces
from perf.store import runs as stored_runs
from perf.ui.kit import filters, link, report
from perf.ui.kit.data import snapshot
from perf.ui.kit.text import described
from perf.ui.views import explanation, panels, runs
from perf.workload.implementations import PARTS
from perf.workload.setting import Row

SUBJECTS = {"run": "A stored run", "estimate": "An estimate for a GPU"}
PROFILED = (
    "The parts are operators' times from torch.profiler, in an untimed pass, and each bar is as long as the "
    "timed median. The rest is attention, the head, the loss and Python."
)
UNPROFILED = (
    "This run has no profile, so the bars have only its times. What a DoRA takes beyond LoRA is its norm, "
    "and the scaling by it."
)


def draw_steps_and_operators(rows: Sequence[Row], speedups: Sequence[Row], operators: Sequence[Row]) -> None:
    if len(steps := explanation.steps(rows, speedups)):
        report.heading("What each idea adds")
        figure = "{:.2f}×" if speedups else "≈{:.1f}×"
        report.table(steps, {"Speedup": figure, "95% interval": "{}", "So far": figure})
    if operators:
        report.heading("The costliest operators")
        table = explanation.operators(explanation.ends(rows) or (rows[0], rows[0]), operators)
        report.table(
            table, {name: "{:,.1f}" if name.endswith("(ms)") else "{:,}" for name in table.columns[2:]}
        )


def explain_run(options: dict[str, str]) -> None:
    best = stored_runs.most_telling(snapshot(), filters.chosen(), list(options), list(explanation.STEPS))
    run = link.select("run", "Run", options, best, resets=["workload", "hardware"])
    result = runs.choose_result(stored_runs.with_rates(snapshot(), run))
    first, rows = result[0], explanation.in_order(result)
    frame = explanation.frame_of(rows)
    report.rows(frame)
    with answer:
        report.answer(
            explanation.sentence(rows, estimated=False) if rows else "Nothing in this result has a time."
        )
    picked = {"run": run, "workload": first["workload_id"], "hardware": first["gpu"]}
    if rows:
        report.chart(explanation.parts_chart(rows), "Where each implementation's time goes")
        report.note(
            f"{first['source'].capitalize()}: {described(first)}.",
            PROFILED if any(row["profile_ms"] for row in rows) else UNPROFILED,
            *[panels.WIDENED] * any("widened" in (row["backend"] or "") for row in rows),
        )
    link.page_link(link.RESULT_PAGE, "Open this run's result", "description", **picked)
    if not rows:
        return

    operators = [
        entry | {"implementation": row["implementation"]} for row in rows for entry in row["operators"] or ()
    ]
    draw_steps_and_operators(
        rows, stored_runs.speedups(snapshot(), run, first["workload_id"], first["gpu"]), operators
    )
    if operators:
        report.note("Each operator's own time in the profile. A blank is not among that side's 20 costliest.")
    draw_trace(first, has_operators=bool(operators))
    if frame["percent_of_matmul_rate"].count():
        draw_limit(frame)


def draw_trace(row: Row, has_operators: bool) -> None:
    if trace := traces.kept().get(row["run_id"]):
        report.heading("The trace")
        report.note(
            "Every operator on a time line, with a span for each layer and norm. ui.perfetto.dev opens it."
        )
        st.download_button(
            "Download the trace", trace.read_bytes, trace.name, icon=":material/download:", on_click="ignore"
        )
    elif row["command"]:
        report.heading("The trace" if has_operators else "Its operators and trace")
        lacking = "trace" if has_operators else "trace and no list of operators"
        report.note(f"This run kept no {lacking}. Repeat it with this command, and this page has both:")
        report.command(f"{row['command']} --trace trace.json")


def draw_limit(frame: pl.DataFrame) -> None:
    report.heading("How far from the machine's limit")
    report.chart(explanation.rate_chart(frame), "Useful FLOP/s beside utilization")
    figures = {
        "Useful GFLOP/s": 1000 * pl.col("tflops_per_gpu").cast(pl.Float64),
        "Matrix products (GFLOP/s)": 1000 * pl.col("matmul_tflops").cast(pl.Float64),
        "Of that (%)": pl.col("percent_of_matmul_rate"),
        "Utilization (%)": pl.col("utilization_percent"),
        **{f"{part.capitalize()} (ms)": pl.col(part) for part in PARTS},
    }
    report.table(frame.select(Implementation="implementation", **figures), dict.fromkeys(figures, "{:,.1f}"))
    report.note(
        "Useful FLOPs are those that LoRA's mathematics needs: the norm and recomputation do not count. The "
        "matrix-product rate is this machine's best on large square matrices, measured in the same run. "
        "Utilization only says that the device was busy, so a slow implementation also shows 100%. It is "
        "from NVML, or psutil on a CPU, and blank where the run was too short to tell."
    )


def explain_estimate(options: dict[str, str]) -> None:
    workload, _, gpu = link.select("estimate", "Estimate", options).partition("@")
    rows = explanation.in_order(estimated.of_job(snapshot(), workload, gpu))
    figures = {
        "Time (ms)": "time_ms",
        "On the GPU (ms)": "device_ms",
        "On the host (ms)": "host_ms",
        "Operations": "operations",
        "Peak (MiB)": "peak_mib",
    }
    frame = pl.DataFrame([{**row, **explanation.parts(row)} for row in rows])
    estimates = pl.col(*figures.values(), *PARTS).name.prefix("estimated_")
    report.rows(frame.select("workload_id", "model", "gpu", "implementation", "fits", estimates))
    with answer:
        report.answer(explanation.sentence(rows, estimated=True))
    if too_large := [row["implementation"] for row in rows if not row["fits"]]:
        st.info(
            f"By this estimate, the GPU's memory is too small for: {', '.join(too_large)}.",
            icon=":material/memory:",
        )

    report.chart(explanation.parts_chart(rows), "Where each implementation's time is estimated to go")
    report.note(
        f"Estimated, not measured: {described(rows[0])}.",
        rows[0]["basis"],
        wording.checked_error(rows[0]),
        "An iteration takes the longer of the GPU's time and the host's. The rest is attention, the head, "
        "the loss, and waiting for the host.",
    )
    report.table(frame.select(Implementation="implementation", **figures), dict.fromkeys(figures, "{:,.0f}"))
    if measured := next((row["measured_run_id"] for row in rows if row["measured_run_id"]), None):
        link.page_link(
            link.RESULT_PAGE,
            "Open what was measured on this GPU",
            "description",
            run=measured,
            workload=workload,
            hardware=gpu,
        )
    draw_steps_and_operators(rows, (), estimated.operators(snapshot(), workload, gpu))


report.title("Why is it faster?")
answer = st.container()
listed = {"run": runs.options(timed=True), "estimate": runs.estimate_options()}
of_estimates = link.values("estimate") or not listed["run"]
subject = link.tabs("explain", "Explain", SUBJECTS, "estimate" if of_estimates else "run")
if not listed[subject]:
    report.rows(pl.DataFrame())
    with answer:
        report.answer(f"No {'timed run' if subject == 'run' else 'estimate'} matches this selection.")
    link.page_link(link.SPEEDUP_PAGE, "See how to get one", "bar_chart", job="typical")
elif subject == "run":
    explain_run(listed["run"])
else:
    explain_estimate(listed["estimate"])
