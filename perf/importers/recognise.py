"""Which reader a file needs, by its content."""

import io
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, BinaryIO

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from perf.errors import InputError
from perf.importers import grid, names
from perf.importers.formats import (
    dora_paper,
    markdown,
    megatron,
    model_configs,
    own,
    peft_comparison,
    run_record,
    step_log,
    step_table,
    table,
    tensorboard,
    trainer,
)
from perf.importers.formats.entries import Log
from perf.importers.parsed import NoFigure, Options, ParsedFile, limit_rows
from perf.record_format import VERSION_KEY

MAX_LOG_BYTES, MAX_TABLE_BYTES, MAX_PARQUET_CELLS = 2**30, 20 * 2**20, 20_000_000
LONGEST_LINE, BYTES_TO_JUDGE_BY = 2**16, 2**18
# Behind a comment or a fence it is still JSON, if broken, and must not pass for a log with a value a line.
JSON_START = re.compile(r'((//|```).*\n)*+\s*(?P<json>\{\s*["}]|\[\s*[{\]])')
# JSON documents with a reader of their own, by a key that marks each.
DOCUMENTS = {VERSION_KEY: run_record, "benchmarks": dora_paper, "train_info": peft_comparison}
# torch.save writes a ZIP archive, as a workbook is.
PICKLE_OR_ZIP = re.compile(rb"PK\x03\x04|\x80[\x02-\x05]")


def read(file: BinaryIO, options: Options) -> ParsedFile:
    _limit(file, MAX_LOG_BYTES, "any file")
    start = file.read(BYTES_TO_JUDGE_BY)
    file.seek(0)
    if not start:
        raise InputError("it is empty")
    if PICKLE_OR_ZIP.match(start):
        raise InputError("it is an archive or a pickle, which is never opened. Save a workbook as CSV UTF-8")
    if start.startswith(b"PAR1"):
        return _parquet(file, options)
    if tensorboard.SIGNATURE in start[:64]:
        return tensorboard.read(file, options)
    return _text(file, _decoded(start, errors="replace"), options)


def _limit(file: BinaryIO, most: int, what: str) -> None:
    if (size := file.seek(0, io.SEEK_END)) > most:
        raise InputError(f"it has {size / 2**20:,.0f} MiB, and the limit for {what} is {most >> 20:,} MiB")
    file.seek(0)


def _decoded(content: bytes, errors: str = "strict") -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", errors).read()
    except UnicodeDecodeError as error:
        raise InputError("it is not UTF-8 text. Unpack it, or save it as CSV UTF-8") from error


def _whole(file: BinaryIO) -> str:
    _limit(file, MAX_TABLE_BYTES, "anything but a log")
    return _decoded(file.read())


def _lines(file: BinaryIO) -> Iterator[str]:
    file.seek(0)
    # Ranks that write over each other leave broken characters, in lines that do not matter.
    text = io.TextIOWrapper(file, "utf-8-sig", errors="replace")
    is_too_long = False
    while line := text.readline(LONGEST_LINE):
        was_too_long, is_too_long = is_too_long, len(line) == LONGEST_LINE and not line.endswith("\n")
        if not (was_too_long or is_too_long):
            yield line
    text.detach()


def _text(file: BinaryIO, start: str, options: Options) -> ParsedFile:
    header = refusal = None
    if opening := JSON_START.match(start):
        objects = _leading_objects(start[opening.start("json") :])
        if not objects:
            return _json(_whole(file), options)
        if _is_a_run(objects[-1]):  # the first line of a log may hold its settings
            return _json(f"[{','.join(filter(str.strip, _whole(file).splitlines()))}]", options)
    try:
        if not opening and markdown.RULE.search(start):
            return _markdown(_whole(file), options)
        if (
            not opening
            and (header := grid.find_header(start, options.mapping.values()))
            and header.has_figure
        ):
            return _table(grid.read(_whole(file), header), options)
    except InputError as error:  # a log may print a table, or a line that looks like a header
        refusal = error
    if parsed := _log(file, options):
        return parsed
    if refusal:
        raise refusal
    text = _whole(file)
    if header:
        return _table(grid.read(text, header), options)
    advice = "A table needs a header, and a log a line for each step with its time, a rate or a timestamp"
    raise NoFigure(f"it is not a format that can be imported: it begins {text.strip()[:80]!r}", advice=advice)


