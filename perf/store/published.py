"""Other people's figures, from data/published into the one schema."""

import tomllib
from datetime import datetime, time
from typing import Any

import pyarrow as pa
from pyarrow import csv

from perf import paths
from perf.store.schema import SCHEMA, to_table


def published_results() -> pa.Table:
    sources = tomllib.loads((paths.PUBLISHED / "sources.toml").read_text(encoding="utf-8"))
    return to_table(
        _result(name, settings, record)
        if "implementation" in record
        else _pretraining(name, line, settings, record)
        for name, settings in sources.items()
        for line, record in enumerate(csv.read_csv(paths.PUBLISHED / f"{name}.csv").to_pylist(), 1)
    )


def _result(name: str, settings: dict[str, Any], record: dict[str, Any]) -> dict[str, Any]:
    shared = {column: value for column, value in settings.items() if not isinstance(value, dict)}
    row = {**shared, **settings.get(record["phase"], {}), **record, "source": "published"}
    if row["adapter_precision"] == "base":
        row["adapter_precision"] = row["precision"]
    day = row.pop("date")
    row["created_at"] = datetime.combine(day, time())
    row["time_ms"] = row.pop("mean_ms")
    # The authors took all rows with one GPU, rank and date in one run.
    row["run_id"] = f"{name}-{day}-{row['gpu']}-r{row['rank']}".replace(" ", "_").lower()
    return row


def _pretraining(name: str, line: int, settings: dict[str, Any], record: dict[str, Any]) -> dict[str, Any]:
    """Each line is a run. Its columns that the schema lacks become tags."""
    shared = {column: value for column, value in settings.items() if not isinstance(value, dict)}
    row = {**shared, **settings.get(record.get("release", ""), {}), **record}
    row["batch"] = row.pop("micro_batch")
    tags = {
        column: str(value)
        for column, value in row.items()
        if column not in SCHEMA.names and value is not None
    }
    if row["reported_tflops_per_gpu"] is None:
        row["message"] = "The source gives no figure for this run."
    known = {column: value for column, value in row.items() if column in SCHEMA.names}
    return known | {"run_id": f"{name}-{line:02}", "source": "published", "status": "ok", "tags": tags}
