"""Drawing that also keeps a record, so that downloads and links are of exactly what the page shows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import polars as pl
import streamlit as st
from markupsafe import Markup

from perf.formats import spreadsheet_value
from perf.ui.kit import link, markup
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
    downloaded: list[pl.DataFrame] = field(default_factory=list)
    digested: list[pl.DataFrame] = field(default_factory=list)  # a shared link notices when these change


class Figure(NamedTuple):
    value: str
    meaning: str
    source: str
    kind: str  # a class in style.css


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


def answer(text: str) -> None:
    """Plain text, or Markup."""
    current().blocks.insert(0, ("answer", text))
    st.html(markup.templates.answer(text))


def paragraph(text: str) -> None:
    """Like `answer`, but it keeps its place in a download."""
    current().blocks.append(("answer", text))
    st.html(markup.templates.answer(text))


def figures(entries: Sequence[Figure]) -> None:
    plain = pl.DataFrame([entry[:3] for entry in entries], ["Figure", "Meaning", "Source"], orient="row")
    html(markup.templates.figures(entries), plain)


def note(*sentences: str) -> None:
    if sentences:
        current().blocks.append(("note", " ".join(sentences)))
        small_print(*sentences)


def command(text: str, *, drawn: bool = True, language: str | None = None) -> None:
    current().blocks.append(("command", text))
    if drawn:
        st.code(text, language=language, wrap_lines=True)


def rows(frame: pl.DataFrame, *, downloaded: bool = True, digested: bool = True) -> None:
    """The stored rows that the page is drawn from."""
    if downloaded:
        current().downloaded.append(frame)
    if digested:
        current().digested.append(frame)


def chart(plot: Plot, description: str) -> None:
    current().blocks.append(("chart", (plot, description)))
    st.vega_lite_chart(
        plot.data.to_arrow(compat_level=pl.CompatLevel.oldest()),
        plot.spec(),
        width="stretch",
        alt=description,
    )


def html(drawn: Markup, cells: pl.DataFrame) -> None:
    """`cells` stands for it in Markdown."""
    current().blocks.append(("html", (drawn, cells)))
    st.html(drawn)


def wrapped_table(
    frame: pl.DataFrame,
    formats: Mapping[str, str] | None = None,
    of: pl.DataFrame | None = None,
    urls: Sequence[str] = (),
) -> None:
    """For up to a few hundred rows. No cell is cut, and on a phone each row becomes a list.

    `formats` has format strings, as in {:.2f}×. Rows link to the results in `of`, or to `urls`.
    """
    drawn = markup.table(frame, formats or {}, urls if of is None else _result_urls(of))
    html(drawn, markup.as_text(frame, formats or {}))


def _result_urls(results: pl.DataFrame) -> list[str]:
    return link.result_urls(results.select("run_id", "workload_id", pl.col("^gpu$")).to_dicts())


def table(frame: pl.DataFrame, formats: dict[str, Any] | None = None, of: pl.DataFrame | None = None) -> None:
    """A grid that scrolls, for any number of rows and columns.

    `formats` has printf formats or Streamlit's column types. Rows link to the results in `of`.
    """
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
        safe = {LINK_COLUMN: _result_urls(of), **safe}
        config[LINK_COLUMN] = st.column_config.LinkColumn(display_text="Open", width=60, pinned=True)
    height: Any = "auto" if len(frame) > ROWS_WITHOUT_SCROLLING else "content"
    st.dataframe(
        pl.DataFrame(safe).to_arrow(compat_level=pl.CompatLevel.oldest()),
        column_config=config,
        placeholder="",
        height=height,
    )
