"""What the Throughput page asks of the store."""

import pyarrow as pa

from perf.store import runs
from perf.store.database import Snapshot

MAX_ROWS = 300
TRAINING = "if(implementation = 'full', 'full', 'adapters')"
# A record of `measure` is both measured and imported.
SOURCES = "['all', source, if(import_id IS NULL, source, 'imported')]"
MATCH = f"{runs.MATCH} AND $origin IN {SOURCES} AND $training IN ('all', {TRAINING})"
# The user's own come first, in case there are too many.
PICKED = f"""
    SELECT run_id, workload_id, implementation, gpu, (SELECT count(*) FROM results WHERE {MATCH}) AS matches
    FROM results WHERE {MATCH}
    ORDER BY source = 'imported' DESC, if(source = 'imported', stored_at, NULL) DESC,
        source = 'measured' DESC, created_at DESC, run_id, workload_id, implementation
    LIMIT {MAX_ROWS}"""
WIDE = "SELECT * EXCLUDE (profile_ms, operators) FROM throughput WHERE run_id IN $runs"
# It takes no filter, so that the store remembers it. The latest import comes first.
KINDS = f"""
    SELECT import_id, {SOURCES} AS sources, {", ".join(runs.FILTERED)}, {TRAINING} AS training
    FROM results GROUP BY ALL ORDER BY max(stored_at) DESC NULLS LAST, import_id"""


def picked(store: Snapshot, training: str, origin: str, filters: runs.Filters) -> pa.Table:
    """The keys of up to `MAX_ROWS` results, and the number of all that match."""
    return store.query(PICKED, {"training": training, "origin": origin, **filters})


def of_runs(store: Snapshot, run_ids: list[str]) -> pa.Table:
    return store.query(WIDE, {"runs": sorted(run_ids)})


def latest_import(store: Snapshot) -> str | None:
    return next((row["import_id"] for row in store.rows(KINDS) if "imported" in row["sources"]), None)


def usual_training(store: Snapshot, origin: str, filters: runs.Filters) -> str:
    """That of the user's latest import, or else full training where there is any."""
    kinds = [
        row
        for row in store.rows(KINDS)
        if origin in row["sources"] and all(not own or row[c] in own for c, own in filters.items())
    ]
    if imported := [row for row in kinds if "imported" in row["sources"]]:
        latest = imported[0]["import_id"]
        training, *others = {row["training"] for row in imported if row["import_id"] == latest}
        return "all" if others else str(training)
    return "full" if any(row["training"] == "full" for row in kinds) else "adapters"
