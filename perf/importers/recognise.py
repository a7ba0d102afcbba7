"""Which reader a file needs, by its content."""

import io
import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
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
from perf.importers.parsed import NoFigure, Options, ParsedFile, limit_rows

MAX_LOG_BYTES, MAX_TABLE_BYTES = 2**30, 20 * 2**20
MAX_PARQUET_CELLS = 20_000_000
LONGEST_LINE, BYTES_TO_JUDGE_BY = 2**16, 2**18
# Behind a comment or a fence it is still JSON, if broken, and must not pass for a log with a value a line.
JSON_START = re.compile(r'((//|```).*\n)*\s*(\{\s*["}]|\[\s*[{\]])')
# By their first bytes. Nothing is unpacked, and above all nothing is unpickled.
BINARY_KINDS = {
    (b"PK\x03\x04",): "a ZIP archive, such as a workbook or training_args.bin. Save a workbook as CSV UTF-8; "
    "a pickle is never opened, since that can run code",
    (
        b"\x80\x02",
        b"\x80\x03",
        b"\x80\x04",
        b"\x80\x05",
    ): "a pickle, which is never opened, since that can run code",
    (b"\x1f\x8b",): "compressed with gzip. Unpack it first",
    (b"SQLite format",): "a database. Export its runs as CSV",
}


def read(file: BinaryIO, options: Options) -> ParsedFile:
    size = file.seek(0, io.SEEK_END)
    if not size:
        raise InputError("it is empty")
    _limit(size, MAX_LOG_BYTES, "any file")
    file.seek(0)
    start = file.read(BYTES_TO_JUDGE_BY)
    file.seek(0)
    if start.startswith(b"PAR1"):
        _limit(size, MAX_TABLE_BYTES, "a table")
        return _parquet(file, options)
    if tensorboard.recognises(start):
        return tensorboard.read(file, options)
    for signatures, kind in BINARY_KINDS.items():
        if start.startswith(signatures):
            raise InputError(f"it is {kind}")
    return _text(file, size, _unix_lines(start.decode("utf-8-sig", errors="replace")), options)


def _limit(size: int, most: int, what: str) -> None:
    if size > most:
        raise InputError(f"it has {size / 2**20:,.0f} MiB, and the limit for {what} is {most >> 20:,} MiB")


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _text(file: BinaryIO, size: int, start: str, options: Options) -> ParsedFile:
    def whole() -> str:
        _limit(size, MAX_TABLE_BYTES, "anything but a log")
        file.seek(0)
        try:
            return _unix_lines(file.read().decode("utf-8-sig"))
        except UnicodeDecodeError as error:
            raise InputError(
                f"it is not UTF-8 text (byte {error.start:,}). Unpack it, or save it as CSV UTF-8"
            ) from error

    is_json = bool(JSON_START.match(start))
    lines_of_json = _json_lines(start.split("\n", 3)[:2]) if is_json else []
    if is_json and len(lines_of_json) < 2 and not (lines_of_json and "\n" in start.strip()):
        try:
            return _json(json.loads(whole()), options)
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"it is broken JSON: {error}") from error
    if lines_of_json and _are_runs(lines_of_json):
        lines = whole().strip().split("\n")
        limit_rows(len(lines))
        if len(runs := _json_lines(lines)) == sum(1 for line in lines if line.strip()):
            return _table(grid.from_objects(runs), options)

    no_figure = None
    if markdown.RULE.search(start) and size <= MAX_TABLE_BYTES:
        try:
            return _markdown(whole(), options)
        except InputError as error:  # a log may print a table of something else
            no_figure = error
    header = None if is_json or no_figure else grid.find_header(start, options.mapping.values())
    if not (header and header.has_figure):
        try:
            if parsed := _log(file, options):
                return parsed
        except NoFigure:
            if not (no_figure or (header and _looks_like_a_table(start, header))):
                raise
    if no_figure:
        raise no_figure
    text = whole()
    if header and (header.has_figure or _looks_like_a_table(start, header)):
        return _table(grid.read(text, header), options)
    first = next((line.strip() for line in text.split("\n", 99) if line.strip()), "")[:80]
    raise NoFigure(
        f"it is not a format that can be imported: it is text that begins {first!r}, with neither a table's "
        "header nor lines of steps",
        advice="A log needs a line for each step, with its time, a rate or a timestamp",
    )


def _looks_like_a_table(start: str, header: grid.Header) -> bool:
    """A header has names, and no values."""
    line = start.split("\n")[header.line - 1]
    return not re.search(r"[{}]|[:=] *\d|(?i:step|iter) \d|\d\.\d+ *($|[,;|\t])", line) and "\0" not in line


