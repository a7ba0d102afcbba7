"""Any frame of comparisons on a page: its sentence, its chart with the small print, and its table."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl
import streamlit as st
from markupsafe import Markup

from perf.ui.kit import charts, link, report
from perf.ui.kit.text import PHASE_TITLES, interval, listed, span, title_of
from perf.ui.views import speedup_chart
from perf.ui.views.comparisons import shared_facts
from perf.workload.implementations import implementation
from perf.workload.setting import Row

MAX_NAMED_DEVICES = 6
WIDENED = (
    "This CPU only emulates half precision, and the torch_widened back end runs those products in fp32 "
    "instead. That gain is real, but not from fusing DoRA."
)
PAPERS_BASELINE = "In the paper, PEFT's DoRA is the authors' copy of PEFT 0.18's norm, not an installed PEFT."
FAILURES = {"mismatch": "failed its check", "error": "crashed", None: "was not in this run"}
# Converting a frame's other columns to Python would take most of a click.
SHOWN = (
    *("name", "gpu", "implementation", "baseline", "facts", "source", "origin", "widened"),
    *("run_id", "workload_id"),
    *("speedup", "speedup_low", "speedup_high", "time_ms", "baseline_time_ms", "lora_time_ms"),
    *("peak_mib", "baseline_peak_mib", "status", "message", "baseline_status", "baseline_message"),
)


def headline(frame: pl.DataFrame, phase: str, baseline: str) -> Markup | None:
    """How much faster, than what, on which hardware. None if no row has a speedup."""
    write = {"measured": _measured, "published": _published, "imported": _imported}
    timed = frame.drop_nulls("speedup")
    clauses = [
        clause(part, baseline) for source, clause in write.items() if len(part := timed.filter(source=source))
    ]
    return Markup("{}: {}.").format(PHASE_TITLES[phase], Markup("; ").join(clauses)) if clauses else None


def _measured(frame: pl.DataFrame, baseline: str) -> Markup:
    # Widened products gain from the CPU, not from fusion, so they speak only when nothing else can.
    like_for_like = frame.filter(~pl.col("widened"))
    caveat = "" if len(like_for_like) else ", partly by widening emulated products to fp32"
    frame = like_for_like if len(like_for_like) else frame
    entries = [implementation(name) for name in frame["implementation"].unique(maintain_order=True)]
    ours = len(entries) > 1 and all(entry.fused and entry.is_dora for entry in entries)
    subject = "fused DoRA" if ours else listed(entry.title for entry in entries)
    return Markup("{} measured {} the speed of {} on {}{}").format(
        subject, _range(frame), implementation(baseline).title, _hardware(frame), caveat
    )


def _published(frame: pl.DataFrame, baseline: str) -> Markup:
    subject, against = (
        listed(implementation(name).published_title or name for name in names)
        for names in (frame["implementation"], [baseline])
    )
    return Markup("the paper reports {} for {} over {} on {}").format(
        _range(frame), subject, against, _hardware(frame)
    )


def _imported(frame: pl.DataFrame, baseline: str) -> Markup:
    subject = listed(implementation(name).title for name in frame["implementation"])
    return Markup("imported results show {} for {} over {} on {}").format(
        _range(frame), subject, implementation(baseline).title, _hardware(frame)
    )


def _range(frame: pl.DataFrame) -> Markup:
    return Markup("<strong>{}×</strong>").format(span(frame["speedup"]))


def _hardware(frame: pl.DataFrame) -> str:
    names = frame["gpu"].fill_null("an unknown device").unique().sort()
    return listed(names) if len(names) <= MAX_NAMED_DEVICES else f"{len(names)} kinds of device"


def by_origin(frame: pl.DataFrame) -> Iterator[tuple[str, pl.DataFrame]]:
    for origin in speedup_chart.MARKS:
        if len(part := frame.filter(origin=origin)):
            yield origin, part


def labelled(rows: Sequence[Row]) -> list[list[str]]:
    """For each row its model and hardware, and then what tells it from others of the same."""
    facts = [[title_of(row["implementation"]), *row["facts"]] for row in rows]
    namesakes = defaultdict(list)
    for row, own in zip(rows, facts, strict=True):
        namesakes[row["name"], row["gpu"]].append(set(own))
    return [
        [
            f"{row['name']} · {row['gpu']}",
            ", ".join(
                fact for fact in own if not all(fact in other for other in namesakes[row["name"], row["gpu"]])
            ),
        ]
        for row, own in zip(rows, facts, strict=True)
    ]


def shared_settings(origin: str, frame: pl.DataFrame) -> str:
    """What the points of one origin have in common, and whether that is all."""
    titles = list(dict.fromkeys(map(title_of, frame["implementation"])))
    shared = [*(titles if len(titles) == 1 else []), *shared_facts(frame)]
    differ = "other settings differ, as tooltips and the table say" * (frame["facts"].n_unique() > 1)
    return f"{speedup_chart.MARKS[origin].title}: {'; '.join(filter(None, [', '.join(shared), differ]))}."


def draw_chart(frame: pl.DataFrame, baseline: str) -> None:
    lines, notes = [], []
    for origin, timed in by_origin(frame.drop_nulls("speedup")):
        drawn = timed.head(charts.MAX_BARS)
        rows = drawn.select(SHOWN).to_dicts()
        lines += [(label, [row]) for label, row in zip(labelled(rows), rows, strict=True)]
        notes.append(shared_settings(origin, drawn))
        if len(drawn) < len(timed):
            notes.append(f"The top {len(drawn)} of {timed['matches'][0]:,} {timed['source'][0]} are drawn.")
    if not lines:
        st.info(f"No run here has times for both an implementation and `{baseline}`. The table says why.")
        return
    title = implementation(baseline).title
    report.chart(speedup_chart.speedup_plot(lines, title), f"Speedup over {title}, by model and hardware")
    if any(row["widened"] for _, (row,) in lines):
        notes.append(f"Pale points: {WIDENED}")
    report.note(*notes)


def draw_table(frame: pl.DataFrame, baseline: str) -> None:
    for origin, part in by_origin(frame):
        if len(part) < len(frame):
            report.heading(speedup_chart.MARKS[origin].title)
        table = ranked_table(part, baseline)
        amounts = dict.fromkeys((name for name in table.columns if name.endswith(("(ms)", "(MiB)"))), "{}")
        report.table(
            table,
            {"Speedup": "{:.2f}×", "95% interval": "{}", **amounts},
            urls=link.result_urls(part.to_dicts()),
        )
        notes = [f"Every row: {', '.join(shared)}."] if (shared := shared_facts(part)) else []
        if frame["source"].eq(part["source"][0]).sum() < (matches := part["matches"][0]):
            notes.append(f"Of {matches:,} matches, the fastest, slowest and failed are listed.")
        report.note(*notes)


def ranked_table(frame: pl.DataFrame, baseline: str) -> pl.DataFrame:
    shared, rows = shared_facts(frame), frame.select(SHOWN).to_dicts()
    columns: dict[str, list[Any]] = {
        "#": [place if row["speedup"] else None for place, row in enumerate(rows, 1)],
        "Model": [row["name"] for row in rows],
        "Hardware": [row["gpu"] for row in rows],
        "Implementation": [row["implementation"] for row in rows],
        "Speedup": [row["speedup"] for row in rows],
        "95% interval": [interval(row["speedup_low"], row["speedup_high"]) for row in rows],
        "Time (ms)": [amount(row["time_ms"], row["status"]) for row in rows],
        f"{baseline} (ms)": [amount(row["baseline_time_ms"], row["baseline_status"]) for row in rows],
        "Peak (MiB)": [amount(row["peak_mib"], row["status"]) for row in rows],
        f"{baseline} (MiB)": [amount(row["baseline_peak_mib"], row["baseline_status"]) for row in rows],
    }
    optional = {
        "Settings": [", ".join(fact for fact in row["facts"] if fact not in shared) for row in rows],
        "Note": [failure_note(row) for row in rows],
    }
    return pl.DataFrame(columns | {name: cells for name, cells in optional.items() if any(cells)})


def amount(value: float | None, status: str | None) -> str | None:
    """Text, so that a cell can say why it has no number."""
    if status == "oom":
        return "out of memory"
    if value is None:
        return None
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def failure_note(row: Row) -> str:
    notes = []
    for side, name in (("", row["implementation"]), ("baseline_", row["baseline"])):
        status, message = row[f"{side}status"], row[f"{side}message"]
        if status in FAILURES:
            notes.append(f"{name} {FAILURES[status]}.")
        if message and status != "oom":
            notes.append(message)
    return " ".join(dict.fromkeys(notes))
