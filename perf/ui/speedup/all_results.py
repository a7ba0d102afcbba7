"""The home page's view of every stored speedup, whatever its settings."""

import re
from collections.abc import Sequence

import polars as pl
import streamlit as st

from perf.store import comparisons as queries
from perf.ui import comparisons
from perf.ui.comparisons import chart
from perf.ui.kit import filters, link, report
from perf.ui.kit.data import snapshot, store
from perf.ui.kit.text import PHASE_TITLES, SOURCES, glossary, title_of
from perf.ui.speedup import cards
from perf.workload.implementations import (
    ADAPTERS,
    DORA,
    LINEUPS,
    LORA,
    PAPERS_KERNELS,
    RUNNABLE,
)
from perf.workload.models import linear_features
from perf.workload.setting import Row

CONTROLS = ("phase", "rank", "baseline", "source", "implementation")
PARAMETERS = (*CONTROLS, "extras")
# Defaults never depend on the data: a link that leaves one out must keep its meaning.
FUSED_ONES = {DORA: ("fused", *LINEUPS[DORA][2:], PAPERS_KERNELS), LORA: LINEUPS[LORA][2:]}
RANKS = {"default": f"Any; the paper's {queries.LEADERBOARD_RANK}", "all": "Any"}
EXTRAS = {"off": "Real models", "on": "Single layers and widened products too"}


def _names_a_layer() -> bool:
    return any(map(linear_features, filters.chosen()["model"]))


def _matching(where: Row, names: Sequence[str], baseline: str, rank: str, extras: bool) -> pl.DataFrame:
    where = {**where, **filters.chosen(), "rank": [] if rank in RANKS else [int(rank)]}
    holds = {queries.AT_THE_LEADERBOARDS_RANK: rank == "default", queries.WITHOUT_EXTRAS: not extras}
    others = [name for name in names if name != baseline]
    selection = queries.Selection(others, [baseline], where, list(filter(holds.get, holds)))
    return pl.DataFrame(queries.pairs(snapshot(), selection, comparisons.MAX_ROWS))


def draw() -> None:
    top, fused, stock = st.container(), FUSED_ONES[comparisons.method()], LINEUPS[comparisons.method()].stock
    with st.container(horizontal=True, key="controls"):  # unlike columns, these wrap before their text is cut
        phase = link.select("phase", "Phase", PHASE_TITLES)
        ranks = [*store().distinct("rank"), *filter(re.compile("[0-9]{1,9}").fullmatch, link.values("rank"))]
        rank = link.select("rank", "Rank", RANKS | {str(rank): str(rank) for rank in ranks})
        baseline = link.select("baseline", "Baseline", {name: title_of(name) for name in ADAPTERS}, stock)
        source = link.select("source", "Source", SOURCES)
        names = link.several("implementation", ADAPTERS)
        st.multiselect(
            "Implementations",
            list(dict.fromkeys([*ADAPTERS, *names])),
            format_func=title_of,
            placeholder="The fused ones",
            select_all=False,
            help=glossary(ADAPTERS),
            **link.bound("implementation", names),
        )
        link.spell_out("implementation", names or fused)
    extras = link.tabs("extras", "Shipped results", EXTRAS, "on" if _names_a_layer() else "off") == "on"
    where = {"phase": [phase], "source": [] if source == "all" else [source]}
    report.rows(frame := _matching(where, names or fused, baseline, rank, extras))
    rows = comparisons.of_frame(frame)
    with top:
        timed = f"Timed: {PHASE_TITLES[phase].lower()}."
        report.answer(timed if frame["speedup"].count() else "No stored speedup matches this selection.")
        report.figures(cards.cards(rows, newest_alone=False))

    if not frame.filter(source="measured")["speedup"].count():
        st.info("No measured result matches this selection.")
        wanted = [name for name in dict.fromkeys([baseline, *names]) if names and name in RUNNABLE]
        sizes = {
            "run_rank": None if rank in RANKS else rank,
            "run_preset": None if _names_a_layer() else "typical",
        }
        link_to_run("Run this benchmark", run_phase=phase, run_impl=wanted, **sizes)
    if (phase, baseline) == ("inference", "peft") and "measured" in frame["source"]:
        report.note("PEFT can cache its norm for inference, so its cached DoRA is the fair baseline here.")
    _draw_rows(rows)


def link_to_run(label: str, **form: object) -> None:
    filtered = {f"run_{name}": values[:1] for name, values in filters.chosen().items()}
    link.page_link("pages/run.py", label, "play_circle", **filtered, **form)


def draw_others(shown: Sequence[Row]) -> None:
    """What else the filters select, under one kind of job."""
    fused, stock = FUSED_ONES[comparisons.method()], LINEUPS[comparisons.method()].stock
    frame = _matching({"phase": ["gradient"]}, fused, stock, "default", _names_a_layer())
    seen = [f"{row['run_id']} {row['workload_id']}" for row in shown]
    frame = frame.filter(~pl.format("{} {}", "run_id", "workload_id").is_in(seen))
    report.rows(frame)
    if rows := comparisons.of_frame(frame):
        report.heading("Other results for these filters")
        _draw_rows(rows)


def _draw_rows(rows: Sequence[Row]) -> None:
    if rows:
        chart.draw(rows)
        comparisons.draw_table([row for part in chart.by_origin(rows).values() for row in part])
        if comparisons.is_cut(rows):
            report.note("Too many results match, so the fastest, the slowest and the failed are listed.")
        report.note("Each row is the newest run of its kind. Speedups on different hardware do not compare.")
