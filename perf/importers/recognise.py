"""Which importer a file needs, by its content."""

import io
import json
import re
from functools import partial
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from perf.errors import InputError
from perf.importers import dora_paper, grid, megatron, own, table, wandb_chart
from perf.importers.parsed import Options, ParsedFile

MAX_LOG_BYTES, MAX_TABLE_BYTES = 2**30, 20 * 2**20
LONGEST_LINE = 2**16
JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\{\s*["}]|\[\s*[{\]])')


def read(file: BinaryIO, options: Options) -> ParsedFile:
    size = file.seek(0, io.SEEK_END)
    if not size:
        raise InputError("it is empty")
    _limit(size, MAX_LOG_BYTES, "any file")
    file.seek(0)
    start = file.read(1024)
    if start.startswith(b"PAR1"):
        _limit(size, MAX_TABLE_BYTES, "a table")
        return _parquet(file, options)
    if parsed := _log(file):
        return _without_mapping(parsed, options)

    _limit(size, MAX_TABLE_BYTES, "anything but a Megatron log")
    file.seek(0)
    try:
        text = file.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"it is not UTF-8 text (byte {error.start:,}). Unpack it, or save it as CSV UTF-8"
        ) from error
    if JSON_START.match(start):
        try:
            return _without_mapping(dora_paper.read(json.loads(text)), options)
        except json.JSONDecodeError as error:
            raise InputError(f"it is broken JSON: {error}") from error
    return _table(
        grid.read(text.replace("\r\n", "\n").replace("\r", "\n"), options.mapping.values(), options.decimal),
        options,
    )


def _limit(size: int, most: int, what: str) -> None:
    if size > most:
        raise InputError(f"it has {size / 2**20:,.0f} MiB, and the limit for {what} is {most >> 20:,} MiB")


def _log(file: BinaryIO) -> ParsedFile | None:
    file.seek(0)
    # Ranks that write over each other leave broken characters, in lines that do not matter.
    text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="replace")
    try:
        return megatron.read(iter(partial(text.readline, LONGEST_LINE), ""))
    finally:
        text.detach()


def _parquet(file: BinaryIO, options: Options) -> ParsedFile:
    try:
        rows = pq.read_table(file)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"it is a damaged Parquet file: {error}") from error
    if set(own.SIGNATURE) <= set(rows.column_names):
        return _without_mapping(own.from_parquet(rows), options)
    cells = [["" if cell is None else str(cell) for cell in row.values()] for row in rows.to_pylist()]
    return _table(grid.Grid(rows.column_names, list(enumerate(cells, 1)), "."), options)


def _table(cells: grid.Grid, options: Options) -> ParsedFile:
    if all(cells.index(name) is not None for name in own.SIGNATURE):
        return _without_mapping(own.from_csv(cells), options)
    return (wandb_chart if wandb_chart.recognises(cells) else table).read(cells, options)


def _without_mapping(parsed: ParsedFile, options: Options) -> ParsedFile:
    if options.mapping:
        parsed.notes.append("--map does not apply to this format.")
    return parsed
