"""How much faster, than what, on which hardware?"""

import streamlit as st

from perf.ui import job_cards, link, panels, run_form, view
from perf.ui.comparisons import comparisons
from perf.ui.data import store
from perf.ui.headline import headline
from perf.ui.text import small_print

TITLES = {
    "measured": ":primary[:material/timer: Measured by dorabench]",
    "published": ":orange[:material/menu_book: Published by the paper, not measured here]",
}

st.title("How much faster is fused DoRA?", anchor=False)
answer = st.container()
chosen = view.draw()
selections = chosen.selections()
frames = {source: comparisons(store(), selection) for source, selection in selections.items()}

sentence = headline(frames, chosen.phase, chosen.baseline) or "No stored speedup matches this selection."
answer.html(f'<p style="font-size: 1.2rem; line-height: 1.5; margin: 0">{sentence}</p>')
job_cards.draw_activity()

widths = {"measured": 4, "published": 3}
for panel, (source, frame) in zip(
    st.columns([widths[s] for s in frames], border=True), frames.items(), strict=True
):
    with panel:
        st.subheader(TITLES[source], anchor=False)
        if frame.is_empty():
            st.info(f"No {source} result matches this selection.")
        else:
            panels.draw_chart(frame, chosen.baseline)

        if source == "published" and len(frame):
            small_print(
                *(f"From {citation}." for citation in frame["citation"].drop_nulls().unique().sort()),
                "There peft is the authors' copy of PEFT 0.18's norm, not an installed PEFT.",
            )
        elif source == "measured" and len(frame) and (chosen.phase, chosen.baseline) == ("inference", "peft"):
            small_print("PEFT can cache its norm for inference, so peft_cached is the fair baseline here.")
        if frame["speedup"].count() == 0 and (source == "measured" or len(frames) == 1):
            st.page_link(
                link.RUN_PAGE,
                label="Run this benchmark",
                icon=":material/play_circle:",
                query_params=run_form.prefilled(selections[source]),
            )

for source, frame in frames.items():
    if len(frame):
        st.subheader(TITLES[source], anchor=False)
        panels.draw_table(frame, chosen.baseline)

small_print(
    "A speedup is the baseline's time over the implementation's, both from one run. Whiskers are 95% "
    "intervals: one that crosses the dashed line at 1.0 may be noise. Each row is the newest run of its "
    "configuration. Speedups from different hardware are not comparable."
)
