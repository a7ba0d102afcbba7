"""A frame of comparisons on the page: its chart with the small print, and its table."""

import polars as pl
import streamlit as st

from perf.ui.kit import charts, report
from perf.ui.views import tables
from perf.ui.views.comparisons import shared_facts

WIDENED = (
    "Pale bars: this CPU only emulates half precision, and the torch_widened back end runs those products "
    "in fp32 instead. That gain is real, but not from fusing DoRA."
)


def draw_chart(frame: pl.DataFrame, baseline: str) -> None:
    timed = frame.drop_nulls("speedup")
    if timed.is_empty():
        st.info(f"No run here has times for both an implementation and `{baseline}`. The table says why.")
        return
    drawn = timed.head(charts.MAX_BARS)
    papers_peft = baseline == "peft" and frame["citation"].str.contains("2603.22276", literal=True).any()
    report.chart(
        charts.speedup_plot(frame, "PEFT 0.18's norm" if papers_peft else baseline),
        f"Speedup of {frame['source'][0]} results over {baseline}, by model and GPU",
    )
    notes = []
    if shared := shared_facts(drawn):
        notes.append(f"Every bar: {', '.join(shared)}.")
    if len(drawn) < len(timed):
        notes.append(f"The top {len(drawn)} of {frame['matches'][0]:,} are drawn.")
    if drawn["widened"].any():
        notes.append(WIDENED)
    report.note(*notes)


def draw_table(frame: pl.DataFrame, baseline: str) -> None:
    table = tables.ranked_table(frame, baseline)
    amounts = [name for name in table.columns if name.endswith(("(ms)", "(MiB)"))]
    right_aligned = dict.fromkeys(amounts, st.column_config.TextColumn(alignment="right"))
    report.table(table, {"Speedup": "%.2f×", **right_aligned}, of=frame)
    notes = [f"Every row: {', '.join(shared)}."] if (shared := shared_facts(frame)) else []
    if len(frame) < frame["matches"][0]:
        notes.append(
            f"Of {frame['matches'][0]:,} matches, the fastest, slowest and failed {len(frame)} are listed."
        )
    report.note(*notes)
