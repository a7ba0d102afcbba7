"""How much faster, than what, on which hardware?"""

import streamlit as st

from perf.ui.kit import link, report
from perf.ui.kit.data import snapshot
from perf.ui.views import job_cards, panels, run_form, view
from perf.ui.views.comparisons import comparisons
from perf.ui.views.headline import headline

MAX_ROWS = 200
TITLES = {
    "measured": ("Measured by dorabench", ":primary[:material/timer: {}]"),
    "published": ("Published by the paper, not measured here", ":orange[:material/menu_book: {}]"),
    "imported": ("Imported, not measured here", ":violet[:material/upload_file: {}]"),
}


def heading(source: str) -> None:
    text, decoration = TITLES[source]
    report.heading(text, decoration.format(text))


report.title("How much faster is fused DoRA?")
answer = st.container()
chosen = view.draw()
selections = chosen.selections()
found = comparisons(snapshot(), chosen.selection(), MAX_ROWS)
frames = {source: found.filter(source=source) for source in selections}
if chosen.source == "all" and frames["imported"].is_empty():
    del frames["imported"]

with answer:
    sentence = headline(frames, chosen.phase, chosen.baseline)
    report.answer(sentence or "No stored speedup matches this selection.", is_html=True)
job_cards.draw_activity()

sides = st.columns([4, 3]) if len(frames) > 1 else [st.container()]
for source, frame in frames.items():
    report.rows(frame)
    with sides[0 if source == "measured" else -1].container(border=True):
        heading(source)
        if frame.is_empty():
            st.info(f"No {source} result matches this selection.")
        else:
            panels.draw_chart(frame, chosen.baseline)

        if source != "measured" and frame["citation"].count():
            report.note(
                *(f"From {citation}." for citation in frame["citation"].drop_nulls().unique().sort()),
                "In the paper, peft is the authors' copy of PEFT 0.18's norm, not an installed PEFT.",
            )
        elif source == "measured" and len(frame) and (chosen.phase, chosen.baseline) == ("inference", "peft"):
            report.note("PEFT can cache its norm for inference, so peft_cached is the fair baseline here.")
        if frame["speedup"].count() == 0 and (source == "measured" or len(frames) == 1):
            st.page_link(
                link.RUN_PAGE,
                label="Run this benchmark",
                icon=":material/play_circle:",
                query_params=run_form.prefilled(selections[source]),
            )

for source, frame in frames.items():
    if len(frame):
        heading(source)
        panels.draw_table(frame, chosen.baseline)

report.note(
    "A speedup is the baseline's time over the implementation's, both from one run. Whiskers are 95% "
    "intervals: one that crosses the dashed line at 1.0 may be noise. Each row is the newest run of its "
    "configuration. Speedups from different hardware are not comparable."
)
