"""The dry run that the Plan page starts when it has no time for a job."""

from collections.abc import Sequence

import streamlit as st

from perf.estimate.record import Job
from perf.jobs.dry_runs import Background
from perf.ui.kit import access, data
from perf.ui.kit.text import caution
from perf.workload import models

KEY, SEEN = "_plan_dry_run", "_plan_dry_run_seen"
POLL_SECONDS = 1


def follow(missing: Sequence[Job], gpu: str, pasted: str | None) -> None:
    """A visitor has one at a time: changing the job stops the last."""
    current: Background | None = st.session_state.get(KEY)
    if current and not (missing and set(missing) <= set(current.jobs)):
        st.session_state.pop(KEY).stop()
        current = None
    if not missing:
        return
    if not access.can_change():
        st.info(f"This job's time needs a dry run on the server. {access.READ_ONLY}")
    elif current and current.has_ended():
        caution(f"No dry run could be made, so this job has no time of its own. {current.problem or ''}")
    else:
        st.session_state[SEEN] = False
        _progress(list(missing), gpu, pasted)


@st.fragment(run_every=POLL_SECONDS)
def _progress(missing: list[Job], gpu: str, pasted: str | None) -> None:
    """It starts at the first poll, so that someone who is changing one field after another starts none."""
    if st.session_state[SEEN] and KEY not in st.session_state:
        prepare = (lambda: models.keep_config(pasted)) if pasted else None
        st.session_state[KEY] = Background(missing, gpu, data.store(), prepare)
    st.session_state[SEEN] = True
    current: Background | None = st.session_state.get(KEY)
    if current and current.has_ended():
        st.rerun()
    stage, fraction = current.progress if current else Background.STARTING
    st.progress(fraction, f"A dry run is estimating the time, in about half a minute. {stage}.")
