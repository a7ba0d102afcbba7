"""What the Throughput page asks of the store."""

from typing import Any

import pyarrow as pa

from perf.store import runs
from perf.store.database import Snapshot

MAX_ROWS = 300
TRAINING = "if(implementation = 'full', 'full', 'adapters')"
MATCH = f"{runs.MATCH} AND $origin IN ('all', source) AND $training IN ('all', {TRAINING})"
# The user's own come first, in case there are too many.
PICKED = f"""
    SELECT run_id, workload_id, implementation, gpu, (SELECT count(*) FROM results WHERE {MATCH}) AS matches
    FROM results WHERE {MATCH}
    ORDER BY source = 'imported' DESC, if(source = 'imported', stored_at, NULL) DESC,
        source = 'measured' DESC, created_at DESC, run_id, workload_id, implementation
    LIMIT {MAX_ROWS}"""
WIDE = "SELECT * EXCLUDE (profile_ms, operators) FROM throughput WHERE run_id IN $runs"
LATEST_IMPORT = f"""
    SELECT import_id, list(DISTINCT {TRAINING} ORDER BY {TRAINING}) AS trainings FROM results
    WHERE source = 'imported' AND {MATCH}
    GROUP BY import_id ORDER BY max(stored_at) DESC, import_id LIMIT 1"""
ESTIMATES = """
    SELECT * EXCLUDE (profile_ms) FROM estimates WHERE list_contains($models, model) AND gpu = $gpu
        AND phase != 'inference' ORDER BY shipped, workload_id, implementation"""


def picked(store: Snapshot, training: str, origin: str, filters: runs.Filters) -> pa.Table:
    """The keys of up to `MAX_ROWS` results, and the number of all that match."""
    return store.query(PICKED, {"training": training, "origin": origin, **filters})


def of_runs(store: Snapshot, run_ids: list[str]) -> pa.Table:
    return store.query(WIDE, {"runs": sorted(run_ids)})


def latest_import(store: Snapshot, origin: str, filters: runs.Filters) -> dict[str, Any] | None:
    """Its id, and which kinds of training it holds."""
    return next(iter(store.rows(LATEST_IMPORT, training="all", origin=origin, **filters)), None)


def usual_training(store: Snapshot, origin: str, filters: runs.Filters) -> str:
    """That of the user's latest import, or else full training where there is any."""
    if latest := latest_import(store, origin, filters):
        return "all" if len(latest["trainings"]) > 1 else str(latest["trainings"][0])
    return "full" if len(picked(store, "full", origin, filters)) else "adapters"


def estimates(store: Snapshot, models: list[str], gpu: str) -> list[dict[str, Any]]:
    return store.rows(ESTIMATES, models=models, gpu=gpu)
