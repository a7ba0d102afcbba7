"""How much faster is it on this machine?"""

import streamlit as st

from perf.bench.workload import linear_features
from perf.errors import InputError
from perf.jobs import queue
from perf.ui import access, job_cards, run_form
from perf.ui.data import devices

st.title("Measure it on this machine", anchor=False)
st.caption(
    "Every implementation runs on the same weights and inputs, is checked against a reference, and is timed "
    "in interleaved rounds. Empty fields take the values shown in grey. The filters do not apply here."
)
if not access.can_change():
    st.info(
        "This server can be reached from other machines, so it is read-only. The form still writes the "
        "command, to run on a machine of yours.",
        icon=":material/lock:",
    )

try:
    plan = run_form.draw(devices())
    if plan:
        st.code(plan.command(), language=None, wrap_lines=True)
        whole_model = plan.workload.layers is None and not linear_features(plan.workload.model)
        if whole_model and plan.device.name == "cpu":
            st.caption("A whole model takes a CPU minutes or hours. Set Layers for a quick look.")
    allowed = plan is not None and access.can_change()
    pressed = st.button("Run benchmark", type="primary", icon=":material/play_arrow:", disabled=not allowed)
    if pressed and allowed and plan:
        queue.submit(plan)
except InputError as error:
    st.error("Benchmarks cannot run here.", icon=":material/error:")
    st.text(str(error))

job_cards.draw_all()
