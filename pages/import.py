"""Bring your own runs."""

import polars as pl
import streamlit as st

from perf.errors import InputError
from perf.estimate.wording import counted
from perf.importers import repeats, staging
from perf.importers.completion import Prepared
from perf.store.imports import listing
from perf.ui.imports import fields, stored, uploads
from perf.ui.kit import access, report
from perf.ui.kit.data import store
from perf.ui.kit.text import caution, small_print, title_of

MAX_PREVIEWED = 100
TITLES = {
    "outcome": "Is",
    "file": "From",
    **{column: fields.TITLES[column] for column in ("model", "gpu", "precision", "implementation", "rank")},
    "num_gpus": "GPUs",
    "quantization": "Base",
    "seq_len": "Tokens",
    "status": "Status",
    "time_ms": "Step (ms)",
    "tokens_per_s_per_gpu": "Tokens/s per GPU",
    "samples_per_s": "Samples/s",
    "reported_tflops_per_gpu": "TFLOP/s per GPU",
    "peak_mib": "Peak (MiB)",
}


def draw_preview(prepared: list[Prepared]) -> None:
    report.heading("Preview")
    try:
        staged = staging.stage(prepared, store())
    except repeats.Conflict as conflict:
        caution(f"{conflict.cause}.")
        if not st.checkbox("Replace what is stored", key=f"{key}_replace"):
            return
        staged = staging.stage(prepared, store(), replace=True)
    cut = f" The first {MAX_PREVIEWED} are shown." if len(staged.rows) > MAX_PREVIEWED else ""
    st.text(staged.summary() + cut)
    label = f"Store {counted(staged.count, 'new result')}"
    st.button(label, type="primary", disabled=not staged.count, on_click=stored.commit, args=(staged,))
    rows = staged.rows.head(MAX_PREVIEWED).with_columns(
        pl.col("implementation").map_elements(title_of, pl.String),
        pl.col("status").replace("ok", None),
        pl.col("quantization").replace("none", None),
    )
    report.table(
        rows.select(pl.col(name).alias(title) for name, title in TITLES.items() if rows[name].count())
    )


report.title("Bring your own runs")
report.answer(
    "Drop in your last LoRA and DoRA runs, and see them side by side with the estimate for fusing. "
    "Nothing is stored until you have seen the preview."
)
locked, key = not access.can_change(), stored.form_key()
if locked:
    st.info(access.READ_ONLY, icon=":material/lock:")
stored.draw_outcome()
left, right = st.columns(2)
files = left.file_uploader("Files", accept_multiple_files=True, disabled=locked, key=f"{key}_files")
with right.container(key="import_folders"):
    folders = st.file_uploader(
        "Output folders", uploads.FOLDER_SUFFIXES, "directory", disabled=locked, key=f"{key}_folders"
    )
small_print(
    "The Trainer's state, results or console output, any log with a line for each step, TensorBoard's "
    "events, exports of W&B and MLflow, Megatron's logs, and tables as CSV, Markdown or Parquet. A folder's "
    "configs say what was trained, and its weights are not uploaded."
)

if (files or folders) and not locked:
    cards, flags = st.container(), st.container()
    try:
        with flags:
            options = fields.flags()
        with cards, st.spinner("Reading"):
            read = uploads.Uploads([*files, *folders], options, key)
        if read.is_ready:
            draw_preview(read.prepared)
    except InputError as error:
        caution(str(error))
else:
    st.session_state.pop(uploads.READINGS, None)

if entries := listing(store()):
    report.heading("Stored imports")
    stored.draw_list(entries)
