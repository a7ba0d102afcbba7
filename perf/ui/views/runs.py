"""Choosing a run, and a workload within it."""

from collections.abc import Mapping, Sequence
from typing import Any

from perf.spec.workload import describe
from perf.store.schema import WORKLOAD
from perf.ui.kit import filters, link
from perf.ui.kit.data import snapshot

MAX_RUNS = 100
DESCRIBING = ", ".join(f'"{name}"' for name in (*WORKLOAD, "gpu", "source", "created_at"))
RUNS = f"""
    WITH listed AS MATERIALIZED (
        SELECT run_id, count(*) AS size, min(row_key) AS example,
            min(workload_id) != max(workload_id) AS mixed,
               max(created_at) AS moment
        FROM visible WHERE run_id IN $named OR ({filters.MATCH} AND ({{condition}}))
        GROUP BY run_id ORDER BY run_id IN $named DESC, moment DESC NULLS LAST, run_id LIMIT {MAX_RUNS}
    )
    SELECT listed.*, {DESCRIBING} FROM listed JOIN visible ON row_key = example
    ORDER BY moment DESC NULLS LAST, listed.run_id"""


def options(named: Sequence[str], condition: str = "true") -> dict[str, str]:
    """Labels for the newest runs that pass the filters and the SQL `condition`, and for those `named`."""
    rows = snapshot().rows(RUNS.format(condition=condition), named=list(named), **filters.chosen())
    return {row["run_id"]: _label(row) for row in rows}


def _label(row: Mapping[str, Any]) -> str:
    what = f"{row['size']} results on {row['gpu']}" if row["mixed"] else describe(row)
    return f"{row['run_id']} · {row['source']} · {what}"


def choose_workload(rows: Sequence[Mapping[str, Any]]) -> str:
    """There is a control only where there is a choice."""
    labels = {row["workload_id"]: f"{describe(row)} · {row['workload_id'][:6]}" for row in rows}
    return link.select("workload", "Workload", labels) if len(labels) > 1 else next(iter(labels))
