"""Finding runs, and reading one."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from perf.store.comparisons import AT_THE_LEADERBOARDS_RANK
from perf.store.database import Snapshot
from perf.store.schema import WORKLOAD
from perf.workload.settings import IMPLIED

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
IS_OWN = "NOT shipped AND source != 'published'"
# A person's newest comes first. Then training before inference, a GPU before a CPU, and the fullest.
MOST_TELLING = f"""
    SELECT run_id FROM results WHERE {TIMED_ADAPTERS} AND run_id IN $listed AND {MATCH}
    GROUP BY run_id, workload_id, gpu, phase, rank, source, shipped
    ORDER BY bool_or(implementation IN $wanted) DESC, count(*) > 1 DESC,
        if({IS_OWN}, max(created_at), NULL) DESC NULLS LAST,
        phase IS DISTINCT FROM 'inference' DESC, {AT_THE_LEADERBOARDS_RANK} DESC, count(operators) > 0 DESC,
        count(profile_ms) > 0 DESC, starts_with(gpu, 'CPU'), count(*) DESC, max(created_at) DESC, run_id
    LIMIT 1"""
OWN = f"""
    SELECT run_id FROM results
    WHERE {IS_OWN} AND (source = 'measured' OR implementation IN $ours) AND {MATCH}
    GROUP BY run_id ORDER BY count(*) > 1 DESC, max(created_at) DESC, run_id LIMIT $most"""

# A set-up is all that is left of a result without its rank and its tokens. Links hold its id, so what was
# added later leaves the ids of older set-ups as they were.
SETUP = (
    *(name for name in WORKLOAD if name not in ("rank", "seq_len", "loss_tokens")),
    *("source", "gpu", "machine_id", "implementation", "backend"),
)
IN_THE_ID = ", ".join(
    f"nullif({name}, '{IMPLIED[name]}')" if name in IMPLIED else f'"{name}"' for name in SETUP
)
SETUPS = f"""
    WITH sizes AS (
        SELECT {", ".join(f'"{name}"' for name in SETUP)}, nullif(loss_tokens, seq_len) AS short_loss, rank,
            seq_len, arg_max(row_key, created_at) AS row_key
        FROM visible WHERE rank > 0 AND seq_len > 0 AND implementation IN $implementations GROUP BY ALL
    ), setups AS (
        SELECT left(md5(concat_ws('|', {IN_THE_ID}, short_loss)), 8) AS setup, count(*) AS sizes,
            list(row_key ORDER BY rank, seq_len)[count(*) // 2 + 1] AS row_key
        FROM sizes GROUP BY ALL
    )
    SELECT setup, sizes, run_id, workload_id, shape, implementation, backend, {DESCRIBING},
        row_number() OVER (PARTITION BY pair_key ORDER BY list_position($implementations, implementation)) = 1
            AS is_first
    FROM setups JOIN visible USING (row_key)
    ORDER BY NOT ({IS_OWN}), model LIKE 'linear-%', sizes DESC, created_at DESC, setup"""


def newest(
    store: Snapshot, filters: Filters, named: Sequence[str] = (), timed: bool = False
) -> list[dict[str, Any]]:
    """Those that pass the filters, and those `named`. With `timed`, only where an adapter has a time."""
    return store.rows(
        RUNS.format(condition=TIMED_ADAPTERS if timed else "true"), named=list(named), **filters
    )


def most_telling(
    store: Snapshot, filters: Filters, listed: Sequence[str], wanted: Sequence[str] = ()
) -> str | None:
    """The run with which a page opens, of those `listed`. One with an implementation of `wanted` wins."""
    rows = store.rows(MOST_TELLING, listed=list(listed), wanted=["", *wanted], **filters)
    return next((row["run_id"] for row in rows), None)


def own(store: Snapshot, filters: Filters, ours: Sequence[str], most: int) -> list[str]:
    """The newest that the user measured, or imported with one of `ours`. Those that compare come first."""
    return [row["run_id"] for row in store.rows(OWN, ours=list(ours), most=most, **filters)]


def setups(store: Snapshot, implementations: Sequence[str]) -> pa.Table:
    """Each as its result of middle size, which `is_first` of `implementations` in its run, or not.

    It takes no filter, so that the store remembers it.
    """
    return store.query(SETUPS, {"implementations": list(implementations)})


def models(store: Snapshot) -> list[dict[str, Any]]:
    return store.rows("SELECT DISTINCT model, shape FROM results ORDER BY ALL")


def with_rates(store: Snapshot, run: str) -> list[dict[str, Any]]:
    return store.rows("FROM throughput WHERE run_id = $run ORDER BY model, workload_id, gpu", run=run)


def own_estimates(store: Snapshot, filters: Filters, most: int) -> list[dict[str, Any]]:
    """A row of each job that the user has estimated, the newest first."""
    sql = f"""SELECT DISTINCT ON (workload_id, gpu) * FROM stored_estimates WHERE {MATCH}
        ORDER BY created_at DESC, workload_id, gpu, implementation = 'lora' LIMIT $most"""
    return store.rows(sql, most=most, **filters)


def estimate(store: Snapshot, name: str) -> dict[str, Any]:
    """Of <workload id>@<GPU>. The view `estimates` takes seconds at its first use, so it is asked last."""
    sql = "FROM {} WHERE concat(workload_id, '@', gpu) = $name ORDER BY implementation = 'lora' LIMIT 1"
    for view in ("stored_estimates", "estimates"):
        for row in store.rows(sql.format(view), name=name):
            return row
    raise KeyError(name)


def last_stored(store: Snapshot) -> Any:
    estimated = "SELECT max(created_at) FROM stored_estimates"
    sql = f"SELECT greatest(max(coalesce(stored_at, created_at)), ({estimated})) AS moment FROM visible"
    return store.rows(sql)[0]["moment"]


def shipped(store: Snapshot) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Their results and their speedups, oldest first."""
    results, pairs = (
        store.rows(f"FROM {view} WHERE shipped ORDER BY run_id") for view in ("results", "speedups")
    )
    return results, pairs
