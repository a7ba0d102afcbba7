"""Will it fit, how long will it take, and what will it cost?"""

from dataclasses import asdict, replace

import polars as pl
import streamlit as st

from perf import catalog
from perf.estimate import search, wording
from perf.estimate.answer import answer
from perf.estimate.estimator import estimate
from perf.estimate.question import LAYOUT_FLAGS
from perf.store import measurements
from perf.ui import comparisons, job, plan
from perf.ui.kit import report
from perf.ui.kit.data import snapshot
from perf.ui.kit.text import caution

TOKENS = 1e8
SHARDING = ("impl", "mfu", *LAYOUT_FLAGS)


def draw(linked: job.LinkedJob) -> None:
    question = replace(linked.question, tokens=linked.question.tokens or TOKENS)
    found = answer(question, measurements.of_model(snapshot(), question.job))
    if found.question.gpu.name != linked.hardware and not question.chooses:
        caution(f"No plan can be made for {linked.hardware}, so this one is for {found.question.gpu.name}.")
    # With several GPUs, the page and its links are about the best way.
    moved = found.ways[0].changes if question.chooses and found.ways else {}
    asked, linked = (
        linked,
        replace(
            linked, question=found.question, flags={**linked.flags, **moved, "gpu": found.question.gpu.name}
        ),
    )
    compared = linked.comparisons()
    report.answer(found.verdict)
    if moved:
        report.note(f"That is with these changes, the best way below: {'; '.join(found.ways[0].lines)}.")
    report.figures([plan.card(row) for row in found.rows])
    report.paragraph(" ".join(found.summary))
    if compared and (
        linked.baseline != "peft" or linked.ours not in [row.implementation for row in found.rows]
    ):
        report.paragraph(comparisons.sentence(compared[0]))
    job.draw_links(linked.query())
    rows = pl.DataFrame([asdict(row) | {"step_range_ms": None} for row in found.rows]).drop("step_range_ms")
    report.rows(rows.rename({"peak_mib": "planned_mib"}))
    comparisons.record(compared)

    others = tuple(catalog.gpus()[name] for name in job.POPULAR_GPUS if name != found.question.gpu.name)
    if ways := found.ways + ([] if question.chooses else search.ways(replace(question, gpus=others))):
        report.heading("The best ways to run it")
        plan.draw_ways(ways, asked)
        report.note(
            "Yours come first, by cost where you give prices, as in H100=2.5,L4=0.8, and else by time."
        )
    if found.changes:
        report.heading("If the job may change")
        plan.draw_ways(found.changes, linked)
    if compared:
        report.heading("Turn it on")
        is_adapter_only = compared[0]["estimate"].job.method.dropout == "adapter" and compared[0]["dropout"]
        report.command(wording.switch_line(bool(is_adapter_only)), language="python")

    report.heading("Where the memory goes")
    own = estimate(found.question.job, found.question.gpu)
    report.chart(plan.memory_chart(own), "Estimated memory per GPU, by part, against the capacity")
    report.table(plan.limits(found.fields()))
    report.note(comparisons.while_true(job.FORM.with_titles(" ".join(found.assumptions))))


report.title("Will it fit, and what will it cost?")
reading = job.read()
if not reading.given.keys() & {"tokens", "examples"}:
    reading = replace(reading, flags={**reading.flags, "tokens": TOKENS})
job.draw_form(reading, ("quantization", "seq_len", "tokens", "price"), elsewhere=SHARDING)
if reading.job:
    draw(reading.job)
is_spread = bool(reading.given.keys() & {"recipe", *SHARDING})
with st.expander("Another method, several GPUs, or a pretraining recipe", is_spread):
    job.FORM.draw_one("recipe", reading.given, {"recipe": None}, [*job.SETTINGS, "implementation"])
    job.FORM.draw(SHARDING, reading.given, reading.settled)
