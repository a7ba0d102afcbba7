"""Stored results as evidence for an estimate: the nearest measured rate, and how far estimates are off."""

import math
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from typing import Any, Protocol

from perf import catalog
from perf.errors import InputError
from perf.estimate.layout import Layout
from perf.estimate.memory import Scenario, peak_mib
from perf.estimate.record import Job
from perf.workload.implementations import FULL_TRAINING, PLANNABLE, implementation
from perf.workload.models import linear_features
from perf.workload.setting import Row
from perf.workload.settings import IMPLIED, UNQUANTIZED, WORKLOAD_SETTINGS, Workload
from perf.workload.shape import known_shape

LAYOUT_TAGS = {"tp": "tp", "pp": "pp", "cp": "cp", "ep": "ep", "zero": "zero_stage"}
# In units of a factor of e in model size.
UNKNOWN_DISTANCE, OTHER_IMPLEMENTATION_DISTANCE = 3, 10


class Evidence(Protocol):
    """Rows of `results`, `estimates`, and `throughput` with a `useful_tflops`. The store provides them."""

    def peaks(self, implementation: str, single_layer: bool) -> Sequence[Row]: ...

    def rates(self, gpu: str) -> Sequence[Row]: ...

    def measurement(self, job: Job, gpu: str) -> Row | None: ...

    def estimate(self, job: Job, gpu: str) -> Row | None: ...


def memory_checks(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """Each stored peak beside the estimate for its settings. Rows that leave those open are passed over."""
    checks = []
    for row in rows:
        if scenario := _scenario_of(row):
            estimate = peak_mib(scenario)
            kept = (
                "run_id",
                "workload_id",
                "source",
                "model",
                "gpu",
                "implementation",
                "phase",
                "rank",
                "status",
            )
            checks.append(
                {name: row[name] for name in (*kept, "peak_mib")}
                | {"estimate_mib": estimate, "error_percent": 100 * (estimate / row["peak_mib"] - 1)}
                | {"sharding": ", ".join(sorted(scenario.layout.kinds()))}
            )
    return checks


def _scenario_of(row: Row) -> Scenario | None:
    shape = known_shape(row["model"], row["shape"])
    needed = ["precision", "phase", "seq_len", "batch", "num_gpus"]
    needed += [] if row["implementation"] == FULL_TRAINING else ["rank"]
    if not (shape and shape.blocks and row["implementation"] in PLANNABLE and all(row[n] for n in needed)):
        return None
    tags = row["tags"] or {}
    if row["num_gpus"] > 1 and not tags.keys() & LAYOUT_TAGS.values():
        return None
    with suppress(ValueError, InputError):
        layout = Layout(
            row["num_gpus"], **{n: int(tags[tag]) for n, tag in LAYOUT_TAGS.items() if tag in tags}
        )
        layout.check(shape)
        values = {field.name: row[field.name] for field in fields(Workload)}
        values |= {"rank": row["rank"] or 0, "dropout": row["dropout"] or 0.0}
        values |= {column: implied for column, implied in IMPLIED.items() if row[column] is None}
        if values["quantization"] not in WORKLOAD_SETTINGS["quantization"].choices:
            return None
        values |= {"grad_accum": row["grad_accum"] or layout.pp, "checkpointing": bool(row["checkpointing"])}
        return Scenario(shape, Workload(**values), row["implementation"], layout)
    return None


def summary(errors: Sequence[float]) -> dict[str, float] | None:
    if not errors:
        return None
    return {
        "count": len(errors),
        "median_percent": statistics.median(errors),
        "worst_percent": max(errors, key=abs),
    }


def nearest(target: Row, params: float | None, rows: Sequence[Row]) -> Row | None:
    """Of `rows`, all from one GPU model, the closest that does this kind of work in this precision."""

    def distance(row: Row) -> float:
        sizes = [(params, _params(row)), *((target[n], row[n]) for n in ("seq_len", "rank", "num_gpus"))]
        return (
            sum(abs(math.log(a / b)) if a and b else UNKNOWN_DISTANCE * bool(a or b) for a, b in sizes)
            + sum(
                row[name] != target[name]
                for name in ("model", "layers", "phase", "precision", "checkpointing")
            )
            + OTHER_IMPLEMENTATION_DISTANCE * (row["implementation"] != target["implementation"])
            + (implementation(row["implementation"]).fused != implementation(target["implementation"]).fused)
        )

    return min((row for row in rows if _kind(row) == _kind(target)), key=distance, default=None)


def time_errors(target: Row, rows: Sequence[Row]) -> list[float]:
    """In percent, had each stored result of this kind been predicted from those of other models."""
    alike = [row for row in rows if _kind(row) == _kind(target)]
    errors = []
    for row in alike:
        if other := nearest(row, _params(row), [other for other in alike if other["model"] != row["model"]]):
            errors.append(100 * (row["useful_tflops"] / other["useful_tflops"] - 1))
    return errors


def _kind(row: Row) -> tuple[object, ...]:
    method = implementation(row["implementation"])
    return (
        "dora" if method.is_dora else method.name,
        method.norm == "identity",  # far slower than any other
        row["phase"] == "inference",
        row["quantization"] or UNQUANTIZED,
        catalog.PEAK_COLUMNS.get(row["precision"]),
        linear_features(row["model"]) is None,
    )


def _params(row: Row) -> float | None:
    shape = known_shape(row["model"], row["shape"])
    return shape.params if shape else None
