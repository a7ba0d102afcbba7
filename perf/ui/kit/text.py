"""Text on the pages. What comes from links and result files stays text where Streamlit reads Markdown."""

import re
from collections.abc import Iterable

import streamlit as st

from perf.ui.kit.markup import templates
from perf.workload.implementations import IMPLEMENTATIONS, implementation
from perf.workload.setting import Row
from perf.workload.settings import WORKLOAD_SETTINGS, model_label, settings_labels

PHASE_TITLES = {"gradient": "Forward and backward", "inference": "Inference", "step": "Training step"}
SOURCES = {name: name.capitalize() for name in ("all", "measured", "published", "imported")}
COLUMN_TITLES = {
    **{setting.column: setting.title for setting in WORKLOAD_SETTINGS.values()},
    **{f"{name.lower()}_version": name for name in ("Python", "Triton", "PEFT", "transformers", "dorabench")},
    **{"torch_version": "PyTorch", "gpu": "Hardware", "machine_id": "Machine", "num_gpus": "GPUs"},
    **{"global_batch": "Sequences in an iteration", "created_at": "Started (UTC)"},
}
# With the ends of its interval further apart than this factor, a ratio that may be 1 says next to nothing.
WIDEST_INTERVAL, TOO_NOISY = 3, "too noisy"


def title_of(name: str) -> str:
    """An implementation's, for a legend, a table or a control."""
    return implementation(name).label


def column_title(name: str) -> str:
    """A tag keeps its prefix, since it could be called as any other column is."""
    return COLUMN_TITLES.get(name) or (
        name if name.startswith("tag") else sentence_case(name.replace("_", " "))
    )


def glossary(implementations: Iterable[str]) -> str:
    entries = [IMPLEMENTATIONS[name] for name in implementations]
    return "\n".join(f"- **{entry.label}** (`{entry.name}`): {entry.meaning}" for entry in entries)


def described(row: Row) -> str:
    """A workload and its hardware in words."""
    phase = PHASE_TITLES.get(row["phase"], "").lower()
    facts = ", ".join(filter(None, [phase, *settings_labels(row)]))
    return f"{model_label(row)} on {row['gpu'] or 'unknown hardware'}: {facts}".removesuffix(": ")


def interval(low: float | None, high: float) -> str | None:
    if low is None:
        return None
    return TOO_NOISY if high > WIDEST_INTERVAL * low and low <= 1 <= high else f"{low:.2f}–{high:.2f}"


def span(values: Iterable[float], form: str = "{:.2f}") -> str:
    """From the least to the greatest, or one figure where they read the same."""
    ordered = sorted(values)
    return "–".join(dict.fromkeys(map(form.format, (ordered[0], ordered[-1]))))


def unbroken(text: str) -> str:
    """A number stays on one line with its unit."""
    return re.sub(r"(?<=\d) (?=(m?s|GiB)\b)", "\N{NO-BREAK SPACE}", text)


def sentence_case(text: str) -> str:
    """Unlike str.capitalize, it leaves DoRA and CPU as they are."""
    return text[:1].upper() + text[1:]


def code(text: object) -> str:
    """A code span: escaping alone would still let addresses become links and :names: emoji."""
    line = " ".join(str(text).splitlines())
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}"


def small_print(*sentences: str) -> None:
    """A caption that is not Markdown."""
    if sentences:
        st.html(templates.small_print(" ".join(sentences)))


def caution(text: str) -> None:
    """A warning that is not Markdown."""
    with st.container(border=True, horizontal=True, wrap=False):
        st.markdown(":orange[:material/warning:]", width="content")
        st.text(text, width="stretch")


def refusal(heading: str, cause: object) -> None:
    """`cause` may hold a visitor's text, so it is not Markdown."""
    st.error(heading, icon=":material/error:")
    st.text(str(cause))
