"""dorabench's own Parquet and CSV, from a store, from `query` or from a download. Runs keep their ids."""

from typing import Any

import pyarrow as pa

from perf.errors import InputError
from perf.importers import values
from perf.importers.grid import Grid
from perf.importers.parsed import ParsedFile, Record
from perf.store.files import conform
from perf.store.schema import SCHEMA

SIGNATURE = ("schema_version", "run_id", "workload_id")
TYPED_TEXT = ("precision", "status", "phase")


def from_parquet(table: pa.Table) -> ParsedFile:
    if "created_at" in table.column_names:  # some published rows have no date, which a stored file must
        table = table.filter(table["created_at"].is_valid())
    try:
        rows = conform(table, shipped=False).to_pylist(maps_as_pydicts="lossy")
    except ValueError as error:
        raise InputError(str(error)) from error
    return ParsedFile(
        "dorabench's results", [_record(f"row {place}", row) for place, row in enumerate(rows, 1)]
    )


def from_csv(grid: Grid) -> ParsedFile:
    indices = {name: index for name in SCHEMA.names if (index := grid.index(name)) is not None}
    rows = []
    for line, cells in grid.rows:
        row = {}
        for name, index in indices.items():
            try:
                row[name] = _value(name, cells[index], grid.decimal)
            except InputError as error:
                raise InputError(f"line {line}, column {name}: {error}") from error
        rows.append(row)
    return from_parquet(pa.Table.from_pylist(rows, SCHEMA))


def _value(name: str, text: str, decimal: str | None) -> Any:
    if pa.types.is_string(SCHEMA.field(name).type) and name not in TYPED_TEXT:
        # The apostrophe was put there against spreadsheets.
        return (text[1:] if text.startswith(("'=", "'+", "'-", "'@")) else text) or None
    return values.parse(name, text, decimal)


def _record(where: str, row: dict[str, Any]) -> Record:
    """What is published is already here; a row that only claims to be is somebody's file."""
    tags = row.pop("tags") or {}
    return Record(where, row | {"source": "measured" if row["source"] == "measured" else "imported"}, tags)