def _log(file: BinaryIO, options: Options) -> ParsedFile | None:
    if not (parsed := megatron.read(_lines(file))):
        return step_log.read(_lines(file), options)
    if names.TIME not in parsed.rows:  # other tools print their arguments as Megatron does
        with suppress(InputError):
            if (other := step_log.read(_lines(file), options)) and names.TIME in other.rows:
                return other
    return parsed


def _leading_objects(start: str) -> list[dict[str, Any]]:
    """The first two of several JSON lines."""
    objects, lines = [], start.strip().split("\n", 2)[:2]
    with suppress(ValueError, RecursionError):
        for line in lines if len(lines) == 2 else ():
            objects += [entry] if isinstance(entry := json.loads(line), dict) else []
    return objects


def _is_a_run(entry: Mapping[str, Any]) -> bool:
    """And not a step."""
    columns = {known.column for known in map(names.meaning, entry) if known}
    is_named = "name" in entry or columns & {"model", "gpu", "implementation", names.METHOD, "run_id"}
    return bool(is_named) and not columns & {names.STEP, names.ITERATION}


def _json(text: str, options: Options) -> ParsedFile:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is broken JSON: {error}") from error
    if isinstance(document, list):
        objects, log = [entry for entry in document if isinstance(entry, dict)], Log(options)
        for entry in objects if objects and not _is_a_run(objects[0]) else ():
            log.add(step_log.fields_of(entry))
        return log.result("a list of steps in JSON") or _table(grid.from_objects(objects), options)
    for key, reader in DOCUMENTS.items():
        try:
            if key in document:
                return reader.read(document)
        except InputError:
            raise
        except (
            KeyError,
            TypeError,
            ValueError,
            AttributeError,
            ZeroDivisionError,
            pa.ArrowException,
        ) as error:
            raise InputError(f"it looks like {reader.KIND}, but is damaged: {error!r}") from error
    if trainer.recognises(document):
        return trainer.read(document, options)
    if model_configs.kind(document):
        advice = "Give it together with the run's trainer_state.json or log"
        raise NoFigure("it is a config, which says what was trained but not how fast", advice=advice)
    return _table(grid.from_objects([document]), options, "a JSON object")


def _markdown(text: str, options: Options) -> ParsedFile:
    """Every table that holds a figure. With --map, those that have its columns."""
    results, refusal = [], InputError("it has no Markdown table with the columns of --map")
    for cells in markdown.tables(text):
        try:
            if all(cells.find(names.plain(name)) for name in options.mapping.values()):
                results.append(_table(cells, options, "a Markdown table"))
        except NoFigure as error:
            refusal = error
    if not results:
        raise refusal
    first, *others = results
    first.rows = pl.concat([parsed.rows for parsed in results], how="diagonal_relaxed")
    for other in others:
        first.notes += [note for note in other.notes if note not in first.notes]
        first.questions += other.questions
        first.unscoped_name = first.unscoped_name or other.unscoped_name
    return first


def _parquet(file: BinaryIO, options: Options) -> ParsedFile:
    _limit(file, MAX_TABLE_BYTES, "a table")
    try:
        parquet = pq.ParquetFile(file)
        limit_rows(parquet.metadata.num_rows)  # it is compressed, so its size on disk says little
        if parquet.metadata.num_rows * len(parquet.schema_arrow) > MAX_PARQUET_CELLS:
            raise InputError(f"it has more than {MAX_PARQUET_CELLS:,} cells, which is the limit for a table")
        rows = parquet.read()
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"it is a damaged Parquet file: {error}") from error
    if set(own.SIGNATURE) <= set(rows.column_names):
        return own.from_parquet(rows)
    return _table(grid.from_frame(pl.DataFrame(rows)), options)


def _table(cells: grid.Grid, options: Options, kind: str = "a table") -> ParsedFile:
    if all(map(cells.find, own.SIGNATURE)):
        return own.from_csv(cells, options)
    return step_table.read(cells, options) or table.read(cells, options, kind)
