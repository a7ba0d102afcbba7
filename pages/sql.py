"""Any other question, in SQL."""

import polars as pl
import pyarrow as pa
import streamlit as st

from perf.errors import InputError
from perf.estimate.wording import counted
from perf.formats import readable
from perf.store.examples import EXAMPLES, VIEWS, columns
from perf.store.sandbox import Caps, Sandbox
from perf.ui import sql as sql_chart
from perf.ui.kit import link, report
from perf.ui.kit.data import store

CAPS = Caps(rows=10_000, seconds=5, memory_mib=512)


@st.cache_resource(show_spinner=False)
def sandbox() -> Sandbox:
    return Sandbox()


def plain(column: pa.ChunkedArray) -> pl.Series:
    """SQL can make types that no table or file format takes; those become text."""
    simple = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_string)
    if any(is_kind(column.type) for is_kind in simple):
        return pl.Series(column)
    if pa.types.is_decimal(column.type):
        return pl.Series(column.cast(pa.float64(), safe=False))
    values = column.to_pylist(maps_as_pydicts="lossy")
    return pl.Series([None if value is None else readable(value) for value in values], dtype=pl.String)


report.title("Ask it in SQL")
answer = st.container()
with st.container(horizontal=True):
    for name, example in EXAMPLES.items():
        link.page_link("pages/sql.py", name, "code", sql=example)
sql = link.one("sql", str) or next(iter(EXAMPLES.values()))
st.text_area("One SELECT, in DuckDB's SQL", height=150, **link.bound("sql", sql))
st.button("Run query", type="primary", icon=":material/play_arrow:")  # leaving the box is what runs it

try:
    with st.spinner("Running the query"):
        table, truncated, _ = sandbox().query(sql, CAPS, link.cut_off())
    frame = pl.DataFrame({name: plain(table[name]) for name in table.column_names})
except (InputError, OverflowError, ValueError) as error:
    with answer:
        report.answer("This query gave no answer.")
    st.code(str(error), language=None, wrap_lines=True)
else:
    report.rows(frame)
    with answer:
        count = counted(len(frame), "row")
        report.answer(
            f"The first {count}; the rest is beyond the limit." if truncated else f"This query gives {count}."
        )
    report.command(sql, drawn=False)
    if plot := sql_chart.bars(frame):
        report.chart(plot, "A bar for each row of the answer")
    report.table(frame)

report.note(
    f"Queries are read-only, reach no file, and stop at {CAPS.rows:,} rows, {CAPS.seconds:g} s or "
    f"{CAPS.memory_mib} MiB. Share downloads all of the rows. The filters do not apply here."
)
with st.expander("The views and their columns"):
    for view in VIEWS:
        st.markdown(f"**{view}**: {', '.join(columns(store(), view))}")
