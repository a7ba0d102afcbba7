"""Jobs on the page: what each is, how far it has come, and the way to its result."""

from collections.abc import Sequence

import polars as pl
import streamlit as st

from perf.errors import InputError
from perf.estimate.wording import counted, duration
from perf.jobs import queue
from perf.jobs.queue import Job, State
from perf.store.comparisons import Selection, pairs
from perf.ui import comparisons
from perf.ui.comparisons import chart
from perf.ui.job import draw_links
from perf.ui.kit import access, link, report
from perf.ui.kit.data import store
from perf.ui.kit.text import refusal, small_print, title_of
from perf.workload.implementations import ADAPTERS, LINEUPS, LORA
from perf.workload.setting import Row

# Every poll takes a little CPU from the benchmark.
POLL_SECONDS = 2
ENDED_JOBS_ON_A_PAGE = 5
LOG_LINES, MOMENT = 200, "%Y-%m-%d %H:%M UTC"
CELL_COLUMNS = ("outcome", "cell", "message")
BADGES: dict[State, str] = {
    "queued": ":gray-badge[:material/hourglass_empty: Queued]",
    "running": ":blue-badge[:material/progress_activity: Running]",
    "finished": ":green-badge[:material/check: Finished]",
    "failed": ":red-badge[:material/error: Failed]",
    "cancelled": ":gray-badge[:material/cancel: Cancelled]",
}
# Keys of the session's state.
JUST_STARTED, REFUSAL = "_job_just_started", "_job_refusal"
# Streamlit cannot scroll. The card, whose last part is its log, may be drawn after this script runs.
SCROLL_TO_CARD = """<script>
(function look(tries) {{
    const card = document.querySelector(".st-key-job-{id}:has(details)");
    if (card) card.scrollIntoView({{block: "nearest", behavior: "smooth"}});
    else if (tries) setTimeout(look, 100, tries - 1);
}})(100)
</script>"""


def bring_into_view(job: Job) -> None:
    """For a job that the visitor has just started."""
    link.drop_cut_off()  # it would hide the new results
    st.session_state[JUST_STARTED] = job.id


def draw_activity() -> None:
    """The active jobs in brief, for a page that shows their results once they end."""
    if active := queue.active_jobs():
        _watch(active[::-1], detailed=False)


def draw_all() -> None:
    """The queue in its order, then the other jobs, the last to end first."""
    jobs = queue.jobs()
    if not jobs:
        return
    st.header("Jobs", anchor=False)
    with st.container():  # so that what comes and goes here does not move the cards below
        if cause := st.session_state.pop(REFUSAL, None):
            refusal("No job can start now.", cause)
        if active := [job for job in jobs if job.process()]:
            _watch(active[::-1], detailed=True)
        if started := st.session_state.pop(JUST_STARTED, None):
            st.html(SCROLL_TO_CARD.format(id=int(started)), unsafe_allow_javascript=True)

    ended = sorted((job for job in jobs if job not in active), key=Job.ended_at, reverse=True)
    if ended:
        store().refresh()  # one may have ended since this page began to draw
    latest = {tuple(job.arguments): job for job in reversed(jobs)}
    for job in _chosen_page(ended):
        _draw_ended(job, with_chart=job == ended[0], tried_again=job != latest[tuple(job.arguments)])


def _chosen_page(ended: list[Job]) -> list[Job]:
    pages = [ended[i : i + ENDED_JOBS_ON_A_PAGE] for i in range(0, len(ended), ENDED_JOBS_ON_A_PAGE)]
    if len(pages) < 2:
        return ended
    with st.container(horizontal=True, vertical_alignment="center", key="older-jobs"):
        st.caption(f"{len(ended)} jobs have ended, the latest first.", width="content")
        # With a new key it starts again on the first page, where the job that has just ended is.
        return pages[st.pagination(len(pages), key=f"_jobs_page_{len(ended)}") - 1]


@st.fragment(run_every=POLL_SECONDS)
def _watch(jobs: list[Job], detailed: bool) -> None:
    """The page's one polling fragment. It redraws the page when a job ends, and so ends with the last."""
    if not all(job.process() for job in jobs):
        st.rerun()
    for job in jobs:
        with st.container(border=True, key=f"job-{job.id}"):
            _draw_title(job, BADGES[job.state()])
            stage, fraction = job.progress() or (_waiting(job, jobs), 0.0)
            st.progress(fraction, stage)
            if detailed:
                small_print(f"Submitted {job.submitted_at():{MOMENT}}.")
            if detailed and access.can_change():
                st.button("Cancel", key=f"cancel-{job.id}", on_click=queue.cancel, args=(job,))
                _draw_log(job)


