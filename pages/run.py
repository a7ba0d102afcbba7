"""How much faster is it on this machine?"""

import streamlit as st

from perf.errors import InputError
from perf.jobs import grid, queue
from perf.ui.kit import access, link, report
from perf.ui.kit.data import devices
from perf.ui.kit.text import refusal
from perf.ui.run import cards, form, sweep_form
from perf.workload.request import MAX_TOKENS, SETTINGS

MODES = {"one": "One benchmark", "sweep": "A sweep"}


def pressed(label: str, ready: bool) -> bool:
    allowed = ready and access.can_change()
    return st.button(label, type="primary", icon=":material/play_arrow:", disabled=not allowed) and allowed


report.title("Measure it on this machine")
st.caption(
    "Every implementation runs on the same weights and inputs, is checked against a reference, and is timed "
    "in interleaved rounds. Empty fields take the values shown in grey. The filters do not apply here."
)
if not access.can_change():
    st.info(f"{access.READ_ONLY} The form still writes the command, to run yourself.", icon=":material/lock:")
mode = link.tabs("mode", "Run", MODES, "one")

try:
    if mode == "sweep":
        sweep = sweep_form.draw(devices())
        if pressed("Run sweep", sweep is not None) and sweep:
            cards.bring_into_view(sweep_form.submit(sweep))
    else:
        plan, can_run = form.draw(devices())
        if pressed("Run benchmark", can_run) and plan:
            cards.bring_into_view(form.submit(plan))
        if plan:
            st.code(plan.command(), language=None, wrap_lines=True)
except InputError as error:
    refusal("No job can start now.", error)
most = {name: setting.maximum for name, setting in SETTINGS.items()}
st.caption(
    f"Limits: rank {most['rank']:,}; {most['seq_len']:,} tokens in a sequence and {MAX_TOKENS:,} in an "
    f"iteration; {most['repeats']:,} repeats; {grid.MAX_CELLS:,} cells in a sweep; "
    f"{queue.MAX_ACTIVE_JOBS} jobs in the queue."
)

cards.draw_all()
