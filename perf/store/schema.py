"""The result format: one row is one implementation on one workload in one run. See docs/results.md."""

import hashlib
import json
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from perf.record_format import RECORDED_KINDS
from perf.workload.lengths import FULL_LENGTH
from perf.workload.settings import IMPLIED, WORKLOAD_SETTINGS, Workload

SCHEMA_VERSION = 1

ORIGIN = {
    "run_id": pa.string(),
    "created_at": pa.timestamp("us"),  # UTC
    "source": pa.string(),
    "shipped": pa.bool_(),
    "citation": pa.string(),
    "command": pa.string(),
    "stored_at": pa.timestamp("us"),  # when the run ended or was imported, which a link's cut-off goes by
    "import_id": pa.string(),
    "content_id": pa.string(),  # a digest of what an imported file says of this result
    "replaces": pa.string(),  # the `lineage` of the imported results that this one hides
    "step_checksums": pa.string(),  # of an imported log, by which a shorter copy of it is known
    "corrections": pa.string(),  # what --correct set, as JSON, for the result that replaces this one
}
ARROW_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
# Columns that no flag of `run` sets, each under the column that it follows.
SPREAD_OVER_GPUS = {"layers": {"num_gpus": pa.int64()}, "grad_accum": {"global_batch": pa.int64()}}
WORKLOAD = {
    column: kind
    for own in WORKLOAD_SETTINGS.values()
    for column, kind in ({own.column: ARROW_TYPES[own.kind]} | SPREAD_OVER_GPUS.get(own.column, {})).items()
}
OUTCOME = {
    "implementation": pa.string(),
    "backend": pa.string(),
    "status": pa.string(),
    "message": pa.string(),
    "samples_ms": pa.list_(pa.float64()),
    "time_ms": pa.float64(),
    "std_ms": pa.float64(),
    "n": pa.int64(),
    "peak_mib": pa.float64(),
    "tokens_per_s_per_gpu": pa.float64(),
    "reported_tflops_per_gpu": pa.float64(),
    "output_error": pa.float64(),
    "gradient_error": pa.float64(),
    "samples_per_s": pa.float64(),
    "flops_convention": pa.string(),
    "profile_ms": pa.map_(pa.string(), pa.float64()),
    "utilization_percent": pa.float64(),
    "matmul_tflops": pa.float64(),
    "shape": pa.string(),
    "operators": pa.list_(
        pa.struct(
            {"operator": pa.string(), "part": pa.string(), "calls": pa.int64(), "time_ms": pa.float64()}
        )
    ),
    "padding": pa.float64(),  # the share of the batches' positions
}
ENVIRONMENT = {
    "gpu": pa.string(),
    "machine_id": pa.string(),
    "tags": pa.map_(pa.string(), pa.string()),
    "device_name": pa.string(),
    "driver": pa.string(),
    "threads": pa.int64(),
    "allocator": pa.string(),
    "python_version": pa.string(),
    "torch_version": pa.string(),
    "triton_version": pa.string(),
    "peft_version": pa.string(),
    "transformers_version": pa.string(),
    "dorabench_version": pa.string(),
}
SCHEMA = pa.schema(
    {"schema_version": pa.int64(), **ORIGIN, "workload_id": pa.string(), **WORKLOAD, **OUTCOME, **ENVIRONMENT}
)
REQUIRED = (
    "schema_version",
    "run_id",
    "created_at",
    "source",
    "workload_id",
    "model",
    "implementation",
    "status",
)


def workload_id(row: Mapping[str, Any]) -> str:
    """Unknown and implied values are left out, so adding a column later changes no stored id."""
    known = {
        column: pa.scalar(row[column], kind).as_py()  # 0 and 0.0 are the same dropout
        for column, kind in WORKLOAD.items()
        if row.get(column) not in (None, IMPLIED.get(column))
    }
    return hashlib.sha256(json.dumps(known, sort_keys=True).encode()).hexdigest()[:16]


def mean_length(row: Mapping[str, Any]) -> float:
    """In real tokens. With `lengths`, `seq_len` is only where they are cut."""
    if row.get("lengths") not in (None, FULL_LENGTH):
        return Workload.of(row).examples.mean()
    return row["seq_len"] * (1 - (row.get("padding") or 0))


def time_columns(samples_ms: Sequence[float]) -> dict[str, Any]:
    """All NULL where there is no sample."""
    return {
        "samples_ms": samples_ms or None,
        "time_ms": statistics.median(samples_ms) if samples_ms else None,
        "std_ms": statistics.stdev(samples_ms) if len(samples_ms) > 1 else None,
        "n": len(samples_ms) or None,
    }


def to_table(rows: Iterable[Mapping[str, Any]]) -> pa.Table:
    """Rows in the schema, with the columns that follow from the others filled in."""
    return pa.Table.from_pylist([_complete(row) for row in rows], SCHEMA)


def _complete(given: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := set(given) - set(SCHEMA.names):
        raise KeyError(f"Not in the schema: {sorted(unknown)}")
    row = {"schema_version": SCHEMA_VERSION, "shipped": False, **given}
    if row.get("rank") and all(row.get(column) for column in ("batch", "grad_accum", "num_gpus")):
        # Adapter runs are data-parallel. Full training may spread one sequence over many GPUs.
        row["global_batch"] = row.get("global_batch") or row["batch"] * row["grad_accum"] * row["num_gpus"]
    sequences_per_s = row.get("samples_per_s")
    if row.get("global_batch") and row.get("time_ms"):
        sequences_per_s = 1000 * row["global_batch"] / row["time_ms"]
    if row.get("padding") is None and dict(row.get("tags") or {}).get("from") in RECORDED_KINDS:
        sequences_per_s = None  # an unknown share of its positions was padding
    if sequences_per_s and row.get("seq_len") and row.get("num_gpus") and not row.get("tokens_per_s_per_gpu"):
        row["tokens_per_s_per_gpu"] = sequences_per_s * mean_length(row) / row["num_gpus"]
    return {**row, "workload_id": workload_id(row)}
