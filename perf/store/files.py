"""One immutable Parquet file per run."""

import os
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from perf.errors import InputError
from perf.store.schema import REQUIRED, SCHEMA, SCHEMA_VERSION


def require_writable(folder: Path) -> None:
    """Fail before a long run rather than after it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"Results cannot be stored in {folder}: {error.strerror}. Set DORABENCH_DATA to another folder."
        ) from error


def write_run(table: pa.Table, folder: Path) -> Path:
    """Readers see the whole file or none: it gets its name only once it is on disk."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{table['run_id'][0].as_py()}.parquet"
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            pq.write_table(table, file, compression="zstd")
            file.flush()
            os.fsync(file.fileno())
        return partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_run(path: Path, *, shipped: bool) -> pa.Table:
    """The file's rows in today's schema. Any other file raises ValueError or OSError, naming the cause."""
    with pq.ParquetFile(path) as file:
        table = file.read()
    if missing := [name for name in REQUIRED if name not in table.column_names or table[name].null_count]:
        raise ValueError(f"it is not a dorabench result: it lacks {', '.join(missing)}")
    if unknown := set(table["schema_version"].to_pylist()) - {SCHEMA_VERSION}:
        raise ValueError(f"it has format version {unknown.pop()}, and this dorabench reads {SCHEMA_VERSION}")

    columns = {name: table[name] for name in table.column_names} | {"shipped": pa.repeat(shipped, len(table))}
    try:
        return pa.table(
            [columns.get(name, pa.nulls(len(table))) for name in SCHEMA.names], SCHEMA.names
        ).cast(SCHEMA)
    except pa.ArrowException as error:
        raise ValueError(f"a column has the wrong type: {error}") from error
