"""What a job measured, on its card, and the links to it on the other pages."""

from collections.abc import Sequence
from typing import Any

import polars as pl
import streamlit as st

from perf.jobs.queue import Job
from perf.store import changes
from perf.store.comparisons import Selection
from perf.ui.kit import filters, link, report
from perf.ui.kit.data import store
from perf.ui.kit.text import small_print, title_of
from perf.ui.views import panels
from perf.ui.views.comparisons import comparisons
from perf.workload.setting import Row

BASELINES = ("peft_cached", "peft", "peft_paper")  # the fairest first
MAX_WRAPPED_CELLS = 25


def draw(job: Job, with_chart: bool) -> None:
    run_ids = [row["run_id"] for row in job.rows() if row["run_id"]]
    rows = changes.outcomes(store().at(None), run_ids)
    if job.command == "sweep":
        _draw_cells(job.rows())
    if run_ids and not rows:
        small_print("Its results are no longer in the store.")
    elif rows and job.command == "sweep":
        _draw_sweep_links(rows)
    elif rows:
        _draw_run(rows, with_chart)


def _draw_cells(lines: Sequence[Row]) -> None:
    failed = [line for line in lines if line["message"]]
    for line in failed[:1]:
        st.text(f"{'The first failure: ' * (len(failed) > 1)}{line['message']}")
    with st.expander("The cells", type="compact"):
        frame = pl.DataFrame(lines, infer_schema_length=None).select("outcome", "cell", "message", "run_id")
        cells = frame.rename({"run_id": "run"}).rename(str.capitalize)
        report.table(cells)


def _draw_sweep_links(rows: Sequence[Row]) -> None:
    if timed := [row for row in rows if row["status"] == "ok"]:
        view = _view(timed)
        with st.container(horizontal=True):
            _page_link("pages/size.py", "Open its chart", "grid_on", rows, view | {"run": timed[0]["run_id"]})
            _speedup_link(rows, view | {"rank": "all"})


def _speedup_link(rows: Sequence[Row], view: dict[str, Any]) -> None:
    _page_link(link.SPEEDUP_PAGE, "Open on the Speedup page", "bar_chart", rows, view | {"job": "all"})


def _draw_run(rows: Sequence[Row], with_chart: bool) -> None:
    run, view = rows[0], _view(rows)
    names, baseline = [row["implementation"] for row in rows], view["baseline"]
    frame = comparisons(store(), Selection("measured", run["phase"], baseline, names, run_id=run["run_id"]))
    for row in rows:
        if row["status"] != "ok":
            st.text(f"{title_of(row['implementation'])}: {row['status']}. {row['message'] or ''}")
    if timed := frame["speedup"].count():
        if with_chart:
            panels.draw_chart(frame, baseline)
    else:
        small_print("Nothing to compare: a speedup needs the times of two implementations in one run.")
    with st.container(horizontal=True):
        if timed:
            _speedup_link(rows, view | {"rank": run["rank"]})
            _page_link(link.WHY_PAGE, "Where its time goes", "query_stats", rows, {"run": run["run_id"]})
        _page_link(link.RESULT_PAGE, "All its figures", "description", rows, {"run": run["run_id"]})


def _view(rows: Sequence[Row]) -> dict[str, Any]:
    names = list(dict.fromkeys(row["implementation"] for row in rows if row["phase"] == rows[0]["phase"]))
    baseline = next((name for name in BASELINES if name in names), names[0] if names[1:] else "peft")
    others = [name for name in names if name != baseline]
    return {"source": "measured", "phase": rows[0]["phase"], "baseline": baseline, "implementation": others}


def _page_link(page: str, label: str, icon: str, rows: Sequence[Row], view: dict[str, Any]) -> None:
    """The filters are set to these rows. A cut-off holds unless it would hide them."""
    query: dict[str, Any] = dict.fromkeys(filters.DEPENDENT)
    query |= {column: sorted({row[column] for row in rows}) for column in filters.LABELS}
    if (cut_off := link.cut_off()) and any(row["stored_at"] > cut_off for row in rows):
        query[link.CUT_OFF] = None
    link.page_link(page, label, icon, **query | view)
