"""What the pages ask of the view `estimates`.

The lists take no filter, so that the store remembers them: pricing every job would be much of a click.
"""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from perf.store.database import Snapshot
from perf.store.schema import WORKLOAD

COLUMNS = ", ".join(f'"{name}"' for name in WORKLOAD)
FIRST_OF = """FROM estimated WHERE implementation IN {0}
    QUALIFY
        row_number() OVER (PARTITION BY workload_id, gpu ORDER BY list_position({0}, implementation)) = 1"""
PAIRS = f"""
    WITH estimated AS MATERIALIZED (SELECT * EXCLUDE (profile_ms) FROM estimates)
    SELECT own.*, base.implementation AS baseline, base.time_ms AS baseline_time_ms,
        base.peak_mib AS baseline_peak_mib, base.fits AS baseline_fits,
        if(lora.fits, lora.time_ms, NULL) AS lora_time_ms,
        if(own.fits AND base.fits, base.time_ms / own.time_ms, NULL) AS speedup
    FROM ({FIRST_OF.format("$ours")}) AS own
    JOIN ({FIRST_OF.format("$baselines")}) AS base USING (workload_id, gpu)
    LEFT JOIN (FROM estimated WHERE implementation = 'lora') AS lora USING (workload_id, gpu)
    ORDER BY own.model, own.time_ms DESC, own.gpu, own.workload_id"""
JOBS = f"""
    SELECT workload_id, gpu, {COLUMNS}, max(preset) AS preset, bool_and(fits) AS fits FROM estimates
    GROUP BY ALL ORDER BY preset DESC NULLS FIRST, model, gpu, workload_id"""


def pairs(store: Snapshot, ours: Sequence[str], baselines: Sequence[str]) -> pa.Table:
    """For each job and GPU, the first of `ours` that was estimated, against the first of `baselines`."""
    return store.query(PAIRS, {"ours": list(ours), "baselines": list(baselines)})


def jobs(store: Snapshot) -> pa.Table:
    """One row for each workload and GPU, the user's own first."""
    return store.query(JOBS)


def of_job(store: Snapshot, workload: str, gpu: str) -> list[dict[str, Any]]:
    return store.rows(
        "FROM estimates WHERE workload_id = $workload AND gpu = $gpu", workload=workload, gpu=gpu
    )


def operators(store: Snapshot, workload: str, gpu: str) -> list[dict[str, Any]]:
    sql = "FROM estimate_operators WHERE workload_id = $workload AND gpu = $gpu"
    return store.rows(sql, workload=workload, gpu=gpu)
