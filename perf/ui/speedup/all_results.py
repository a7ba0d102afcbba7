"""The home page's view of every stored speedup, whatever its settings."""

from collections.abc import Sequence

import polars as pl
import streamlit as st

from perf.store.comparisons import (
    AT_THE_LEADERBOARDS_RANK,
    LEADERBOARD_RANK,
    WITHOUT_EXTRAS,
    Selection,
    pairs,
)
from perf.ui import comparisons
from perf.ui.comparisons import chart
from perf.ui.kit import filters, link, report
from perf.ui.kit.data import snapshot, store
from perf.ui.kit.text import PHASE_TITLES, SOURCES, glossary, title_of
from perf.ui.speedup import cards
from perf.workload.implementations import ADAPTERS, RUNNABLE
from perf.workload.models import linear_features
from perf.workload.setting import Row

CONTROLS = ("phase", "rank", "baseline", "source", "implementation")
PARAMETERS = (*CONTROLS, "extras")
# Defaults never depend on the data: a link that leaves one out must keep its meaning.
FUSED_ONES = ("fused", "fused_reuse", "fused_adapter_dropout", "paper_fused")
RANKS = {"default": f"Any; the paper's {LEADERBOARD_RANK}", "all": "Any"}
EXTRAS = {"off": "Real models", "on": "Single layers and widened products too"}


def _names_a_layer() -> bool:
    return any(map(linear_features, filters.chosen()["model"]))


def _matching(
    extras: bool,
    phase: str = "gradient",
    rank: str = "default",
    baseline: str = "peft",
    source: str = "all",
    names: Sequence[str] = FUSED_ONES,
) -> pl.DataFrame:
    where = {"phase": [phase], "rank": [] if rank in RANKS else [int(rank)], **filters.chosen()}
    where["source"] = [] if source == "all" else [source]
    conditions = {AT_THE_LEADERBOARDS_RANK: rank == "default", WITHOUT_EXTRAS: not extras}
    others = [name for name in names if name != baseline]
    selection = Selection(others, [baseline], where, [sql for sql, holds in conditions.items() if holds])
    return pl.DataFrame(pairs(snapshot(), selection, comparisons.MAX_ROWS))


def draw() -> None:
    top = st.container()
    with st.container(horizontal=True, key="controls"):  # unlike columns, these wrap before their text is cut
        phase = link.select("phase", "Phase", PHASE_TITLES)
        named = [
            text for text in link.values("rank") if text.isascii() and text.isdecimal() and len(text) < 10
        ]
        rank = link.select(
            "rank", "Rank", RANKS | {str(r): str(r) for r in (*store().distinct("rank"), *named)}
        )
        baseline = link.select("baseline", "Baseline", {name: title_of(name) for name in ADAPTERS})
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
        link.spell_out("implementation", names or FUSED_ONES)
    usual = "on" if _names_a_layer() or not link.values("job") else "off"
    extras = link.tabs("extras", "Shipped results", EXTRAS, usual) == "on"
    frame = _matching(extras, phase, rank, baseline, source, names or FUSED_ONES)
    report.rows(frame)
    rows = comparisons.of_frame(frame)
    with top:
        timed = PHASE_TITLES[phase].lower()
        report.answer(
            f"Timed: {timed}." if frame["speedup"].count() else "No stored speedup matches this selection."
        )
        report.figures(cards.cards(rows, newest_alone=False))

    if not frame.filter(source="measured")["speedup"].count():
        st.info("No measured result matches this selection.")
        form = {f"run_{name}": values[:1] for name, values in filters.chosen().items()}
        form |= {"run_phase": [phase], "run_rank": [] if rank in RANKS else [rank]}
        form["run_impl"] = [
            name for name in dict.fromkeys(["peft", baseline, *names]) if name in RUNNABLE and names
        ]
        preset = None if _names_a_layer() else "typical"
        link.page_link("pages/run.py", "Run this benchmark", "play_circle", run_preset=preset, **form)
    if (phase, baseline) == ("inference", "peft") and "measured" in frame["source"]:
        report.note("PEFT can cache its norm for inference, so its cached DoRA is the fair baseline here.")
    _draw_rows(rows)


def draw_others(shown: Sequence[Row]) -> None:
    """What else the filters select, under one kind of job."""
    keys = ["run_id", "workload_id", "gpu"]
    seen = pl.DataFrame(
        [[row[key] for key in keys] for row in shown], dict.fromkeys(keys, pl.String), orient="row"
    )
    frame = _matching(_names_a_layer()).join(seen, on=keys, how="anti", maintain_order="left")
    report.rows(frame)
    if rows := comparisons.of_frame(frame):
        report.heading("Other results for these filters")
        _draw_rows(rows)


def _draw_rows(rows: Sequence[Row]) -> None:
    if rows:
        chart.draw(rows)
        comparisons.draw_table([row for part in chart.by_origin(rows).values() for row in part])
        is_cut = len(rows) < sum({row["source"]: row["matches"] for row in rows}.values())
        report.note(
            "Each row is the newest run of its configuration. Speedups on different hardware do not compare.",
            "Where there are too many, the fastest, the slowest and the failed are listed."
            if is_cut
            else None,
        )
