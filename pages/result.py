"""What exactly was measured?"""

from datetime import datetime

import polars as pl
import streamlit as st

from perf.formats import readable
from perf.store.changes import OF_RUN
from perf.store.schema import ENVIRONMENT, WORKLOAD
from perf.ui import comparisons, job, result
from perf.ui.kit import filters, link, report
from perf.ui.kit.data import snapshot
from perf.ui.kit.text import PHASE_TITLES, described, title_of
from perf.workload.settings import WORKLOAD_SETTINGS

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
TITLES = {
    **{setting.column: setting.title for setting in WORKLOAD_SETTINGS.values()},
    "num_gpus": "GPUs",
    "global_batch": "Sequences in an iteration",
    "created_at": "Started (UTC)",
    "gpu": "Hardware",
    "machine_id": "Machine",
    "device_name": "Device",
    **{name: name.capitalize() for name in ("driver", "threads", "allocator")},
    **{f"{name.lower()}_version": name for name in ("Python", "Triton", "PEFT", "transformers", "dorabench")},
    "torch_version": "PyTorch",
}


def in_words(name: str, value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, datetime):
        return value.isoformat(" ", "seconds")
    return (
        f"{PHASE_TITLES[value]} ({value})" if name == "phase" and value in PHASE_TITLES else readable(value)
    )


def draw_facts(heading: str, facts: dict[str, object]) -> None:
    report.heading(heading)
    known = {
        TITLES.get(name, name): in_words(name, value) for name, value in facts.items() if value is not None
    }
    report.table(pl.DataFrame({"Setting": list(known), "Value": list(known.values())}))


report.title("What exactly was measured?")
answer = st.container()
if not (options := result.run_options()):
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
        report.note(f"{origin}: {described(first)}.")
    if not filters.passes(first, filters.chosen()):
        st.info("The link names this result, which is outside the filters.", icon=":material/filter_alt_off:")

    if frame["samples_ms"].list.len().sum():
        series = [(title_of(row["implementation"]), "", row["samples_ms"]) for row in rows]
        report.chart(result.samples_chart(series), "Each implementation's raw samples")
    else:
        report.note("This result has no raw samples.")
    report.table(
        frame.select(**{name: column for name, column in OUTCOME.items() if frame[column].count()}), FORMATS
    )
    report.note(
        f"Speedups are over {comparisons.titles(chosen.headline)[1]}." if chosen.headline else None,
        "The correctness check: errors are relative, against DoRA's definition in higher precision. An "
        "implementation is timed only if they are within twice stock PEFT's, or near the dtype's rounding."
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
        draw_facts("Environment and tags", environment | (first["tags"] or {}))
