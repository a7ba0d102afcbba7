"""Bring your own runs."""

import streamlit as st

from perf.errors import InputError
from perf.importers import recognise, repeats, staging
from perf.importers.parsed import MAX_ROWS
from perf.store.imports import listing
from perf.ui.kit import access, report
from perf.ui.kit.data import store
from perf.ui.kit.text import caution, small_print
from perf.ui.views import import_fields, imports, stored_imports


def draw_preview(prepared: list[staging.Prepared]) -> None:
    report.heading("Preview")
    try:
        staged = staging.stage(prepared, store())
        differences = staged.verdict.differences
    except repeats.Conflict as conflict:
        staged, differences = None, [f"{conflict.cause}."]
    if differences:
        caution(" ".join(differences))
        if st.checkbox("Replace what is stored", key=f"{key}_replace"):
            staged = staging.stage(prepared, store(), replace=True)
    if staged:
        cut = f" The first {imports.MAX_PREVIEWED} are shown." * (len(staged.preview) > imports.MAX_PREVIEWED)
        st.text(staged.summary() + cut)
        label = f"Store {staged.count:,} new result{'s' * (staged.count != 1)}"
        st.button(
            label, type="primary", disabled=not staged.count, on_click=stored_imports.commit, args=(staged,)
        )
        report.table(imports.preview(staged))


report.title("Bring your own runs")
report.answer(
    "Drop in your last LoRA and DoRA runs, and see them side by side with the estimate for fusing. "
    "Nothing is stored until you have seen the preview."
)
locked, key = not access.can_change(), stored_imports.form_key()
if locked:
    st.info(access.READ_ONLY, icon=":material/lock:")
stored_imports.draw_outcome()
left, right = st.columns(2)
files = left.file_uploader("Files", accept_multiple_files=True, disabled=locked, key=f"{key}_files")
folders = right.file_uploader(
    "Output folders",
    imports.FOLDER_SUFFIXES,
    accept_multiple_files="directory",
    disabled=locked,
    key=f"{key}_folders",
)
small_print(
    "The Trainer's state, results or console output, any log with a line for each step, TensorBoard's "
    "events, exports of W&B and MLflow, Megatron's logs, and tables as CSV, Markdown or Parquet. A folder's "
    f"configs say what was trained, and its weights are not uploaded. A table may have {MAX_ROWS:,} rows and "
    f"{recognise.MAX_TABLE_BYTES >> 20} MiB."
)

if (files or folders) and not locked:
    cards, flags, preview = st.container(), st.container(), st.container()
    try:
        with flags:
            options = import_fields.flags()
        with cards, st.spinner("Reading"):
            uploads = imports.Uploads([*files, *folders], options, key)
        if uploads.is_ready:
            with preview:
                draw_preview(uploads.prepared)
    except InputError as error:
        with preview:
            caution(str(error))
else:
    st.session_state.pop(imports.READINGS, None)

if stored := listing(store()):
    report.heading("Stored imports")
    stored_imports.draw_list(stored)
