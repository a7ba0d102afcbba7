"""Text on the pages. What comes from links and result files stays text where Streamlit reads Markdown."""

import re
from collections.abc import Iterable
from html import escape

import streamlit as st

from perf.spec.implementations import IMPLEMENTATIONS


def glossary(implementations: Iterable[str]) -> str:
    return "\n".join(f"- `{name}`: {IMPLEMENTATIONS[name].meaning}" for name in implementations)


def code(text: object) -> str:
    """A code span: escaping alone would still let addresses become links and :names: emoji."""
    line = " ".join(str(text).splitlines())
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}"


def small_print(*sentences: str) -> None:
    """A caption that is not Markdown."""
    if sentences:
        st.html(f'<p style="font-size: 0.875rem; opacity: 0.7; margin: 0">{escape(" ".join(sentences))}</p>')


def caution(text: str) -> None:
    """A warning that is not Markdown."""
    with st.container(border=True, horizontal=True, wrap=False):
        st.markdown(":orange[:material/warning:]", width="content")
        st.text(text, width="stretch")


def listed(words: Iterable[str]) -> str:
    *others, last = dict.fromkeys(words)
    return f"{', '.join(others)} and {last}" if others else last
