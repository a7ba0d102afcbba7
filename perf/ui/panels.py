"""A frame of comparisons on the page: its chart with the small print, and its table."""

import polars as pl
import streamlit as st

from perf.ui import charts, tables
from perf.ui.comparisons import shared_facts
from perf.ui.text import small_print

ROWS_WITHOUT_SCROLLING = 25
WIDENED = (
    "Pale bars: this CPU only emulates half precision, and the torch_widened back end runs those products "
    "in fp32 instead. That gain is real, but not from fusing DoRA."
)


def draw_chart(frame: pl.DataFrame, baseline: str) -> None:
    timed = frame.drop_nulls("speedup")
    if timed.is_empty():
        st.info(f"No run here has times for both an implementation and `{baseline}`. The table says why.")
        return
    drawn = timed.head(charts.MOST_BARS)
    papers_peft = baseline == "peft" and frame["source"][0] == "published"
    st.altair_chart(
        charts.speedup_chart(frame, "PEFT 0.18's norm" if papers_peft else baseline),
        width="stretch",
        alt=f"Speedup of {frame['source'][0]} results over {baseline}, by model and GPU",
    )
    notes = []
    if shared := shared_facts(drawn):
        notes.append(f"Every bar: {', '.join(shared)}.")
    if len(drawn) < len(timed):
        notes.append(f"The top {len(drawn)} of {len(timed)} are drawn.")
    if drawn["widened"].any():
        notes.append(WIDENED)
    small_print(*notes)


def draw_table(frame: pl.DataFrame, baseline: str) -> None:
    table = tables.ranked_table(frame, baseline)
    amounts = [name for name in table.columns if name.endswith(("(ms)", "(MiB)"))]
    st.dataframe(
        table,
        column_config={
            "Speedup": st.column_config.NumberColumn(format="%.2f×"),
            **dict.fromkeys(amounts, st.column_config.TextColumn(alignment="right")),
        },
        placeholder="",
        height="auto" if len(table) > ROWS_WITHOUT_SCROLLING else "content",
    )
    if shared := shared_facts(frame):
        small_print(f"Every row: {', '.join(shared)}.")
