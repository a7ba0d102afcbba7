"""Drawing that also keeps a record, so that downloads and links are of exactly what the page shows."""

from dataclasses import dataclass, field
from html import escape
from typing import Any, Literal

import polars as pl
import streamlit as st

from perf.formats import spreadsheet_value
from perf.ui.kit import link
from perf.ui.kit.plot import Plot
from perf.ui.kit.text import small_print

Kind = Literal["heading", "answer", "note", "command", "chart", "table", "html"]
ROWS_WITHOUT_SCROLLING = 25
LINK_COLUMN = "Result"
KEY = "_report"


@dataclass
class Report:
    title: str = "dorabench"
    blocks: list[tuple[Kind, Any]] = field(default_factory=list)
    frames: list[pl.DataFrame] = field(default_factory=list)  # what the charts are drawn from
    also_behind: list[pl.DataFrame] = field(default_factory=list)  # counts for a link, but is not downloaded


def begin() -> None:
    st.session_state[KEY] = Report()


def current() -> Report:
    return st.session_state.setdefault(KEY, Report())


def title(text: str) -> None:
    current().title = text
    st.title(text, anchor=False)


def heading(text: str, markdown: str | None = None) -> None:
    """For the project's own words only."""
    current().blocks.append(("heading", text))
    st.subheader(markdown or text, anchor=False)


def answer(text: str, *, is_html: bool = False) -> None:
    html = text if is_html else escape(text)
    current().blocks.insert(0, ("answer", html))
    st.html(f'<p style="font-size: 1.2rem; line-height: 1.5; margin: 0">{html}</p>')


def note(*sentences: str) -> None:
    if sentences:
        current().blocks.append(("note", " ".join(sentences)))
        small_print(*sentences)


def command(text: str, *, drawn: bool = True) -> None:
    current().blocks.append(("command", text))
    if drawn:
        st.code(text, language=None, wrap_lines=True)


def rows(frame: pl.DataFrame, *, downloaded: bool = True) -> None:
    (current().frames if downloaded else current().also_behind).append(frame)


def chart(plot: Plot, description: str) -> None:
    current().blocks.append(("chart", plot))
    st.vega_lite_chart(
        plot.data.to_arrow(compat_level=pl.CompatLevel.oldest()),
        plot.spec(),
        width="stretch",
        alt=description,
    )


def html(markup: str, cells: pl.DataFrame) -> None:
    """A table that is already HTML. `cells` stands for it in Markdown."""
    current().blocks.append(("html", (markup, cells)))
    st.html(markup)


def table(frame: pl.DataFrame, formats: dict[str, Any] | None = None, of: pl.DataFrame | None = None) -> None:
    """`formats` has printf formats or Streamlit's column types. Rows link to the results in `of`."""
    current().blocks.append(("table", frame))
    config = {
        name: st.column_config.NumberColumn(format=form) if isinstance(form, str) else form
        for name, form in (formats or {}).items()
    }
    # Streamlit's own download button writes what it is given.
    safe = {
        spreadsheet_value(column.name): [spreadsheet_value(cell) for cell in column]
        if column.dtype == pl.String
        else column
        for column in frame
    }
    if of is not None:
        safe = {LINK_COLUMN: link.result_urls(of.select("run_id", "workload_id").rows()), **safe}
        config[LINK_COLUMN] = st.column_config.LinkColumn(display_text="Open", width=60, pinned=True)
    height: Any = "auto" if len(frame) > ROWS_WITHOUT_SCROLLING else "content"
    st.dataframe(
        pl.DataFrame(safe).to_arrow(compat_level=pl.CompatLevel.oldest()),
        column_config=config,
        placeholder="",
        height=height,
    )
