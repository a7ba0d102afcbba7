"""Other people's figures, from data/published into the one schema."""

import tomllib
from datetime import datetime, time
from typing import Any

import pyarrow as pa
from pyarrow import csv

from perf import paths
from perf.store.schema import to_table


def published_results() -> pa.Table:
    sources = tomllib.loads((paths.PUBLISHED / "sources.toml").read_text(encoding="utf-8"))
    return to_table(
        _result(name, settings, record)
        for name, settings in sources.items()
        for record in csv.read_csv(paths.PUBLISHED / f"{name}.csv").to_pylist()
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
