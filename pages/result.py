"""What exactly was measured?"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

import polars as pl
import streamlit as st

from perf.estimate import wording
from perf.formats import readable
from perf.store.changes import OF_RUN
from perf.store.schema import ENVIRONMENT, WORKLOAD
from perf.ui import comparisons, job, result
from perf.ui.kit import filters, link, report
from perf.ui.kit.data import snapshot
from perf.ui.kit.text import PHASE_TITLES, column_title, described, title_of
from perf.workload.implementations import implementation
from perf.workload.setting import Row

ORIGINS = {
    "measured": "Measured by dorabench",
    "published": "Published by others, not measured here",
    "imported": "Imported, not measured here",
}
BUDGET = 1e8  # tokens
OUTCOME = {
    "Implementation": "implementation",
    "Back end": "backend",
    "Status": "status",
    "Time (ms)": "time_ms",
    "Speedup": "speedup",
    "95% interval": "interval",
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
    **dict.fromkeys(("Time (ms)", "Standard deviation"), "{:,.2f}"),
    **dict.fromkeys(("Peak (MiB)", "Tokens/s per GPU"), "{:,.0f}"),
    **dict.fromkeys(("Output error", "Gradient error"), "{:.1e}"),
    "Speedup": "{:.2f}×",
    "95% interval": "{}",
}


def in_words(name: str, value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, datetime):
        return value.isoformat(" ", "seconds")
    return PHASE_TITLES.get(str(value), str(value)) if name == "phase" else readable(value)


def relative(error: float) -> str:
    return f"{error:.1%}" if error >= 0.001 else f"{error:.0e}"


def verdict(compared: Row, rows: Sequence[Row]) -> list[report.Figure]:
    """What someone who was sent this page asks first."""
    kind, tags, baseline = compared["origin"], compared["tags"] or {}, comparisons.titles(compared)[1]
    interval = f"95% interval {compared['interval'] or 'unknown'}, from {compared['n'] or 'no'} samples."
    meaning = f"the speed of {baseline}"
    if tuned_ms := compared["tuned_time_ms"]:
        meaning += f", and {tuned_ms / compared['time_ms']:.2f}× that of tuned LoRA"
    found = [report.Figure(comparisons.figure(compared), meaning, interval, kind)]
    if (error := compared["gradient_error"]) is not None:
        against = "stock PEFT's, with dropout off" if "from" in tags else "a reference in higher precision"
        masks = "Dropout draws other masks than PEFT's, so losses differ by noise."
        if not compared["dropout"] or implementation(compared["implementation"]).options.dropout == "peft":
            masks = "A seed gives PEFT's own losses."
        meaning = f"its gradients agree with {against}."
        for row in rows:
            if row["implementation"] == compared["baseline"] and row["gradient_error"]:
                meaning += f" The baseline's are within {relative(row['gradient_error'])}."
        found.append(report.Figure(f"Within {relative(error)}", meaning, masks, kind))
    saved_ms = compared["baseline_time_ms"] - compared["time_ms"]
    if micro_batches := tags.get("micro_batches", "").isdecimal() and int(tags["micro_batches"]):
        steps, over = micro_batches / compared["grad_accum"], "over this training"
    elif rate := compared["tokens_per_s_per_gpu"]:
        steps, over = 1000 * BUDGET / rate / compared["time_ms"], f"in {wording.count(BUDGET)} tokens"
    else:
        return found
    saved = f"{'saved' if saved_ms > 0 else 'lost'} {over}"
    basis = "Scaled up from the timed steps."
    return [*found, report.Figure(wording.duration(abs(saved_ms) * steps / 1000), saved, basis, kind)]


def what_ran(row: Row) -> str:
    if report_of_it := (row["tags"] or {}).get("ran"):
        return str(report_of_it)
    if "peft" in (backend := row["backend"] or "unknown").split("+"):
        return "Not every layer ran fused: some fell back to PEFT's own forward."
    return f"Every adapted layer ran fused, on the {backend} back end."


def draw_facts(heading: str, facts: dict[str, object]) -> None:
    report.heading(heading)
    known = [
        (column_title(name), in_words(name, value)) for name, value in facts.items() if value is not None
    ]
    report.table(pl.DataFrame(known, ["Setting", "Value"], orient="row"))


report.title("What exactly was measured?")
answer = st.container()
if job.is_named() and not link.values("run"):
    job.read()
    report.rows(pl.DataFrame())
    report.answer("This job is an estimate, and has no result. Measure it, or open a stored result.")
    job.draw_links(link.subject())
    link.page_link("pages/result.py", "Stored results", "description")
elif not (options := result.run_options()):
    report.rows(pl.DataFrame())
    report.answer("No stored run matches this selection.")
    link.page_link("pages/size.py", "See its estimate", "tune")
else:
    chosen = result.choose(options)
    rows, first = chosen.rows, chosen.rows[0]
    run = first["run_id"]
    frame = pl.DataFrame(snapshot().query(OF_RUN, {"run": run}))
    frame = frame.filter(pl.col("gpu").eq_missing(first["gpu"]), workload_id=first["workload_id"])
    report.rows(frame := chosen.with_speedups(frame))
    with answer:
        if chosen.headline:
            report.answer(comparisons.sentence(chosen.headline))
        own = first["source"] == "measured" and not first["shipped"]
        origin = "Your own measurement" if own else ORIGINS.get(first["source"], first["source"])
        if (ours := chosen.headline) and ours["speedup"]:
            report.figures(verdict(ours, rows))
            if (contender := implementation(ours["implementation"])).own_backend and contender.fused:
                report.note(what_ran(ours))
                line = wording.switch_line(replace(contender.options, skip_padding=True))
                report.command(line, language="python")
        report.note(f"{origin}: {described(first)}.")
    if not filters.passes(first, filters.chosen()):
        st.info("The link names this result, which is outside the filters.", icon=":material/filter_alt_off:")

    if frame["samples_ms"].list.len().sum():
        series = [(title_of(row["implementation"]), "", row["samples_ms"]) for row in rows]
        report.chart(result.samples_chart(series), "Each implementation's raw samples")
    else:
        report.note("This result has no raw samples.")
    frame = frame.with_columns(pl.col("implementation").map_elements(title_of, pl.String))
    report.table(
        frame.select(**{name: column for name, column in OUTCOME.items() if frame[column].count()}), FORMATS
    )
    report.note(
        f"Speedups are over {comparisons.titles(chosen.headline)[1]}." if chosen.headline else None,
        "Errors are relative. An implementation is timed only if they are within twice stock PEFT's, "
        "or near the dtype's rounding."
        if frame["output_error"].count()
        else "This result has no correctness check.",
    )
    job.draw_links(chosen.query)

    report.heading("Where it comes from")
    cited = first["citation"] or (
        f"dorabench {first['dorabench_version'] or ''}, run {run}"
        if first["command"]
        else (first["tags"] or {}).get("file", run)
    )
    report.note(f"Cite: {cited}.", first["import_id"] and f"Import {first['import_id']}.")
    if first["command"]:
        report.command(first["command"])
    else:
        report.note("It was not made by dorabench run, so no command reproduces it.")

    left, right = st.columns(2, gap="large")
    with left:
        draw_facts("Workload", {name: first[name] for name in WORKLOAD})
    with right:
        environment = {name: first[name] for name in ("created_at", *ENVIRONMENT) if name != "tags"}
        draw_facts(
            "Environment and tags",
            environment
            | {f"tag {name}": text for name, text in (first["tags"] or {}).items() if name != "ran"},
        )
