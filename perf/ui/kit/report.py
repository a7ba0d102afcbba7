"""Drawing that also keeps a record, so that downloads and links are of exactly what the page shows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import polars as pl
import streamlit as st
from markupsafe import Markup

from perf.ui.kit import markup
from perf.ui.kit.plot import Plot
from perf.ui.kit.text import small_print

Kind = Literal["heading", "answer", "note", "command", "chart", "html"]
MAX_TABLE_ROWS = 300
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


def heading(text: str) -> None:
    """For the project's own words only."""
    current().blocks.append(("heading", text))
    st.subheader(text, anchor=False)


def answer(text: str) -> None:
    """Plain text, or Markup."""
    current().blocks.insert(0, ("answer", text))
    st.html(markup.templates.answer(text))


def paragraph(text: str) -> None:
    """Like `answer`, but it keeps its place in a download."""
    current().blocks.append(("answer", text))
    st.html(markup.templates.answer(text))


def figures(entries: Sequence[Figure]) -> None:
    if entries:
        plain = pl.DataFrame([entry[:3] for entry in entries], ["Figure", "Meaning", "Source"], orient="row")
        html(markup.templates.figures(entries), plain)


def note(*sentences: str | None) -> None:
    if text := " ".join(filter(None, sentences)):
        current().blocks.append(("note", text))
        small_print(text)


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


def table(frame: pl.DataFrame, formats: Mapping[str, str] | None = None, urls: Sequence[str] = ()) -> None:
    """No cell is cut, and on a phone each row becomes a list. `formats` has strings such as {:.2f}×."""
    shown = frame.head(MAX_TABLE_ROWS)
    html(markup.table(shown, formats or {}, urls), markup.as_text(shown, formats or {}))
    if len(shown) < len(frame):
        note(f"These are the first {len(shown)} of {len(frame):,} rows.")
