"""What exactly was measured?"""

from datetime import datetime

import polars as pl
import streamlit as st

from perf.formats import readable
from perf.store import runs as stored_runs
from perf.store.changes import OF_RUN
from perf.store.schema import ENVIRONMENT, WORKLOAD
from perf.ui.kit import filters, link, report
from perf.ui.kit.data import snapshot
from perf.ui.kit.text import PHASE_TITLES, described, interval, title_of
from perf.ui.views import runs, sample_charts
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
    "Speedup over PEFT": "over_peft",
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
    "Speedup over PEFT": "{:.2f}×",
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
if not (options := runs.options()):
    report.rows(pl.DataFrame())
    with answer:
        report.answer("No stored run matches this selection.")
    link.page_link(link.SPEEDUP_PAGE, "See its estimates, or how to measure it", "bar_chart", job="typical")
else:
    run = link.select("run", "Run", options, resets=["workload", "hardware"])
    stored = snapshot().query(OF_RUN, {"run": run})
    rows = runs.choose_result(stored.to_pylist(maps_as_pydicts="lossy"))
    first = rows[0]
    frame = pl.DataFrame(stored).filter(
        pl.col("gpu").eq_missing(first["gpu"]), workload_id=first["workload_id"]
    )
    report.rows(frame)
    with answer:
        own = first["source"] == "measured" and not first["shipped"]
        origin = "Your own measurement" if own else ORIGINS.get(first["source"], first["source"])
        report.answer(f"{origin}: {described(first)}.")
    if not filters.passes(first):
        st.info("The link names this result, which is outside the filters.", icon=":material/filter_alt_off:")

    if frame["samples_ms"].list.len().sum():
        series = [(title_of(row["implementation"]), "", row["samples_ms"]) for row in rows]
        report.chart(sample_charts.samples_chart(series), "Each implementation's raw samples")
    else:
        report.note("This result has no raw samples.")
    intervals = {
        pair["implementation"]: interval(pair["speedup_low"], pair["speedup_high"])
        for pair in stored_runs.speedups(snapshot(), run, first["workload_id"], first["gpu"])
        if pair["baseline"] == "peft"
    }
    shown = frame.with_columns(
        over_peft=pl.col("time_ms").filter(implementation="peft").first() / pl.col("time_ms"),
        interval=pl.Series([intervals.get(name) for name in frame["implementation"]], dtype=pl.String),
    )
    report.table(
        shown.select(**{name: column for name, column in OUTCOME.items() if shown[column].count()}), FORMATS
    )
    report.note(
        "The correctness check: errors are relative, against DoRA's definition in higher precision. An "
        "implementation is timed only if they are within twice stock PEFT's, or near the dtype's rounding."
        if frame["output_error"].count()
        else "This result has no correctness check."
    )

    if sum(row["status"] == "ok" for row in rows) > 1:
        picked = {"run": run, "workload": first["workload_id"], "hardware": first["gpu"]}
        link.page_link(
            link.WHY_PAGE, "Why the times differ", "query_stats", explain=None, estimate=None, **picked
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
        report.note("It was not made by dorabench run, so no command reproduces it.")

    left, right = st.columns(2, gap="large")
    with left:
        draw_facts("Workload", {name: first[name] for name in WORKLOAD})
    with right:
        environment = {name: first[name] for name in ("created_at", *ENVIRONMENT) if name != "tags"}
        draw_facts("Environment and tags", environment | (first["tags"] or {}))
