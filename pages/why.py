"""Why is it faster?"""

from collections.abc import Callable
from dataclasses import replace

import polars as pl
import streamlit as st

from perf.estimate import wording
from perf.store import runs, traces
from perf.ui import comparisons, job, result, why
from perf.ui.kit import link, report
from perf.ui.kit.data import snapshot
from perf.ui.kit.text import described, refusal, title_of
from perf.workload.implementations import PARTS, WIDENED_NOTE
from perf.workload.setting import Row

SOURCES = {"run": "A stored run", "estimate": "An estimate for a GPU"}
PROFILED = (
    "The parts are operators' times from torch.profiler, in an untimed pass, and each bar is as long as the "
    "timed median. The rest is attention, the head, the loss and Python."
)
UNPROFILED = (
    "This run has no profile, so the bars have only its times. What a DoRA takes beyond LoRA is its norm, "
    "and the scaling by it."
)


def draw_breakdown(
    rows: dict[str, Row],
    compared: Row | None,
    between: Callable[[str, str], Row],
    *notes: str | None,
    planned: str = "",
) -> None:
    with answer:
        alone = "Fewer than two implementations have a time here, so nothing is compared."
        report.answer(f"{comparisons.sentence(compared)} {why.cause(rows, compared)}" if compared else alone)
        if planned:
            report.paragraph(planned)
    if rows:
        report.chart(why.parts_chart(rows), "Where each implementation's time goes")
        report.note(*notes)
    job.draw_links(link.subject())
    if compared and len(steps := why.steps(rows, compared, between)):
        report.heading("What each idea adds")
        report.table(steps, dict.fromkeys(("Speedup", "95% interval", "So far"), "{}"))
    sides = [compared["baseline"], compared["implementation"]] if compared else list(rows)
    if len(operators := why.operators([rows[name] for name in sides if name in rows])):
        report.heading("The costliest operators")
        report.table(operators, dict.fromkeys(operators.columns[2::2], "{:,.1f}"))


def explain_run(chosen: result.Result) -> None:
    first, rows = chosen.rows[0], why.timed(chosen.rows)
    pairs = runs.speedups(snapshot(), first["run_id"], first["workload_id"], first["gpu"])
    by_names = {(pair["baseline"], pair["implementation"]): pair for pair in pairs}
    draw_breakdown(
        rows,
        chosen.headline,
        lambda *names: by_names[names],
        f"{first['source'].capitalize()}: {described(first)}.",
        PROFILED if any(row["profile_ms"] for row in rows.values()) else UNPROFILED,
        WIDENED_NOTE if any("widened" in (row["backend"] or "") for row in rows.values()) else None,
    )
    report.rows(frame := chosen.with_speedups(why.frame_of(rows)) if rows else pl.DataFrame())
    if rows:
        draw_trace(first, has_operators=any(row["operators"] for row in rows.values()))
    if rows and frame["percent_of_matmul_rate"].count():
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


def explain_estimate(linked: job.LinkedJob, compared: Row) -> None:
    ideas = ["fused", "fused_reuse", *(["fused_adapter_dropout"] if compared["dropout"] else [])]
    every = linked.comparisons(list(dict.fromkeys([linked.baseline, *ideas, linked.ours, "lora"])))
    comparisons.record(every)
    estimates = [row["estimate"] for row in every]
    profiles = ({"profile_ms": each.profile_ms, "operators": each.operators()} for each in estimates)
    draw_breakdown(
        why.timed([{**row, **profile} for row, profile in zip(every, profiles, strict=True)]),
        compared,
        lambda before, after: replace(linked, baseline=before).comparisons([after])[0],
        f"Estimated, not measured: {described(compared)}.",
        "The rest is attention, the head, the loss, and waiting for the host.",
        wording.HOST_BOUND if compared["estimate"].host_bound else None,
        comparisons.error_of(compared),
        planned=linked.as_planned(),
    )
    report.heading("The GPU and the host")
    columns = {
        "Implementation": [title_of(each.job.implementation) for each in estimates],
        "On the GPU (ms)": [f"{each.device_ms:,.0f}" for each in estimates],
        "On the host (ms)": [f"{each.host_ms:,.0f}" for each in estimates],
        "Launches": [f"{each.launches:,.0f}" for each in estimates],
        "Memory (GiB)": [
            f"{each.needed_mib / 1024:,.1f}{'' if each.fits else ', too much'}" for each in estimates
        ],
    }
    report.table(pl.DataFrame(columns), dict.fromkeys(list(columns)[1:], "{}"))
    report.note("A step takes the longer of the GPU's time and the host's. This command gives the estimate:")
    report.command(compared["command"])


report.title("Why is it faster?")
answer = st.container()
options = result.run_options(timed=True)
is_estimate = not options or (job.is_named() and not link.values("run"))
if link.tabs("explain", "Explain", SOURCES, "estimate" if is_estimate else "run") == "run":
    if options:
        explain_run(result.choose(options))
    else:
        report.rows(pl.DataFrame())
        report.answer("No timed run matches this selection.")
elif not (reading := job.read()).job:
    refusal("This job cannot be estimated.", reading.problem)
elif cause := reading.job.why_no_estimate():
    report.answer(cause)
    job.draw_links(link.subject())
else:
    explain_estimate(reading.job, reading.job.comparisons()[0])
