"""One immutable Parquet file per run."""

import os
import re
import secrets
import socket
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from perf.errors import InputError
from perf.store.schema import REQUIRED, SCHEMA, SCHEMA_VERSION
from perf.workload.settings import IMPLIED

HOST = f"{zlib.crc32(socket.gethostname().encode()):08x}"
LONGEST_WRITE_SECONDS = 3600
# The results folder may be one in which other programs keep unfinished files too.
PARTIAL = re.compile(r"\.(?P<host>[0-9a-f]{8})-(?P<pid>\d{1,7})-[0-9a-f]{8}\.partial$")


def require_writable(folder: Path) -> None:
    """Fail before a long run rather than after it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"Results cannot be stored in {folder}: {error.strerror}. Set DORABENCH_DATA to another folder."
        ) from error


def write_run(table: pa.Table, folder: Path, name: str | None = None) -> Path:
    """The file's name is by default the run's."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name or table['run_id'][0].as_py()}.parquet"
    with replacing(path) as file:
        pq.write_table(table, file, compression="zstd")
    return path


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Readers see the whole file or none: it gets its name only once it is on disk."""
    _remove_abandoned(path.parent)
    partial = path.with_suffix(f".{HOST}-{os.getpid()}-{secrets.token_hex(4)}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _remove_abandoned(folder: Path) -> None:
    """The files of killed writers. Whether another machine's writer lives shows only in its file's age."""
    for partial in folder.glob("*.partial"):
        with suppress(OSError):
            if ours := PARTIAL.search(partial.name):
                is_old = partial.stat().st_mtime < time.time() - LONGEST_WRITE_SECONDS
                if is_old or (ours["host"] == HOST and not psutil.pid_exists(int(ours["pid"]))):
                    partial.unlink()


def read_run(path: Path, *, shipped: bool) -> pa.Table:
    """The file's rows in today's schema. Any other file raises ValueError or OSError, naming the cause."""
    with pq.ParquetFile(path, pre_buffer=False) as file:
        return conform(file.read(use_threads=False), shipped=shipped)


def conform(table: pa.Table, *, shipped: bool) -> pa.Table:
    versions = table["schema_version"].drop_null() if "schema_version" in table.column_names else pa.array([])
    if unknown := [version for version in versions.unique().to_pylist() if version != SCHEMA_VERSION]:
        raise ValueError(f"it has format version {unknown[0]}, and this dorabench reads {SCHEMA_VERSION}")
    if missing := [name for name in REQUIRED if name not in table.column_names or table[name].null_count]:
        raise ValueError(f"it is not a dorabench result: it lacks {', '.join(missing)}")

    columns = dict(zip(table.column_names, table.columns, strict=True))
    columns["shipped"] = pa.repeat(shipped, len(table))
    try:
        cells = [columns[f.name] if f.name in columns else pa.nulls(len(table), f.type) for f in SCHEMA]
        conforming = pa.Table.from_arrays(cells, schema=SCHEMA)
        conforming.validate(full=True)
        return _with_implied(conforming)
    except pa.ArrowException as error:
        raise ValueError(f"a column has the wrong type: {error}") from error


def _with_implied(table: pa.Table) -> pa.Table:
    """Runs from before a setting existed had its default. Of imported rows that is not known."""
    for column, implied in IMPLIED.items():
        if table[column].null_count:
            known = pc.if_else(pc.equal(table["source"], "measured"), implied, None)
            table = table.set_column(
                SCHEMA.get_field_index(column), column, pc.coalesce(table[column], known)
            )
    return table