def _log(file: BinaryIO, options: Options) -> ParsedFile | None:
    def lines(reader: Callable[[Iterable[str]], ParsedFile | None]) -> ParsedFile | None:
        file.seek(0)
        # Ranks that write over each other leave broken characters, in lines that do not matter.
        text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="replace")
        try:
            return reader(iter(partial(text.readline, LONGEST_LINE), ""))
        finally:
            text.detach()

    if not (pretraining := lines(megatron.read)):
        return lines(partial(step_log.read, options=options))
    if "time_ms" not in pretraining.rows:  # other tools print their arguments as Megatron does
        with suppress(InputError):
            other = lines(partial(step_log.read, options=options))
            if other and "time_ms" in other.rows and other.rows["n"].max() > 1:  # type: ignore[operator]
                return other
    return _without_mapping(pretraining, options)


def _json_lines(lines: Iterable[str]) -> list[dict[str, Any]]:
    objects = []
    for line in lines:
        with suppress(ValueError, RecursionError):
            objects += [entry] if isinstance(entry := json.loads(line), dict) else []
    return objects


def _are_runs(objects: list[dict[str, Any]]) -> bool:
    """Whether each object is a run, and not a step."""
    columns = {known.column for entry in objects[:2] for known in map(names.meaning, entry) if known}
    names_a_run = "name" in objects[0] or columns & {"model", "gpu", "implementation", names.METHOD, "run_id"}
    return bool(names_a_run) and not columns & {names.STEP, names.ITERATION}


def _json(document: Any, options: Options) -> ParsedFile:
    if isinstance(document, list):
        objects = [entry for entry in document if isinstance(entry, dict)]
        if objects and not _are_runs(objects):
            log = step_log.Log(options)
            for entry in objects:
                log.add(step_log.fields_of(entry))
            if parsed := log.result("a list of steps in JSON"):
                return parsed
        return _table(grid.from_objects(objects), options, "a list of runs in JSON")
    if run_record.recognises(document):
        return _without_mapping(run_record.read(document), options)
    if "benchmarks" in document:
        return _without_mapping(dora_paper.read(document), options)
    if peft_comparison.recognises(document):
        return _without_mapping(peft_comparison.read(document), options)
    if trainer.recognises(document):
        return trainer.read(document, options)
    if model_configs.recognises(document):
        raise NoFigure(
            "it is a model's or an adapter's config, which says what was trained but not how fast",
            advice="Give it together with the run's trainer_state.json or log",
        )
    flat = {key: value for key, value in document.items() if not isinstance(value, Mapping | list)}
    if not flat:
        raise names.no_figure(list(document), "a JSON object")
    return _table(grid.from_objects([flat]), options, "a JSON object")


def _markdown(text: str, options: Options) -> ParsedFile:
    """Every table that holds a figure."""
    results, refusals = [], []
    for cells in markdown.tables(text):
        try:
            names.meanings(cells.cells.columns, options.mapping)
        except InputError as error:  # --map is for another of its tables
            refusals.append(error)
            continue
        try:
            results.append(_table(cells, options, "a Markdown table"))
        except NoFigure as error:
            refusals.insert(0, error)
    if not results:
        raise refusals[0] if refusals else InputError("it has a Markdown table without a header")
    first, *others = results
    first.rows = pl.concat([parsed.rows for parsed in results], how="diagonal_relaxed")
    for other in others:
        first.notes += [note for note in other.notes if note not in first.notes]
        first.questions += other.questions
        first.unscoped_name = first.unscoped_name or other.unscoped_name
    first.notes += [f"{len(refusals)} of its tables hold no time or rate, and are left out."] * bool(refusals)
    return first


def _parquet(file: BinaryIO, options: Options) -> ParsedFile:
    try:
        parquet = pq.ParquetFile(file)
        # It is compressed, so its size on disk says little.
        limit_rows(parquet.metadata.num_rows)
        if parquet.metadata.num_rows * len(parquet.schema_arrow) > MAX_PARQUET_CELLS:
            raise InputError(f"it has more than {MAX_PARQUET_CELLS:,} cells, which is the limit for a table")
        rows = parquet.read()
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"it is a damaged Parquet file: {error}") from error
    if set(own.SIGNATURE) <= set(rows.column_names):
        return _without_mapping(own.from_parquet(rows), options)
    return _table(grid.from_frame(pl.DataFrame(rows)), options)


def _table(cells: grid.Grid, options: Options, kind: str = "a table") -> ParsedFile:
    if all(map(cells.find, own.SIGNATURE)):
        return _without_mapping(own.from_csv(cells, options), options)
    if step_table.is_chart(cells):
        return step_table.read_chart(cells, options)
    if step_table.is_history(cells):
        return step_table.read_history(cells, options)
    return table.read(cells, options, kind)


def _without_mapping(parsed: ParsedFile, options: Options) -> ParsedFile:
    if options.mapping:
        parsed.notes.append("--map does not apply to this format.")
    return parsed
