"""Finding and reading a store's files, with a cache so that thousands of small ones open quickly.

The files are the only truth. A cached row is used only while its file's stamp is unchanged, and a cache that
cannot be verified or written is done without.
"""

import hashlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from perf import paths
from perf.store import files
from perf.store.schema import SCHEMA, SCHEMA_VERSION
from perf.workload.settings import IMPLIED

# For each file, a text that differs once the file is changed or replaced.
Stamps = Mapping[str, str]
Problems = dict[Path, str]

CACHE_NAME = ".rows.cache"  # not *.parquet, which every release reads as results
CACHED = SCHEMA.append(pa.field("file", pa.string())).append(pa.field("stamp", pa.string()))
FILES_AT_ONCE = 500
# Fewer files than this are read in about the time that rewriting the cache takes.
FILES_WORTH_CACHING = 50
# Some file systems keep times to the second or two, so a file this young may change without its stamp.
SETTLING_SECONDS = 2


def find(folder: Path) -> dict[str, str]:
    """The stamps of the Parquet files. This runs at every click, and pathlib is several times slower."""
    stamps = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            if name.endswith(".parquet"):
                file = f"{parent}{os.sep}{name}"
                try:
                    # A copy can keep the size and the time of modification, but not the time of change.
                    s = os.stat(file)  # noqa: PTH116
                    stamps[file] = f"{s.st_ctime_ns} {s.st_mtime_ns} {s.st_size} {s.st_ino} {file}"
                except OSError:  # a dangling link, or just deleted: reading it will name the cause
                    stamps[file] = ""
    return stamps


def read(names: Sequence[str], problems: Problems) -> Iterator[pa.Table]:
    """The rows of many files in each table, with the column `file`. A bad file goes into `problems`."""

    def read_one(path: Path) -> pa.Table | None:
        try:
            return with_file(files.read_run(path, shipped=path.is_relative_to(paths.SHIPPED)), path)
        except (ValueError, OSError, pa.ArrowException) as error:
            problems[path] = str(error)
            return None

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for batch in _batches(names):
            if tables := list(filter(None, pool.map(read_one, map(Path, batch)))):
                yield pa.concat_tables(tables).combine_chunks()


def with_file(table: pa.Table, file: Path | str) -> pa.Table:
    return table.append_column("file", pa.repeat(str(file), len(table)))


def read_through_cache(stamps: Stamps, cache: Path, problems: Problems) -> Iterator[pa.Table]:
    """The same rows as `read`. The cache is rewritten if it holds outdated rows, or lacks many files."""
    content, current = _load(cache), pa.array(stamps.values(), pa.string())
    unread, outdated = set(stamps), False
    for rows, dropped in _still_valid(content, current):
        unread -= set(rows["file"].unique().to_pylist())
        outdated |= dropped
        yield rows.drop_columns("stamp")
    if not outdated and len(unread) < FILES_WORTH_CACHING:
        yield from read(sorted(unread), problems)
        return

    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, CACHED, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        for rows, _ in _still_valid(content, current):
            writer.write_table(rows)
        for batch in _batches(sorted(unread)):
            settled = {file: stamps[file] for file in batch if _settled(stamps[file])}
            for rows in read(batch, problems):
                writer.write_table(_stamped(rows, settled))
                yield rows
    with suppress(OSError), files.replacing(cache) as file:
        written = sink.getvalue()
        file.write(_checksum(written))
        file.write(written)


def _batches(names: Sequence[str]) -> Iterator[Sequence[str]]:
    return (names[start : start + FILES_AT_ONCE] for start in range(0, len(names), FILES_AT_ONCE))


def _settled(stamp: str) -> bool:
    return bool(stamp) and int(stamp.partition(" ")[0]) < time.time_ns() - SETTLING_SECONDS * 10**9


def _stamped(rows: pa.Table, stamps: Stamps) -> pa.Table:
    """Only the rows of the files in `stamps`."""
    positions = pc.index_in(rows["file"], pa.array(stamps, pa.string()))
    column = pa.array(stamps.values(), pa.string()).take(positions)
    return rows.append_column("stamp", column).filter(positions.is_valid())


def _still_valid(content: bytes | None, current: pa.Array) -> Iterator[tuple[pa.Table, bool]]:
    """Each part of a cache without the rows of changed and deleted files, and whether it had any."""
    for batch in pa.ipc.open_stream(content) if content else ():
        rows, valid = pa.table(batch), pc.is_in(batch["stamp"], current)
        yield (rows.filter(valid), True) if valid.false_count else (rows, False)


def _load(cache: Path) -> bytes | None:
    with suppress(OSError), cache.open("rb") as file:
        checksum, content = file.read(hashlib.sha256().digest_size), file.read()
        if checksum == _checksum(content):
            return content
    return None


def _checksum(content: bytes) -> bytes:
    """It also covers all that decides how a file is read, so another version's cache counts as damaged."""
    digest = hashlib.sha256(repr((SCHEMA_VERSION, list(CACHED), IMPLIED, pa.__version__)).encode())
    for part in (Path(files.__file__).read_bytes(), Path(__file__).read_bytes(), content):
        digest.update(part)
    return digest.digest()
