"""Bring your own runs."""

import polars as pl
import streamlit as st

from perf.errors import InputError
from perf.importers import recognise, staging
from perf.ui.kit import access, report
from perf.ui.kit.data import store
from perf.ui.kit.text import small_print

MAX_PREVIEWED = 1000
DECIMALS = {"As the file shows": None, "Point": ".", "Comma": ","}


def lines(text: str) -> list[str]:
    return [line for line in text.splitlines() if line.strip()]


def change(action: str, argument: staging.Staged | str) -> None:
    """A callback, so that the whole page is drawn from the changed store."""
    if not access.can_change():
        return
    try:
        if isinstance(argument, str):
            staging.remove(argument)
        else:
            argument = staging.commit(argument) or ""
        st.session_state["_import_outcome"] = f"{action} {argument}."
    except InputError as error:
        st.session_state["_import_outcome"] = str(error)


report.title("Bring your own runs")
report.answer(
    "Upload Megatron logs, W&B exports, any other table, the DoRA paper's JSON or dorabench's own files. "
    "Nothing is stored until you have seen the preview."
)
allowed = access.can_change()
if not allowed:
    st.info(access.READ_ONLY, icon=":material/lock:")
uploads = st.file_uploader("Files", accept_multiple_files=True, disabled=not allowed)
small_print(
    f"Tables may have {recognise.MAX_TABLE_BYTES >> 20} MiB. The import command takes logs of up to 1 GiB."
)
left, middle, right = st.columns([2, 2, 1])
settings = left.text_area("What the files lack (--set)", placeholder="gpu=H100\nmodel=Llama-3-8B", key="_set")
mapping = middle.text_area("Columns under other names (--map)", placeholder="time_ms=Step time", key="_map")
decimal = right.selectbox("Decimal mark (--decimal)", list(DECIMALS))

if outcome := st.session_state.pop("_import_outcome", None):
    st.container(border=True).text(outcome)
if uploads and allowed:
    try:
        options = staging.parse_options(lines(settings), lines(mapping), DECIMALS[decimal])
        with st.spinner("Reading"):
            staged = staging.stage([(upload.name, upload) for upload in uploads], options, store())
    except InputError as error:
        st.error("This cannot be imported yet.", icon=":material/error:")
        st.text(str(error))
    else:
        report.heading("Preview")
        st.text("\n".join([*staged.notes, staged.summary()]))
        report.table(pl.DataFrame(staged.preview[:MAX_PREVIEWED], infer_schema_length=None))
        count = len(staged.rows)
        label = f"Store {count} new {'result' if count == 1 else 'results'}"
        st.button(label, type="primary", disabled=not count, on_click=change, args=("Stored import", staged))

if stored := staging.imports(store()):
    report.heading("Stored imports")
    st.page_link(
        "pages/throughput.py",
        label="Open them on the Throughput page",
        icon=":material/speed:",
        query_params={"origin": "imported"},
    )
    for entry in stored:
        with st.container(border=True, horizontal=True, vertical_alignment="center"):
            when = f"{entry['imported_at']:%Y-%m-%d %H:%M} UTC" if entry["imported_at"] else "undated"
            st.text(
                f"{entry['import_id']} · {when} · {entry['results']} result{'s' * (entry['results'] > 1)} · "
                f"{entry['files'] or 'dorabench'}",
                width="stretch",
            )
            with st.popover("Remove", disabled=not allowed):
                arguments = ("Removed import", entry["import_id"])
                st.button(
                    "Remove its results", key=f"remove-{entry['import_id']}", on_click=change, args=arguments
                )
