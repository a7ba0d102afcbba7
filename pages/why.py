"""Why is it faster?"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import polars as pl
import streamlit as st

from perf import catalog
from perf.errors import InputError
from perf.estimate import wording
from perf.estimate.estimator import Estimate
from perf.store import traces
from perf.ui import comparisons, job, result, why
from perf.ui.kit import link, report
from perf.ui.kit.text import described, refusal, title_of
from perf.workload.implementations import (
    LINEUPS,
    LORA,
    PAPERS_BASELINE,
    WIDENED_NOTE,
    implementation,
)
from perf.workload.setting import Row

SOURCES = {"run": "A stored run", "estimate": "An estimate for a GPU"}
# Stands in for a CPU where only FLOPs are counted: it has room for any job, and is slow, so skipping pays.
LIKE_A_CPU = replace(catalog.gpus()["H100"], memory_mib=2**20, peak_tflops={"bf16": 0.1, "fp32": 0.1})


def draw_steps(rows: dict[str, Row], compared: Row, steps: Sequence[why.Step]) -> None:
    ours, baseline = compared["implementation"], compared["baseline"]
    rivals = [name for name in LINEUPS[LORA][:2] if name in rows and name not in (ours, baseline)]
    frame = why.falling_frame(
        why.Step(title_of(baseline), why.WHOLE, rows[baseline]["time_ms"]),
        steps,
        title_of(ours),
        [why.Step(title_of(name), why.RIVAL, rows[name]["time_ms"]) for name in rivals],
    )
    report.chart(why.falling_chart(frame), "From stock PEFT to ours, a step for each idea")
    report.rows(frame.select(step="title", step_ms="time_ms"), digested=False)
    report.note(*(f"{idea.capitalize()}: {why.IDEAS[idea]}" for step in steps for idea in step.ideas))


def draw_useful_work(estimates: Sequence[Estimate], rows: dict[str, Row]) -> None:
    shares = {each.job.implementation: each.work_shares() for each in estimates}
    percents = {name: {part: 100 * share for part, share in own.items()} for name, own in shares.items()}
    report.heading("How much of the work is useful")
    report.chart(why.stacked_chart(percents, "Of its FLOPs (%)"), "Useful work, against the rest")
    lines = (
        {"implementation": name} | {f"{part} (%)": own[part] for part in own}
        for name, own in percents.items()
    )
    report.rows(pl.DataFrame(lines), digested=False)
    busy = {name: percent for name in shares if (percent := rows.get(name, {}).get("utilization_percent"))}
    report.note(
        "Counted from the job's shapes. Utilization cannot show this: a device that is always busy may be "
        "computing padding.",
        *(f"{title_of(name)} kept it {percent:.0f}% busy." for name, percent in busy.items()),
    )


def draw_parts(rows: dict[str, Row], compared: Row | None, note: str) -> None:
    if not (parts := {name: why.parts(row) for name, row in rows.items() if row["profile_ms"]}):
        return
    report.heading("Where the time goes")
    report.chart(why.stacked_chart(parts, "Time of one step (ms)"), "Where each implementation's time goes")
    report.rows(pl.DataFrame({"implementation": name, **own} for name, own in parts.items()), digested=False)
    report.note(note)
    sides = [compared["baseline"], compared["implementation"]] if compared else list(rows)
    if len(operators := why.operators([rows[name] for name in sides if name in rows])):
        report.heading("The costliest operators")
        report.table(operators, dict.fromkeys(operators.columns[2::2], "{:,.1f}"))


def estimates_of(compared: Row) -> list[Estimate]:
    """Of a stored comparison's two sides, where the arithmetic knows them."""
    flags, pasted = job.of_row(compared)
    baseline = PAPERS_BASELINE if compared["source"] == "published" else compared["baseline"]
    with suppress(InputError):
        linked = job.resolve(flags, pasted, compared["implementation"], baseline)
        cards = [LIKE_A_CPU] if linked.why_no_estimate() else []
        linked = replace(linked, flags={**flags, "gpu": LIKE_A_CPU.name}) if cards else linked
        names = [baseline, *([linked.ours] if linked.ours == compared["implementation"] else [])]
        return [row["estimate"] for row in linked.comparisons(names, cards)]
    return []


