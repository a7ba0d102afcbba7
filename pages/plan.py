"""Will it fit, how long will it take, and what will it cost?"""

import polars as pl
import streamlit as st

from perf.estimate import alternatives, answer
from perf.store.evidence import StoredEvidence
from perf.ui.kit import report
from perf.ui.kit.data import snapshot, store
from perf.ui.views import plan_details, plan_dry_run, plan_form, plan_methods

report.title("Will it fit, and what will it cost?")
evidence = StoredEvidence(snapshot(), latest=store().at(None))
form = plan_form.read()
question = form.question
methods = alternatives.side_by_side(question, evidence) if question else []
top = st.container()
plan_form.draw_job(form)

if question:
    result = answer.answer(question, evidence)
    figures = pl.DataFrame([result]).drop("notes", "memory_error", "time_error")
    report.rows(figures, digested=False)
    report.rows(figures.drop("time_source", "step_ms"), downloaded=False)  # as the first shared links had it
    with top:
        report.answer(
            alternatives.sentence(question, methods) if methods else answer.sentence(question, result)
        )
    with st.container():
        plan_dry_run.follow(alternatives.missing_dry_runs(question, evidence), question.gpu.name, form.pasted)
    if methods:
        plan_methods.draw_side_by_side(question, methods, evidence)
        plan_methods.draw_gpus(question, evidence)
        plan_methods.draw_switch(question)
    report.heading("Where the memory goes")

plan_form.draw_sharding(form)
if question:
    if methods:
        report.paragraph(answer.sentence(question, result))
    plan_details.draw(result, answer.memory_checks(question, evidence))
