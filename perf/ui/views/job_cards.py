"""Jobs on the page: progress, log, Cancel and the result."""

import polars as pl
import streamlit as st

from perf.jobs import queue
from perf.jobs.queue import Job, State
from perf.ui.kit import access, link, report
from perf.ui.kit.data import store
from perf.ui.views import panels
from perf.ui.views.comparisons import Selection, comparisons

# Every poll takes a little CPU from the benchmark.
POLL_SECONDS = 2
ENDED_JOBS_SHOWN = 5
LOG_LINES = 200
BADGES: dict[State, str] = {
    "queued": ":gray-badge[:material/hourglass_empty: Queued]",
    "running": ":blue-badge[:material/progress_activity: Running]",
    "finished": ":green-badge[:material/check: Finished]",
    "failed": ":red-badge[:material/error: Failed]",
    "cancelled": ":gray-badge[:material/cancel: Cancelled]",
}


def draw_activity() -> None:
    """The active jobs in brief, for a page that shows their results once they end."""
    if active := queue.active_jobs():
        _watch(active[::-1], detailed=False)


def draw_all() -> None:
    jobs = queue.jobs()
    active = [job for job in jobs if job.process()]
    if jobs:
        st.header("Jobs", anchor=False)
    if active:
        _watch(active[::-1], detailed=True)
    ended = [job for job in jobs if job not in active][:ENDED_JOBS_SHOWN]
    if ended:
        store().refresh()  # one may have ended since this page began to draw
    for job in ended:
        _draw_ended(job)


@st.fragment(run_every=POLL_SECONDS)
def _watch(jobs: list[Job], detailed: bool) -> None:
    """The page's one polling fragment. It redraws the page when a job ends, and so ends with the last."""
    if not all(job.process() for job in jobs):
        st.rerun()
    for job in jobs:
        with st.container(border=True, key=f"job-{job.id}"):
            _draw_title(job)
            stage, fraction = job.progress() or (f"Waiting for its turn on {job.device}", 0.0)
            st.progress(fraction, stage)
            if detailed and access.can_change():
                st.button("Cancel", key=f"cancel-{job.id}", on_click=queue.cancel, args=(job,))
                _draw_log(job)


def _draw_ended(job: Job) -> None:
    with st.container(border=True, key=f"job-{job.id}"):
        _draw_title(job)
        if error := job.error():
            st.text(error if access.can_change() else "It was refused, or could not be stored.")
        elif job.state() == "failed":
            st.text("The process crashed or was killed before it finished. Its log may say why.")
        elif job.rows() and job.command == "sweep":
            cells = pl.DataFrame(job.rows(), infer_schema_length=None)
            report.table(cells.select("cell", "outcome", "message"))
        elif job.rows():
            _draw_result(job)
        _draw_log(job)


def _draw_result(job: Job) -> None:
    rows = job.rows()
    run, names = rows[0], [row["implementation"] for row in rows]
    baseline = next(
        (name for name in ("peft_cached", "peft", "peft_paper") if name in names),
        names[0] if names[1:] else "peft",
    )
    selection = Selection("measured", run["phase"], baseline, names, run_id=run["run_id"])
    frame = comparisons(store(), selection)
    if frame.is_empty():
        st.caption("Nothing to compare: a speedup needs two implementations in one stored run.")
        return
    panels.draw_chart(frame, baseline)
    panels.draw_table(frame, baseline)
    st.page_link(
        link.SPEEDUP_PAGE,
        label="Open on the Speedup page",
        icon=":material/bar_chart:",
        query_params={
            **{name: str(run[name]) for name in ("model", "gpu", "precision", "phase", "rank")},
            "source": "measured",
            "baseline": baseline,
            "implementation": [name for name in names if name != baseline],
        },
    )


def _draw_title(job: Job) -> None:
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        st.markdown(BADGES[job.state()], width="content")
        st.text(job.title, width="stretch")


def _draw_log(job: Job) -> None:
    if access.can_change():  # a log names this machine's files
        box = st.expander("Log", key=f"log-{job.id}").container(height=240, border=False, autoscroll=True)
        box.code("\n".join(job.log().splitlines()[-LOG_LINES:]), language=None, wrap_lines=True)
