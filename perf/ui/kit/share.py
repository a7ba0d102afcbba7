"""The Share control: a link that lasts, and downloads."""

import hashlib
from collections.abc import Callable
from functools import partial

import polars as pl
import streamlit as st

from perf.store import runs
from perf.ui.kit import access, downloads, link, report
from perf.ui.kit.data import snapshot
from perf.workload.settings import IMPLIED

# Only these count where a frame has them, so that a release which adds a column disturbs no link.
IDENTIFYING = ("run_id", "workload_id", "implementation", "status", "time_ms", "baseline_time_ms", "peak_mib")
ADDED_LATER = (*IMPLIED, "threads")  # to frames that lack those
SIGNIFICANT_DIGITS = 9  # a parallel sum differs in its last ones from run to run


def digest(shown: report.Report) -> str | None:
    """Of the rows behind the page, in any order. None for a page that shows no stored rows."""
    frames = shown.digested
    lines: list[str] = []
    for frame in frames:
        known = [name for name in IDENTIFYING if name in frame.columns]
        part = frame.select(known) if {"run_id", "workload_id", "status"} <= set(known) else frame
        part = part.drop(ADDED_LATER, strict=False)
        floats = pl.selectors.float().cast(pl.Float64).round_sig_figs(SIGNIFICANT_DIGITS)
        lines += map(repr, part.with_columns(floats).rows())
    return hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest()[:10] if frames else None


def lasting_url(shown: report.Report) -> str:
    values = link.spelled_out()
    if rows_digest := digest(shown):
        cut_off = link.cut_off() or runs.last_stored(snapshot())
        values |= {link.CUT_OFF: [f"{cut_off.isoformat()}Z"], link.DIGEST: [rows_digest]}
    return link.urls([(link.page(), values)])[0]


def draw() -> None:
    shown = report.current()
    url = lasting_url(shown)
    with st.popover("Share", icon=":material/share:", width="stretch"):
        st.caption(
            "This link has every value of the view, and leaves out results that are stored later. "
            "It never starts a job."
        )
        st.code(url, language=None, wrap_lines=True)
        if access.is_local():
            st.caption(
                "The server answers on this machine only. To serve colleagues, start it with "
                "`dorabench serve --host 0.0.0.0` and open it by this machine's name."
            )
        if any(len(frame) for frame in shown.downloaded):
            _draw_downloads(shown, url)


def _draw_downloads(shown: report.Report, url: str) -> None:
    files: dict[str, tuple[str, Callable[[], str | bytes]]] = {
        "CSV": ("csv", partial(downloads.as_csv, shown)),
        "Parquet": ("parquet", partial(downloads.as_parquet, shown)),
        "Markdown": ("md", partial(downloads.as_markdown, shown, url)),
        "HTML report": ("html", partial(downloads.as_html, shown, url)),
    }
    with st.container(horizontal=True):
        for label, (suffix, make) in files.items():
            name = f"dorabench-{link.page() or 'speedup'}.{suffix}"
            st.download_button(label, make, name, icon=":material/download:", on_click="ignore")


def draw_cut_off() -> None:
    shared = link.one(link.DIGEST, str)
    if shared and shared != digest(report.current()):
        st.warning(
            "The rows behind this link have changed since it was shared, so this is not what its sender saw. "
            "Results were removed or replaced, older ones were copied in, or an estimate was revised.",
            icon=":material/difference:",
        )
    if cut_off := link.one(link.CUT_OFF, link.parse_moment):
        with st.container(horizontal=True, vertical_alignment="center"):
            moment = cut_off.isoformat(" ", "seconds")
            st.caption(f":material/history: Results stored up to {moment} UTC.", width="content")
            st.button("Show the latest", type="tertiary", on_click=link.drop_cut_off)
