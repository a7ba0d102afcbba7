"""A chart for a query's answer, where its form suggests one."""

import altair as alt
import polars as pl

from perf.ui.kit.charts import MAX_BARS, SERIES_COLORS, by_row, row_label, rows_plot
from perf.ui.kit.plot import Plot, design, slot

LABEL_CHARACTERS = 130


def bars(frame: pl.DataFrame) -> Plot | None:
    """The first fractional column, or else the last whole one, labelled by the columns before it."""
    numbers = [name for name, kind in frame.schema.items() if kind.is_numeric()]
    if not numbers or not 1 < len(frame) <= MAX_BARS:
        return None
    shown = next((name for name in numbers if frame[name].dtype.is_float()), numbers[-1])
    if not (place := frame.columns.index(shown)):
        return None
    texts = [", ".join(str(cell) for cell in row[:place] if cell is not None) for row in frame.rows()]
    labels = [row_label(index, text[:LABEL_CHARACTERS]) for index, text in enumerate(texts)]
    values = [value if abs(value or 0) < float("inf") else None for value in frame[shown].cast(pl.Float64)]
    data = pl.DataFrame({"label": labels, "value": values}, {"label": pl.String, "value": pl.Float64})
    return rows_plot(_design(), data, title=[shown])


@design
def _design() -> alt.TopLevelMixin:
    bars = by_row().mark_bar(size=10, color=SERIES_COLORS[0])
    return bars.encode(x=alt.X("value:Q", title=slot("title")), tooltip="value:Q")
