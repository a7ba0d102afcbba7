"""Will it fit, how long will it take, and what will it cost?"""

from dataclasses import replace

import polars as pl
import streamlit as st

from perf import catalog
from perf.estimate import search, wording
from perf.estimate.question import LAYOUT_FLAGS
from perf.store import measurements
from perf.ui import comparisons, job, plan
from perf.ui.kit import report
from perf.ui.kit.data import snapshot
from perf.ui.kit.text import caution
from perf.workload.implementations import LINEUPS

TOKENS = 1e8
SHARDING = ("method", "impl", "mfu", *LAYOUT_FLAGS)


def draw(asked: job.LinkedJob) -> None:
    # A GPU that has a price is meant too.
    gpus = dict.fromkeys([*(gpu.name for gpu in asked.question.gpus), *asked.question.prices])
    cards = tuple(catalog.gpus()[name] for name in gpus)
    notes = tuple(note for note in asked.question.notes if "price" not in note)
    question = replace(asked.question, gpus=cards, tokens=asked.question.tokens or TOKENS, notes=notes)
    found = measurements.planned(snapshot(), question)
    gpu, moved = found.question.gpu.name, found.taken.changes if found.taken else {}
    if gpu != asked.hardware and not question.chooses:
        caution(f"No plan can be made for {asked.hardware}, so this one is for {gpu}.")
    # With several GPUs, the page and its links are about the best way's.
    linked = replace(asked, question=found.question, flags={**asked.flags, **moved, "gpu": gpu})
    compared = linked.comparisons()
    report.answer(f"{found.verdict} {found.choice}".strip())
    if found.taken:
        report.note(f"That is with these changes, the best way below: {'; '.join(found.taken.lines)}.")
    shown = [row for row in found.rows if row.implementation in linked.contenders] or found.rows
    report.figures(list(map(plan.card, shown)))
    report.paragraph(" ".join(found.summary))
    lineup = LINEUPS.get(question.job.contender.method)
    if compared and lineup and (linked.baseline != lineup.stock or linked.ours not in lineup):
        report.paragraph(comparisons.sentence(compared[0]))
    job.draw_links(linked.query())
    report.rows(pl.DataFrame(found.rows).drop("step_range_ms").rename({"peak_mib": "planned_mib"}))
    comparisons.record(compared)

    others = tuple(catalog.gpus()[name] for name in job.POPULAR_GPUS if name != gpu)
    elsewhere = [] if question.chooses else search.ways(replace(question, gpus=others))[: search.WAYS_SHOWN]
    if ways := found.ways + elsewhere:
        report.heading("The best ways to run it")
        plan.draw_ways(ways, asked)
        report.note(
            f"These are for {question.job.contender.title}.",
            "Your GPUs come first: by cost if you give prices, as in H100=2.5,L4=0.8, else by time.",
        )
    if found.changes:
        report.heading("If the job may change")
        plan.draw_ways(found.changes, linked)
    if compared:
        report.heading("Turn it on")
        report.command(wording.switch_line(compared[0]["estimate"].job.options), language="python")

    report.heading("Where the memory goes")
    report.chart(plan.memory_chart(found.timed), "Estimated memory per GPU, by part, against the capacity")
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
