"""Text on the pages. What comes from links and result files stays text where Streamlit reads Markdown."""

import re
from collections.abc import Iterable, Mapping
from html import escape

import streamlit as st

PHASE_HELP = "gradient: forward and backward. inference: forward only. step: with the optimizer too."


def glossary(meanings: Mapping[str, str]) -> str:
    return "\n".join(f"- `{name}`: {meaning}" for name, meaning in meanings.items())


def code(text: object) -> str:
    """A code span: escaping alone would still let addresses become links and :names: emoji."""
    line = " ".join(str(text).splitlines())
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}"


def small_print(*sentences: str) -> None:
    """A caption that is not Markdown."""
    if sentences:
        st.html(f'<p style="font-size: 0.875rem; opacity: 0.7; margin: 0">{escape(" ".join(sentences))}</p>')


def listed(words: Iterable[str]) -> str:
    *others, last = dict.fromkeys(words)
    return f"{', '.join(others)} and {last}" if others else last
