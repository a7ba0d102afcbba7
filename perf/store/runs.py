"""Finding runs, and reading one."""

from collections.abc import Mapping, Sequence
from typing import Any

from perf.store.database import Snapshot
from perf.store.schema import WORKLOAD

# For each filtered column, the values that pass. No values at all let everything pass.
Filters = Mapping[str, Sequence[str]]
FILTERED = ("model", "gpu", "precision")
MATCH = " AND ".join(f"(len(${column}) = 0 OR {column} IN ${column})" for column in FILTERED)

MAX_RUNS = 100
DESCRIBING = ", ".join(f'"{name}"' for name in (*WORKLOAD, "gpu", "source", "shipped", "created_at"))
RUNS = f"""
    WITH listed AS MATERIALIZED (
        SELECT run_id, count(*) AS size, min(row_key) AS example,
            min(workload_id) != max(workload_id) AS mixed, max(created_at) AS moment
        FROM visible WHERE run_id IN $named OR ({MATCH} AND ({{condition}}))
        GROUP BY run_id ORDER BY run_id IN $named DESC, moment DESC NULLS LAST, run_id LIMIT {MAX_RUNS}
    )
    SELECT listed.*, {DESCRIBING} FROM listed JOIN visible ON row_key = example
    ORDER BY moment DESC NULLS LAST, listed.run_id"""
TIMED_ADAPTERS = "status = 'ok' AND time_ms > 0 AND implementation != 'full'"
# A person's own comes first. Then one that shows the most steps.
MOST_TELLING = f"""
    SELECT run_id FROM results
    WHERE source = 'measured' AND status = 'ok' AND implementation IN $steps AND run_id IN $listed AND {MATCH}
    GROUP BY run_id HAVING count(*) > 1
    ORDER BY bool_or(shipped), count(operators) > 0 DESC, count(profile_ms) > 0 DESC,
        if(bool_or(shipped), count(*), 0) DESC, max(created_at) DESC
    LIMIT 1"""
IS_OWN = "NOT shipped AND source != 'published' AND implementation IN $ours"
OWN = f"""
    WITH newest AS (
        SELECT run_id FROM results
        WHERE {IS_OWN} AND {MATCH}
        GROUP BY run_id ORDER BY max(created_at) DESC, run_id LIMIT $most
    )
    SELECT run_id, phase, list(DISTINCT implementation) AS implementations
    FROM results SEMI JOIN newest USING (run_id) WHERE phase IS NOT NULL GROUP BY ALL ORDER BY ALL"""


def newest(
    store: Snapshot, filters: Filters, named: Sequence[str] = (), timed: bool = False
) -> list[dict[str, Any]]:
    """Those that pass the filters, and those `named`. With `timed`, only where an adapter has a time."""
    return store.rows(
        RUNS.format(condition=TIMED_ADAPTERS if timed else "true"), named=list(named), **filters
    )


def most_telling(
    store: Snapshot, filters: Filters, listed: Sequence[str], steps: Sequence[str]
) -> str | None:
    rows = store.rows(MOST_TELLING, steps=list(steps), listed=list(listed), **filters)
    return rows[0]["run_id"] if rows else None


def own(store: Snapshot, filters: Filters, ours: Sequence[str], most: int) -> list[dict[str, Any]]:
    """The newest runs that the user measured or imported with one of `ours`, and what ran in each."""
    return store.rows(OWN, ours=list(ours), most=most, **filters)


def own_setups(store: Snapshot, ours: Sequence[str]) -> list[dict[str, Any]]:
    """The filtered columns of all such runs. It takes no filter, so that the store remembers it."""
    sql = f"SELECT DISTINCT {', '.join(FILTERED)} FROM results WHERE {IS_OWN}"
    return store.rows(sql, ours=list(ours))


def with_rates(store: Snapshot, run: str) -> list[dict[str, Any]]:
    return store.rows("FROM throughput WHERE run_id = $run ORDER BY model, workload_id, gpu", run=run)


def speedups(store: Snapshot, run: str, workload: str, gpu: str | None) -> list[dict[str, Any]]:
    sql = "FROM speedups WHERE run_id = $run AND workload_id = $workload AND gpu IS NOT DISTINCT FROM $gpu"
    return store.rows(sql, run=run, workload=workload, gpu=gpu)


def last_stored(store: Snapshot) -> Any:
    return store.rows("SELECT max(coalesce(stored_at, created_at)) AS moment FROM visible")[0]["moment"]


def shipped(store: Snapshot) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Their results and their speedups, oldest first."""
    results, pairs = (
        store.rows(f"FROM {view} WHERE shipped ORDER BY run_id") for view in ("results", "speedups")
    )
    return results, pairs
