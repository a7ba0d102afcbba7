"""Which of an import's rows are here already, published or stored."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from perf.errors import InputError
from perf.store.database import Store

Row = dict[str, Any]
NEW, STORED, PUBLISHED = "new", "already stored", "already published"
KEY = ("run_id", "workload_id", "implementation")


def key(row: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(row[name] for name in KEY)


def match_published(rows: list[Row], published: Sequence[Row]) -> list[str]:
    """By their figures, since ids differ. The rest of a published run joins it, for its baseline."""

    def settings(row: Row) -> tuple[Any, ...]:
        return tuple(
            row[name] for name in ("model", "gpu", "seq_len", "rank", "phase", "implementation", "status")
        )

    alike = defaultdict(list)
    for row in published:
        alike[settings(row)].append(row)
    twins = [
        next((other for other in alike[settings(row)] if _same_figure(row, other)), None) for row in rows
    ]
    runs = {row["run_id"]: twin["run_id"] for row, twin in zip(rows, twins, strict=True) if twin}
    outcomes = []
    for row, twin in zip(rows, twins, strict=True):
        # A row without a figure can only be known by the company it keeps.
        blank_twin = runs and not _figures(row) and any(not _figures(other) for other in alike[settings(row)])
        row["run_id"] = runs.get(row["run_id"], row["run_id"])
        outcomes.append(PUBLISHED if twin or blank_twin else NEW)
    return outcomes


def _figures(row: Row) -> dict[str, float]:
    """A published time is a mean."""
    time_ms = statistics.fmean(row["samples_ms"]) if row["samples_ms"] else row["time_ms"]
    figures = {"time_ms": time_ms, "tflops": row["reported_tflops_per_gpu"]}
    return {name: value for name, value in figures.items() if value}


def _same_figure(row: Row, published: Row) -> bool:
    """To the two decimals that were published."""
    own, theirs = _figures(row), _figures(published)
    alike = [
        abs(own[name] - theirs[name]) <= min(0.0051, 1e-3 * theirs[name])
        for name in own.keys() & theirs.keys()
    ]
    return bool(alike) and all(alike)


def match_stored(rows: list[Row], outcomes: list[str], store: Store) -> list[str]:
    sql = "SELECT run_id, workload_id, implementation, gpu, n, import_id FROM results WHERE run_id IN $runs"
    stored = {key(row): row for row in store.at(None).rows(sql, runs=list({row["run_id"] for row in rows}))}
    imported = {
        row["run_id"]: row["import_id"] for row in stored.values() if row["run_id"].startswith("imported-")
    }
    seen: dict[tuple[str, ...], Row] = {}
    settled = []
    for row, outcome in zip(rows, outcomes, strict=True):
        twin = stored.get(key(row))
        if row["run_id"] in imported and (twin is None or (twin["gpu"], twin["n"]) != (row["gpu"], row["n"])):
            raise InputError(
                f"{row['tags'].get('file')} holds a run that is already imported, with other settings or "
                f"fewer steps. To replace it, first remove import {imported[row['run_id']]}. Nothing was "
                "stored."
            )
        earlier = seen.setdefault(key(row), row)
        if outcome == NEW and earlier["time_ms"] != row["time_ms"]:
            raise InputError(
                f"{row['tags'].get('file')} has two times for {row['implementation']} on one workload in one "
                "run. Give each run its own run_id. Nothing was stored."
            )
        settled.append(STORED if outcome == NEW and (twin or earlier is not row) else outcome)
    return settled
