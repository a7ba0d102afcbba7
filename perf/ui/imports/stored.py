"""The Import page's changes to the store, and its list of what is stored."""

from collections.abc import Callable
from typing import Any

import streamlit as st

from perf.errors import InputError
from perf.estimate.wording import counted
from perf.importers import staging
from perf.store import imports
from perf.ui import throughput
from perf.ui.imports.fields import METHOD, OF_ADAPTERS, OF_ANY_RUN, field
from perf.ui.kit import access, link
from perf.ui.kit.data import store
from perf.ui.kit.text import caution, small_print, title_of
from perf.workload.setting import as_text

CORRECTABLE = (METHOD, *OF_ANY_RUN, *OF_ADAPTERS)
MAX_LISTED, MAX_NAME_CHARACTERS = 50, 200
OUTCOME, ROUND, MEASURED = "_import_outcome", "_import_round", "_import_measured"
EVERY_FILE = "All of its files"


def form_key() -> str:
    """Another after each import, which empties the uploads and the fields."""
    return f"import{st.session_state.get(ROUND, 0)}"


def _change(act: Callable[[], str]) -> None:
    """A cut-off that came with the visitor's link would hide what they have just done."""
    if access.can_change():
        try:
            st.session_state[OUTCOME] = act()
        except InputError as error:
            st.session_state[OUTCOME] = error
        else:
            link.change({name: [] for name in (link.CUT_OFF, *throughput.PARAMETERS)})


def commit(staged: staging.Staged) -> None:
    """A callback, so that the whole page is drawn from the changed store."""

    def act() -> str:
        stored, import_id = staging.commit(staged, store())
        st.session_state[ROUND] = st.session_state.get(ROUND, 0) + 1
        st.session_state[MEASURED] = stored.to_store.filter(source="measured")["run_id"].last()
        return f"{f'Stored import {import_id}' if import_id else 'Nothing was stored'}. {stored.summary()}"

    _change(act)


def _remove(import_id: str) -> None:
    def act() -> str:
        staging.remove(import_id)
        return f"Removed import {import_id}. Any result that it replaced is back."

    _change(act)


def draw_outcome() -> None:
    outcome = st.session_state.pop(OUTCOME, None)
    if isinstance(outcome, InputError):
        caution(str(outcome))
    elif outcome:
        with st.container(border=True):
            st.text(outcome)
            if run := st.session_state.pop(MEASURED, None):
                unfiltered = dict.fromkeys(link.SHARED)
                link.page_link("pages/result.py", "See the verdict", "description", **unfiltered, run=run)
            if not outcome.startswith("Removed"):
                _link_to_throughput("See them on the Throughput page")


def _link_to_throughput(label: str) -> None:
    link.page_link("pages/throughput.py", label, "speed", **throughput.SHOWING_IMPORTS)


def draw_list(entries: list[dict[str, Any]]) -> None:
    _link_to_throughput("Open them on the Throughput page")
    locked = not access.can_change()
    for entry in entries[:MAX_LISTED]:
        import_id = entry["import_id"]
        with st.container(border=True, horizontal=True, vertical_alignment="center"):
            when = f"{entry['imported_at']:%Y-%m-%d %H:%M} UTC" if entry["imported_at"] else "undated"
            count = counted(entry["results"], "result")
            files = (entry["files"] or "dorabench")[:MAX_NAME_CHARACTERS]
            st.text(f"{import_id} · {when} · {count} · {files}", width="stretch")
            if st.button("Correct", key=f"correct-{import_id}", disabled=locked):
                _correct(import_id)
            with st.popover("Remove", disabled=locked):
                st.button(
                    "Remove its results", key=f"remove-{import_id}", on_click=_remove, args=(import_id,)
                )
    if len(entries) > MAX_LISTED:
        small_print(f"These are the newest {MAX_LISTED}. dorabench import --list has all {len(entries):,}.")


@st.dialog("Correct an import", width="large")
def _correct(import_id: str) -> None:
    by_file = {row["file"]: row for row in imports.settings_by_file(store(), import_id, CORRECTABLE)}
    if not by_file:
        st.text("This import holds only runs that dorabench measured, and those stay as they are.")
        return
    file = st.selectbox("Rows from", [EVERY_FILE, *by_file]) if len(by_file) > 1 else EVERY_FILE
    rows = [row for name, row in by_file.items() if file in (name, EVERY_FILE)]
    small_print("A value replaces what is stored. An empty field shows what it keeps.")
    given: dict[str, str] = {}
    with st.form("correction", border=False, enter_to_submit=False):
        with st.container(horizontal=True):
            for column in CORRECTABLE:
                with st.container(width=200):
                    given |= field(column, "correct", _stored_value(column, rows))
        is_submitted = st.form_submit_button("Save", type="primary")
    if is_submitted and access.can_change():
        try:
            doubts = staging.correct(import_id, given, None if file == EVERY_FILE else file)
        except InputError as error:
            caution(str(error) if given else "Fill in what should change.")
        else:
            _change(lambda: " ".join([f"Corrected import {import_id}.", *doubts]))
            st.rerun()


def _stored_value(column: str, rows: list[dict[str, Any]]) -> str:
    first, *others = {value for row in rows for value in row[column]}
    if others or first is None:
        return "Several" if others else "Unknown"
    return title_of(first) if column == METHOD else as_text(first)