def explain_run(chosen: result.Result) -> None:
    first, rows, compared = chosen.rows[0], why.timed(chosen.rows), chosen.headline
    kept = ("run_id", "workload_id", "gpu", "implementation", "backend", "status", "time_ms")
    frame = pl.DataFrame(
        [{name: row[name] for name in (*kept, "utilization_percent")} for row in chosen.rows]
    )
    report.rows(chosen.with_speedups(frame))
    with answer:
        alone = "Fewer than two implementations have a time here, so nothing is compared."
        report.answer(comparisons.sentence(compared) if compared else alone)
    estimates = estimates_of(compared) if compared and compared["speedup"] else []
    if compared and compared["speedup"]:
        steps = why.measured_steps(rows, compared["baseline"], compared["implementation"])
        draw_steps(rows, compared, steps)
        is_on_its_gpu = len(estimates) == 2 and estimates[1].gpu.name == first["gpu"]
        is_coarse = any(step.kind == why.PARTLY_STOCK for step in steps) or len(steps) == 1
        if is_coarse and is_on_its_gpu and implementation(compared["implementation"]).own_backend:
            report.note("This run does not time each idea by itself. These steps are estimated for its job:")
            times = {each.job.implementation: {"time_ms": each.step_ms} for each in estimates}
            draw_steps(dict(times), compared, why.estimated_steps(estimates[1]))
    widened = any("widened" in (row["backend"] or "") for row in rows.values())
    report.note(f"{first['source'].capitalize()}: {described(first)}.", WIDENED_NOTE if widened else None)
    job.draw_links(link.subject())
    if estimates:
        draw_useful_work(estimates, rows)
    draw_parts(
        rows, compared, "From torch.profiler, in an untimed pass. The rest is attention, the loss and Python."
    )
    if trace := traces.kept().get(first["run_id"]):
        report.heading("The trace")
        report.note("Every operator on a time line. ui.perfetto.dev opens it.")
        st.download_button(
            "Download the trace", trace.read_bytes, trace.name, icon=":material/download:", on_click="ignore"
        )
    elif first["command"]:
        report.heading("The trace")
        report.note("This run kept no trace. Repeat it with this command, and this page has one:")
        report.command(f"{first['command']} --trace trace.json")


def explain_estimate(linked: job.LinkedJob, compared: Row) -> None:
    comparisons.record(every := linked.comparisons(linked.contenders))
    estimates = [row["estimate"] for row in every]
    profiles = ({"profile_ms": each.profile_ms, "operators": each.operators()} for each in estimates)
    rows = why.timed([{**row, **profile} for row, profile in zip(every, profiles, strict=True)])
    with answer:
        report.answer(comparisons.sentence(compared))
    if compared["speedup"] and compared["estimate"].job.contender.own_backend:
        draw_steps(rows, compared, why.estimated_steps(compared["estimate"]))
    report.note(
        f"Estimated, not measured: {described(compared)}.",
        wording.HOST_BOUND if compared["estimate"].host_bound else None,
        comparisons.error_of(compared),
    )
    job.draw_links(link.subject())
    draw_useful_work(estimates, rows)
    draw_parts(rows, compared, "The rest is attention, the head, the loss, and waiting for the host.")
    report.heading("The GPU and the host")
    columns = {
        "Implementation": [title_of(each.job.implementation) for each in estimates],
        "On the GPU (ms)": [f"{each.device_ms:,.0f}" for each in estimates],
        "On the host (ms)": [f"{each.host_ms:,.0f}" for each in estimates],
        "Launches": [f"{each.launches:,.0f}" for each in estimates],
    }
    report.table(pl.DataFrame(columns), dict.fromkeys(list(columns)[1:], "{}"))
    report.note("A step takes the longer of the GPU's time and the host's. This command gives the estimate:")
    report.command(compared["command"])


report.title("Why is it faster?")
answer = st.container()
options = result.run_options(timed=True)
is_estimate = not options or (not link.values("run") and job.is_named())
switches = st.container(horizontal=True)
with switches:
    explained = link.tabs("explain", "Explain", SOURCES, "estimate" if is_estimate else "run")
    if reading := job.read() if explained == "estimate" else None:
        job.draw_switches(reading.job.ours if reading.job else "")
if reading is None and options:
    explain_run(chosen := result.choose(options))
    if chosen.headline and implementation(ours := chosen.headline["implementation"]).own_backend:
        with switches:
            job.draw_switches(ours, stale=result.PARAMETERS)
elif reading is None:
    report.rows(pl.DataFrame())
    report.answer("No timed run matches this selection.")
elif not reading.job:
    refusal("This job cannot be estimated.", reading.problem)
elif cause := reading.job.why_no_estimate():
    report.answer(cause)
    job.draw_links(link.subject())
else:
    explain_estimate(reading.job, reading.job.comparisons()[0])
