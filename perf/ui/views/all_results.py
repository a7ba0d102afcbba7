"""The home page's view of every stored speedup, whatever its settings."""

from dataclasses import replace

import polars as pl
import streamlit as st

from perf.store.comparisons import Selection
from perf.ui.kit import filters, link, report
from perf.ui.kit.data import snapshot
from perf.ui.views import panels, run_form, view
from perf.ui.views.comparisons import comparisons
from perf.workload.models import linear_features

MAX_ROWS = 200
EXTRAS = {"off": "Real models", "on": "Single layers and widened products too"}


def names_a_layer() -> bool:
    return any(map(linear_features, filters.chosen()["model"]))


def matching(selection: Selection) -> pl.DataFrame:
    return comparisons(snapshot(), selection, MAX_ROWS)


def draw() -> None:
    answer = st.container()
    chosen = view.draw()
    # A link from before there were kinds of job keeps all its rows.
    asked_for = names_a_layer() or not link.values("job")
    extras = link.tabs("extras", "Shipped results", EXTRAS, "on" if asked_for else "off") == "on"
    selection = replace(chosen.selection(), extras=extras)
    frame = matching(selection)
    report.rows(frame)
    with answer:
        sentence = panels.headline(frame, chosen.phase, chosen.baseline)
        report.answer(sentence or "No stored speedup matches this selection.")

    if not frame.filter(source="measured")["speedup"].count():
        if chosen.source in ("all", "measured"):
            st.info("No measured result matches this selection.")
        with st.container(horizontal=True):
            form = run_form.prefilled(selection)
            st.page_link(
                link.RUN_PAGE, label="Run this benchmark", icon=":material/play_circle:", query_params=form
            )
            link.page_link(link.SPEEDUP_PAGE, "Estimates for a typical fine-tune", "calculate", job="typical")
    if len(frame):
        draw_rows(frame, selection)


def draw_rows(frame: pl.DataFrame, selection: Selection) -> None:
    panels.draw_chart(frame, selection.baseline)
    notes = [
        "A speedup is the baseline's time over the implementation's, both from one run. Whiskers are 95% "
        "intervals: one that crosses the dashed line at 1× may be noise. Each row is the newest run of its "
        "configuration. Speedups from different hardware are not comparable. A point opens its result."
    ]
    if (
        citations := frame.filter(pl.col("source") != "measured")["citation"]
        .drop_nulls()
        .unique()
        .sort()
        .to_list()
    ):
        notes += [*(f"From {citation}." for citation in citations), panels.PAPERS_BASELINE]
    if (selection.phase, selection.baseline) == ("inference", "peft") and "measured" in frame["source"]:
        notes.append("PEFT can cache its norm for inference, so peft_cached is the fair baseline here.")
    report.note(*notes)
    panels.draw_table(frame, selection.baseline)
