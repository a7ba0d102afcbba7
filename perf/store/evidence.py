"""The stored results that an estimate rests on, and is checked against."""

from dataclasses import dataclass
from typing import Any

from perf.estimate.record import Job
from perf.store.database import Snapshot
from perf.store.estimates import identified

PEAKS = """
    FROM results WHERE status = 'ok' AND peak_mib > 0 AND implementation = $implementation
        AND starts_with(model, 'linear-') = $single
    ORDER BY source = 'published' DESC, created_at DESC, run_id, workload_id LIMIT 300"""
# Megatron's own figure is already by this project's convention, whatever the model's shape.
RATES = """
    SELECT *, coalesce(tflops_per_gpu, if(flops_convention = 'megatron', reported_tflops_per_gpu,
        NULL)) AS useful_tflops
    FROM throughput WHERE gpu = $gpu AND status = 'ok' AND useful_tflops > 0
    ORDER BY created_at DESC, run_id, workload_id, implementation LIMIT 300"""

ESTIMATES = "FROM estimates WHERE workload_id = $workload_id"
# A measured rate above the GPU's peak is a mistake.
MEASUREMENTS = """
    SELECT run_id, source, gpu, implementation, describable.time_ms, describable.peak_mib
    FROM describable JOIN (SELECT run_id, workload_id, gpu, max(mfu) AS mfu FROM throughput
        WHERE workload_id = $workload_id GROUP BY ALL) USING (run_id, workload_id, gpu)
    WHERE workload_id = $workload_id AND coalesce(mfu, 0) <= 1
    QUALIFY 1 = row_number() OVER (
        PARTITION BY gpu, implementation ORDER BY source = 'measured' DESC, created_at DESC, run_id)"""


@dataclass(frozen=True)
class StoredEvidence:
    store: Snapshot
    latest: Snapshot | None = None  # for a dry run that was made after the other's cut-off

    def peaks(self, implementation: str, single_layer: bool) -> list[dict[str, Any]]:
        return self.store.rows(PEAKS, implementation=implementation, single=single_layer)

    def rates(self, gpu: str) -> list[dict[str, Any]]:
        return self.store.rows(RATES, gpu=gpu)

    def estimate(self, job: Job, gpu: str) -> dict[str, Any] | None:
        found = _on_gpu(self.store, ESTIMATES, job, gpu)
        return found or (_on_gpu(self.latest, ESTIMATES, job, gpu) if self.latest else None)

    def measurement(self, job: Job, gpu: str) -> dict[str, Any] | None:
        return _on_gpu(self.store, MEASUREMENTS, job, gpu)


def _on_gpu(store: Snapshot, sql: str, job: Job, gpu: str) -> dict[str, Any] | None:
    """One remembered answer serves every GPU and implementation."""
    table = store.query(sql, {"workload_id": identified(job.workload)["workload_id"]})
    keys = list(zip(table["gpu"].to_pylist(), table["implementation"].to_pylist(), strict=True))
    if (key := (gpu, job.implementation)) not in keys:
        return None
    return dict(table.slice(keys.index(key), 1).to_pylist(maps_as_pydicts="lossy")[0])
