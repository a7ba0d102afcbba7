"""The controls that pick a comparison, and the selections that they make."""

from dataclasses import dataclass

import streamlit as st

from perf.store.comparisons import Selection
from perf.ui.kit import filters, link
from perf.ui.kit.data import store
from perf.ui.kit.text import PHASE_TITLES, glossary, title_of
from perf.workload.implementations import ADAPTERS
from perf.workload.settings import PHASES, WORKLOAD_SETTINGS

PARAMETERS = ("phase", "rank", "baseline", "source", "implementation")
SOURCES = ("measured", "published", "imported")
PHASE_HELP = WORKLOAD_SETTINGS["phase"].help
# Defaults never depend on the data: a link that leaves one out must keep its meaning.
DEFAULT_IMPLEMENTATIONS = ("fused", "fused_reuse", "fused_adapter_dropout", "paper_fused")
LEADERBOARD_RANK = 384
RANK_LABELS = {"default": f"Any; the paper's {LEADERBOARD_RANK}", "all": "Any"}
MAX_RANK_DIGITS = 9


@dataclass(frozen=True)
class View:
    phase: str
    rank: str
    baseline: str
    source: str
    implementations: list[str]

    def selection(self) -> Selection:
        return Selection(
            None if self.source == "all" else self.source,
            self.phase,
            self.baseline,
            self.implementations or DEFAULT_IMPLEMENTATIONS,
            rank=None if self.rank in RANK_LABELS else int(self.rank),
            published_rank=LEADERBOARD_RANK if self.rank == "default" else None,
            **filters.chosen(),  # type: ignore[arg-type]
        )


DEFAULT = View(phase="gradient", rank="default", baseline="peft", source="all", implementations=[])


def draw(*, with_rank: bool = True) -> View:
    view = View(
        phase=link.choice("phase", PHASES) or DEFAULT.phase,
        rank=(link.one("rank", _rank) or DEFAULT.rank) if with_rank else "all",
        baseline=link.choice("baseline", ADAPTERS) or DEFAULT.baseline,
        source=link.choice("source", ["all", *SOURCES]) or DEFAULT.source,
        implementations=link.several("implementation", ADAPTERS),
    )
    meanings = glossary(ADAPTERS)
    # Unlike columns, these wrap before their text is cut.
    with st.container(horizontal=True, key="controls"):
        phase = link.bound("phase", view.phase, filters.DEPENDENT)
        st.selectbox("Phase", PHASES, format_func=PHASE_TITLES.__getitem__, help=PHASE_HELP, **phase)
        if with_rank:
            ranks = list(dict.fromkeys([*RANK_LABELS, *map(str, store().distinct("rank")), view.rank]))
            st.selectbox(
                "Rank", ranks, format_func=lambda r: RANK_LABELS.get(r, r), **link.bound("rank", view.rank)
            )
        st.selectbox(
            "Baseline", ADAPTERS, format_func=title_of, help=meanings, **link.bound("baseline", view.baseline)
        )
        source = link.bound("source", view.source, filters.DEPENDENT)
        st.selectbox("Source", ["all", *SOURCES], format_func=str.capitalize, **source)
        st.multiselect(
            "Implementations",
            list(dict.fromkeys([*ADAPTERS, *view.implementations])),
            format_func=title_of,
            placeholder="The fused ones",
            select_all=False,
            help=meanings,
            **link.bound("implementation", view.implementations, filters.DEPENDENT),
        )
    link.spell_out("implementation", view.implementations or DEFAULT_IMPLEMENTATIONS)
    return view


def _rank(text: str) -> str:
    if text in RANK_LABELS:
        return text
    if not text.isdecimal() or len(text) > MAX_RANK_DIGITS:
        raise ValueError(text)
    return str(int(text))
