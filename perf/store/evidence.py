"""The stored results that an estimate rests on, and is checked against."""

from dataclasses import dataclass
from typing import Any

from perf.store.database import Snapshot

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


@dataclass(frozen=True)
class StoredEvidence:
    store: Snapshot

    def peaks(self, implementation: str, single_layer: bool) -> list[dict[str, Any]]:
        return self.store.rows(PEAKS, implementation=implementation, single=single_layer)

    def rates(self, gpu: str) -> list[dict[str, Any]]:
        return self.store.rows(RATES, gpu=gpu)
