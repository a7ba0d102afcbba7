"""The record of a training run, kept up to date while it goes on."""

import time
from dataclasses import asdict
from typing import Any

import torch
from torch._dynamo.utils import counters

from perf.dora.measuring import record
from perf.dora.measuring.batch_sizes import BatchSizes
from perf.dora.report import FuseReport
from perf.options import Options

MAX_SAMPLES = 1000
SECONDS_BETWEEN_WRITES = 1.0


class TrainingRecord:
    def __init__(self, model: Any, args: Any, steps: int, options: Options) -> None:
        self._folder, self._device = args.output_dir, args.device
        self._run = record.new_run("training", model, args, steps)
        self._result: dict[str, Any] = asdict(options) | {"status": "ok"}
        self._sizes = BatchSizes(args.device)
        self._hooks = self._sizes.listen_to(model)
        self._times_ms: list[float] = []
        self._steady_ms: list[float] = []
        self._graphs = 0
        self._began, self._next_write = 0.0, 0.0
        if self._device.type == "cuda":  # or the peak might be that of loading, or of `measure`
            torch.cuda.reset_peak_memory_stats(self._device)

    def begin_step(self) -> None:
        self._graphs, self._began = counters["stats"]["unique_graphs"], self._now()

    def end_step(self, report: FuseReport) -> None:
        now = self._now()
        self._times_ms.append(round(1000 * (now - self._began), 3))
        # The first step compiles kernels, and torch.compile may start again in any other.
        if len(self._times_ms) > 1 and self._graphs == counters["stats"]["unique_graphs"]:
            self._steady_ms.append(self._times_ms[-1])
        if len(self._times_ms) == 1:
            backends = sorted(set(getattr(report, "backends", {}).values()))
            self._result |= {"fused": bool(report.fused), "backend": "+".join(backends), "ran": str(report)}
        if now >= self._next_write:
            self._write()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        if self._times_ms and self._next_write < float("inf"):
            self._write()

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()

    def _write(self) -> None:
        steady = self._steady_ms
        on_cuda = self._device.type == "cuda"
        figures = {
            "steps": len(self._times_ms),
            "tokens": self._sizes.tokens,
            "samples_ms": steady[:: -(-len(steady) // MAX_SAMPLES) or 1],
            "peak_mib": torch.cuda.max_memory_allocated(self._device) / 2**20 if on_cuda else None,
        }
        job = self._run["job"] | self._sizes.means()
        saved = record.save(self._folder, self._run | {"job": job, "results": [self._result | figures]})
        self._next_write = time.perf_counter() + SECONDS_BETWEEN_WRITES if saved else float("inf")