def _waiting(job: Job, active: list[Job]) -> str:
    ahead = len(queue.ahead_of(job, active))
    return f"Waiting for {counted(ahead, 'earlier job')}" if ahead else "Starting"


def _draw_ended(job: Job, with_chart: bool, tried_again: bool) -> None:
    state, rows, failures = job.state(), job.rows(), job.failures()
    with st.container(border=True, key=f"job-{job.id}"):
        partly = f":orange-badge[:material/warning: {failures} of {len(rows)} failed]"
        _draw_title(job, partly if state == "finished" and failures else BADGES[state])
        run = [f"Run {run_id}." for run_id in job.run_ids() if job.command == "run"]
        took = duration((job.ended_at() - job.submitted_at()).total_seconds())
        small_print(f"Submitted {job.submitted_at():{MOMENT}}, and ended {took} later.", *run)
        if error := job.error():
            st.text(error if access.can_change() else "It was refused, or could not be stored.")
        elif rows or run:
            if not rows:
                st.text("It ended while it was being profiled. Its times were complete, and are stored.")
            _draw_results(job, with_chart)
        elif state == "failed":
            st.text("The process crashed or was killed before it finished. Its log may say why.")
        elif job.command == "sweep" and (progress := job.progress()):
            st.text(f"{progress[0]}, and their results are kept.")
        if access.can_change() and not tried_again and _has_work_left(job):
            label = "Resume" if job.command == "sweep" else "Run again"
            st.button(label, key=f"again-{job.id}", icon=":material/replay:", on_click=_again, args=(job,))
        _draw_log(job)


def _draw_results(job: Job, with_chart: bool) -> None:
    """Of this job's own runs, whatever the filters and the cut-off."""
    if job.command == "sweep":
        _draw_cells(job.rows())
    if not (run_ids := job.run_ids()):
        return
    frame = pairs(store().at(None), Selection(ADAPTERS, where={"run_id": run_ids}), comparisons.MAX_ROWS)
    rows, cut_off = comparisons.of_frame(pl.DataFrame(frame)), link.cut_off()
    if not rows:
        small_print("Its results are no longer in the store.")
        return
    for row in rows:
        if cut_off and (row["stored_at"] or row["created_at"]) > cut_off:
            row["target"][1][link.CUT_OFF] = None
    headline = (comparisons.of_ours(rows) or rows)[0]
    if job.command == "run":
        st.text(
            comparisons.sentence(headline) if rows[1:] else "A speedup needs two implementations in one run."
        )
        for row in rows:
            if row["status"] != "ok":
                st.text(f"{title_of(row['implementation'])}: {row['status']}. {row['message'] or ''}")
    if with_chart:
        chart.draw(
            [row for row in rows if row["implementation"] not in (*LINEUPS[LORA][:2], row["baseline"])]
        )
    draw_links(headline["target"][1])


def _draw_cells(lines: Sequence[Row]) -> None:
    for line in [line for line in lines if line["message"]][:1]:
        st.text(f"The first failure: {line['message']}")
    cells = pl.DataFrame({name.capitalize(): [line[name] or "" for line in lines] for name in CELL_COLUMNS})
    urls = link.urls(("result", {"run": line["run_id"]}) for line in lines)
    with st.expander("The cells", type="compact"):
        report.table(cells, urls=[line["run_id"] and url for url, line in zip(urls, lines, strict=True)])


def _has_work_left(job: Job) -> bool:
    """A sweep does not repeat a cell that stored its failure."""
    if job.command == "sweep" and job.rows():
        return any(line["message"] and not line["run_id"] for line in job.rows())
    return job.state() != "finished"


def _again(job: Job) -> None:
    try:
        bring_into_view(queue.resubmit(job))
    except InputError as error:
        st.session_state[REFUSAL] = str(error)


def _draw_title(job: Job, badge: str) -> None:
    with st.container(horizontal=True, vertical_alignment="center"):
        st.markdown(badge, width="content")
        st.text(job.title, width="content")


def _draw_log(job: Job) -> None:
    if access.can_change():  # a log names this machine's files
        expander = st.expander("Log", key=f"log-{job.id}", type="compact")
        box = expander.container(height=240, border=False, autoscroll=True)
        box.code("\n".join(job.log().splitlines()[-LOG_LINES:]), language=None, wrap_lines=True)
