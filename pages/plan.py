"""Will it fit, how long will it take, and what will it cost?"""

from dataclasses import replace

import polars as pl
import streamlit as st

from perf import catalog
from perf.estimate import search, wording
from perf.estimate.estimator import estimate
from perf.estimate.job import BASELINE, OURS, OURS_WITH_DROPOUT
from perf.estimate.question import LAYOUT_FLAGS
from perf.store import measurements
from perf.ui import comparisons, job, plan
from perf.ui.kit import report
from perf.ui.kit.data import snapshot
from perf.ui.kit.text import caution

TOKENS = 1e8
SHARDING = ("impl", "mfu", *LAYOUT_FLAGS)


def draw(asked: job.LinkedJob) -> None:
    question = replace(asked.question, tokens=asked.question.tokens or TOKENS)
    found = measurements.planned(snapshot(), question)
    gpu, moved = found.question.gpu.name, found.taken.changes if found.taken else {}
    if gpu != asked.hardware and not question.chooses:
        caution(f"No plan can be made for {asked.hardware}, so this one is for {gpu}.")
    # With several GPUs, the page and its links are about the best way's.
    linked = replace(asked, question=found.question, flags={**asked.flags, **moved, "gpu": gpu})
    compared = linked.comparisons()
    report.answer(found.verdict)
    if found.taken:
        report.note(f"That is with these changes, the best way below: {'; '.join(found.taken.lines)}.")
    report.figures([plan.card(row) for row in found.rows])
    report.paragraph(" ".join(found.summary))
    in_the_summary = linked.baseline == BASELINE and linked.ours in (OURS, OURS_WITH_DROPOUT)
    if compared and not in_the_summary:
        report.paragraph(f"{comparisons.sentence(compared[0])} {linked.as_planned()}".strip())
    elif compared and any(row.is_scaled for row in found.rows):
        report.note(comparisons.unscaled(compared[0]))
    job.draw_links(linked.query())
    report.rows(pl.DataFrame(found.rows).drop("step_range_ms").rename({"peak_mib": "planned_mib"}))
    comparisons.record(compared)

    others = tuple(catalog.gpus()[name] for name in job.POPULAR_GPUS if name != gpu)
    on_others = replace(question, gpus=others)
    elsewhere = [] if question.chooses else search.ways(on_others, measurements.timer(snapshot(), on_others))
    if ways := found.ways + elsewhere:
        report.heading("The best ways to run it")
        plan.draw_ways(ways, asked)
        report.note(
            f"These are for {question.job.method.title}.",
            "Your GPUs come first: by cost if you give prices, as in H100=2.5,L4=0.8, else by time.",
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
    report.note(job.FORM.with_titles(" ".join(found.assumptions)))


report.title("Will it fit, and what will it cost?")
reading = job.read()
if not reading.given.keys() & {"tokens", "examples"}:
    reading = replace(reading, flags={**reading.flags, "tokens": TOKENS})
job.draw_form(reading, ("quantization", "seq_len", "tokens", "price"), elsewhere=SHARDING)
if reading.job:
    draw(reading.job)
is_spread = bool(reading.given.keys() & {"recipe", *SHARDING})
with st.expander("Another method, several GPUs, or a pretraining recipe", is_spread):
    job.FORM.draw_one("recipe", reading.given, {"recipe": None}, [*job.SETTINGS, *job.PAIR])
    job.FORM.draw(SHARDING, reading.given, reading.settled, job.PAIR)
