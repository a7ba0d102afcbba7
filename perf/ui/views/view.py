"""The controls that pick a comparison, and the selections that they make."""

from dataclasses import dataclass, replace

import streamlit as st

from perf.spec.implementations import ADAPTERS
from perf.spec.workload import PHASES, WORKLOAD_SETTINGS
from perf.ui.kit import filters, link
from perf.ui.kit.data import store
from perf.ui.kit.text import glossary
from perf.ui.views.comparisons import Selection

PARAMETERS = ("phase", "rank", "baseline", "source", "implementation")
SOURCES = ("measured", "published", "imported")
PHASE_HELP = WORKLOAD_SETTINGS["phase"].help
# Defaults never depend on the data: a link that leaves one out must keep its meaning.
DEFAULT_IMPLEMENTATIONS = ("fused", "fused_reuse", "fused_adapter_dropout", "paper_fused")
LEADERBOARD_RANK = 384
RANK_LABELS = {"default": f"Any; paper's {LEADERBOARD_RANK}", "all": "Any"}
MAX_RANK_DIGITS = 9


@dataclass(frozen=True)
class View:
    phase: str
    rank: str
    baseline: str
    source: str
    implementations: list[str]

    def selections(self) -> dict[str, Selection]:
        return {
            source: Selection(
                source,
                self.phase,
                self.baseline,
                self.implementations or DEFAULT_IMPLEMENTATIONS,
                rank=self._rank_of(source),
                **filters.chosen(),  # type: ignore[arg-type]
            )
            for source in SOURCES
            if self.source in ("all", source)
        }

    def selection(self) -> Selection:
        """All of `selections` in one, which takes one query."""
        return replace(
            next(iter(self.selections().values())),
            source=None if self.source == "all" else self.source,
            published_rank=self._rank_of("published"),
        )

    def _rank_of(self, source: str) -> int | None:
        if self.rank == "default" and source == "published":
            return LEADERBOARD_RANK
        return None if self.rank in RANK_LABELS else int(self.rank)


def draw(*, with_rank: bool = True) -> View:
    view = View(
        phase=link.choice("phase", PHASES) or "gradient",
        rank=(link.one("rank", _rank) or "default") if with_rank else "all",
        baseline=link.choice("baseline", ADAPTERS) or "peft",
        source=link.choice("source", ["all", *SOURCES]) or "all",
        implementations=link.several("implementation", ADAPTERS),
    )
    ranks = list(dict.fromkeys([*RANK_LABELS, *map(str, store().distinct("rank")), view.rank]))
    meanings = glossary(ADAPTERS)

    phase, *rank, baseline, source, shown = st.columns([2, 3, 3, 2, 4] if with_rank else [2, 3, 2, 4])
    phase.selectbox("Phase", PHASES, help=PHASE_HELP, **link.bound("phase", view.phase, filters.DEPENDENT))
    if with_rank:
        rank[0].selectbox(
            "Rank", ranks, format_func=lambda r: RANK_LABELS.get(r, r), **link.bound("rank", view.rank)
        )
    baseline.selectbox("Baseline", ADAPTERS, help=meanings, **link.bound("baseline", view.baseline))
    source.selectbox("Source", ["all", *SOURCES], **link.bound("source", view.source, filters.DEPENDENT))
    shown.multiselect(
        "Implementations",
        list(dict.fromkeys([*ADAPTERS, *view.implementations])),
        placeholder=", ".join(DEFAULT_IMPLEMENTATIONS),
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
