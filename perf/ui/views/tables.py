"""The ranked table."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from perf.formats import spreadsheet_value
from perf.ui.views.comparisons import shared_facts

FAILURES = {"mismatch": "failed its check", "error": "crashed", None: "was not in this run"}
# One stalled sample of a short workload can spread the ends by many powers of ten.
WIDEST_INTERVAL = 100
SHOWN = (
    *("name", "gpu", "implementation", "facts", "speedup", "speedup_low", "speedup_high"),
    *("status", "message", "baseline_status", "baseline_message"),
)


def ranked_table(frame: pl.DataFrame, baseline: str) -> pl.DataFrame:
    shared, rows = shared_facts(frame), frame.select(SHOWN).to_dicts()
    columns: dict[str, list[Any]] = {
        "#": [place if row["speedup"] else None for place, row in enumerate(rows, 1)],
        "Model": [row["name"] for row in rows],
        "GPU": [row["gpu"] for row in rows],
        "Implementation": [row["implementation"] for row in rows],
        "Speedup": [row["speedup"] for row in rows],
        "95% interval": [interval(row["speedup_low"], row["speedup_high"]) for row in rows],
        "Time (ms)": _amounts(frame["time_ms"], frame["status"]),
        f"{baseline} (ms)": _amounts(frame["baseline_time_ms"], frame["baseline_status"]),
        "Peak (MiB)": _amounts(frame["peak_mib"], frame["status"]),
        f"{baseline} (MiB)": _amounts(frame["baseline_peak_mib"], frame["baseline_status"]),
    }
    optional = {
        "Settings": [", ".join(fact for fact in row["facts"] if fact not in shared) for row in rows],
        "Note": [_note(row, baseline) for row in rows],
    }
    columns |= {name: cells for name, cells in optional.items() if any(cells)}
    # The table has a download button.
    return pl.DataFrame({name: list(map(spreadsheet_value, cells)) for name, cells in columns.items()})


def interval(low: float | None, high: float) -> str | None:
    if low is None:
        return None
    return "too noisy" if high > WIDEST_INTERVAL * low else f"{low:.2f}–{high:.2f}"


def _amounts(values: pl.Series, statuses: pl.Series) -> list[str | None]:
    """Text, so that a cell can say why it has no number, and padded, so that the text sorts as numbers do."""
    known = values.drop_nulls().to_list()
    smallest = min(known, default=0)
    decimals = 0 if smallest >= 100 else 1 if smallest >= 10 else 2
    width = len(f"{max(known, default=0):,.{decimals}f}")
    return [
        "out of memory" if status == "oom" else None if value is None else f"{value:{width},.{decimals}f}"
        for value, status in zip(values, statuses, strict=True)
    ]


def _note(row: Mapping[str, Any], baseline: str) -> str:
    notes = []
    for side, name in (("", row["implementation"]), ("baseline_", baseline)):
        status, message = row[f"{side}status"], row[f"{side}message"]
        if status in FAILURES:
            notes.append(f"{name} {FAILURES[status]}.")
        if message and status != "oom":
            notes.append(message)
    return " ".join(dict.fromkeys(notes))
