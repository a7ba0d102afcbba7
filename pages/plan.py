"""Will it fit, how long will it take, and what will it cost?"""

from dataclasses import asdict, replace

import polars as pl
import streamlit as st
from perf.estimate.estimator import estimate

from perf.estimate import accuracy, search, wording
from perf.estimate.answer import answer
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
    linked = replace(
        linked, question=found.question, flags={**linked.flags, **moved, "gpu": found.question.gpu.name}
    )
    compared = [] if question.mfu else linked.comparisons()
    report.answer(found.verdict)
    report.figures([plan.card(row) for row in found.rows])
    for text in [*found.summary, *map(comparisons.sentence, compared)]:
        report.paragraph(text)
    job.draw_links(linked.query())
    rows = pl.DataFrame([asdict(row) | {"step_range_ms": None} for row in found.rows]).drop("step_range_ms")
    report.rows(rows.rename({"peak_mib": "planned_mib"}))
    comparisons.record(compared)

    if ways := found.ways or search.ways(question):
        report.heading("The best ways to run it")
        plan.draw_ways(ways, linked)
        report.note(
            "Each has the same tokens in a step. Add GPUs above, and their prices as in H100=2.5,L4=0.8."
        )
    if changes := found.changes or search.changes(question):
        report.heading("If the job may change")
        plan.draw_ways(changes, linked)
    if compared:
        report.heading("Turn it on")
        is_adapter_only = compared[0]["estimate"].job.method.dropout == "adapter" and compared[0]["dropout"]
        report.command(wording.switch_line(bool(is_adapter_only)), language="python")

    report.heading("Where the memory goes")
    own = estimate(found.question.job, found.question.gpu)
    report.chart(plan.memory_chart(own), "Estimated memory per GPU, by part, against the capacity")
    report.table(plan.limits(found.fields()))
    report.note(*dict.fromkeys([*found.assumptions, accuracy.error_of(own)]))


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
