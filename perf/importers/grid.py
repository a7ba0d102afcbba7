"""A table's header and cells, as spreadsheets really save them."""

import csv
import io
import json
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple

import polars as pl
import pyarrow as pa

from perf.errors import InputError
from perf.importers import names, values
from perf.importers.parsed import WHERE, Options, Unanswered, limit_rows

DELIMITERS = ",;\t|"
LINES_TO_JUDGE_BY, CELLS_AT_ONCE = 60, 100_000


@dataclass
class Grid:
    cells: pl.DataFrame  # text without its padding, null where empty, under the header's names
    lines: pl.Series  # each row's number in the file
    usual_mark: str | None = "."  # the decimal mark, where neither the numbers nor --decimal tell
    notes: list[str] = field(default_factory=list)
    cut_columns: Sequence[str] = ()  # that the last row lacks, though every other row has them
    counted_in: str = "line"

    def find(self, name: str) -> str | None:
        return next((header for header in self.cells.columns if names.plain(header) == name), None)

    def where(self) -> pl.Series:
        return (f"{self.counted_in} " + self.lines.cast(pl.String)).alias(WHERE)

    def leave_out(self, unwanted: pl.Series, why: str) -> None:
        unwanted = unwanted.fill_null(False)
        if lines := self.lines.filter(unwanted).to_list():
            listed = ", ".join(map(str, lines[:5])) + f" and {len(lines) - 5:,} more" * (len(lines) > 5)
            self.notes.append(f"Left out, {why}: {self.counted_in}{'s' * (len(lines) > 1)} {listed}.")
            self.cells, self.lines = self.cells.filter(~unwanted), self.lines.filter(~unwanted)

    def parse(
        self, header: str, meaning: names.Meaning, mark: str | None, options: Options
    ) -> tuple[pl.Series, set[str]]:
        """`values.parse`, with errors that name their place."""
        try:
            return values.parse(meaning.column, self.cells[header], mark, meaning.unit, options.dates)
        except values.UnknownUnit:
            question = names.unit_question(header, meaning.column)
            raise Unanswered(f"column {header} does not give its unit", [question]) from None
        except values.CellError as error:
            line = self.lines.filter(self.cells[header] == error.cell)[0]
            cause = f"{self.counted_in} {line}, column {header}: {error}"
            raise Unanswered(cause, [error.question]) if error.question else InputError(cause) from error

    def marks(self, headers: Collection[str], options: Options) -> dict[str, str | None]:
        """The decimal mark of each column of fractions: by its own numbers, or else by the others'.

        No other column has a say, since 12.4 may be a version and 0,1 a list.
        """
        own = {h: options.decimal or values.decimal_mark([self.cells[h]]) for h in headers}
        shown = set(filter(None, own.values()))
        shared = options.decimal or (
            self.usual_mark if not shown else shown.pop() if len(shown) == 1 else None
        )
        return {"": shared} | {header: mark or shared for header, mark in own.items()}


class Header(NamedTuple):
    delimiter: str
    line: int
    has_figure: bool


def find_header(text: str, mapped: Iterable[str]) -> Header | None:
    """The line and separator that give the most known names, or else the first of the widest lines."""
    wanted, lines = set(map(names.plain, mapped)), list(islice(io.StringIO(text), LINES_TO_JUDGE_BY))
    best, found = (0, 1), None
    for delimiter in DELIMITERS:
        for number, line in enumerate(lines, 1):
            row = next(
                csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), []
            )
            cells = [cell for cell in row if cell.strip()]
            columns = [known.column for known in map(names.meaning, cells) if known]
            named = sum(names.plain(cell) in wanted for cell in cells)
            score = (len(columns) + named + sum(names.plain(cell) == "name" for cell in cells), len(cells))
            if len(cells) > 1 and score > best:
                best, found = (
                    score,
                    Header(delimiter, number, bool(named or set(columns) & {*names.ANY_FIGURE})),
                )
    return found


def read(text: str, header: Header) -> Grid:
    if '"' in text:
        rows = _quoted_rows(text, header)
    else:
        lines = pl.Series([text]).str.split("\n").explode().to_frame("text").with_row_index("line", 1)
        lines = lines.slice(header.line - 1).filter(
            pl.col("text").str.strip_chars(f" {header.delimiter}") != ""
        )
        limit_rows(len(lines) - 1)
        rows = lines.select("line", cells=pl.col("text").str.split(header.delimiter))
    mark = values.PROBABLY_POINT if header.delimiter == "," else None
    return from_rows(rows, mark, ends_in_newline=text.endswith("\n"))


def _quoted_rows(text: str, header: Header) -> pl.DataFrame:
    """By the csv module: Polars' reader tells neither a row's line nor how many cells it had."""
    reader = csv.reader(
        islice(io.StringIO(text), header.line - 1, None), delimiter=header.delimiter, skipinitialspace=True
    )
    parts, lines, cells, ends = [], [], [], [0]
    line, width, count = header.line, 0, -1
    unclosed = "line {} opens a quotation mark that is not closed, and so swallows the rows after it"
    try:
        for row in reader:
            width, following = width or len(row), header.line + reader.line_num
            if following > line + 1:
                inner = chain.from_iterable(cell.split("\n")[1:] for cell in row)
                if any(part.count(header.delimiter) >= width - 1 for part in inner):
                    raise InputError(unclosed.format(line))
            if any(row):
                limit_rows(count := count + 1)
                lines.append(line)
                cells += row
                ends.append(len(cells))
            if len(cells) > CELLS_AT_ONCE:
                parts.append(_lists(cells, ends))
                cells, ends = [], [0]
            line = following
    except csv.Error as error:  # a cell of over 128 KiB
        raise InputError(unclosed.format(line)) from error
    return pl.DataFrame({"line": lines, "cells": pl.concat([*parts, _lists(cells, ends)])})


def _lists(cells: list[str], ends: list[int]) -> pl.Series:
    return pl.Series(pa.ListArray.from_arrays(pa.array(ends, pa.int32()), pa.array(cells, pa.string())))


def from_rows(rows: pl.DataFrame, mark: str | None, ends_in_newline: bool = True) -> Grid:
    """`rows` has each one's `line` and its list of `cells`. The first is the header."""
    header, rows = [" ".join(name.split()) for name in rows["cells"][0]], rows.slice(1)
    if repeated := [name for name, count in Counter(filter(None, header)).items() if count > 1]:
        raise InputError(f"the header has {repeated[0]!r} twice")
    cells, width = pl.col("cells"), len(header)
    rows = rows.with_columns(count=cells.list.len())
    long = rows.filter(pl.col("count") > width).filter(
        cells.list.slice(width).list.join("").str.strip_chars() != ""
    )
    for line, count in long.select("line", "count").head(1).rows():
        raise InputError(f"line {line} has {count} cells, and the header has {width}")

    columns = [
        cells.list.get(place, null_on_oob=True).alias(name) for place, name in enumerate(header) if name
    ]
    grid = _tidy(Grid(rows.select(columns), rows["line"], mark))
    short = rows.filter(pl.col("count") < width, pl.col("line").is_in(grid.lines.implode()))
    if len(short) == 1 and short["line"][0] == grid.lines[-1]:
        if ends_in_newline:
            grid.cut_columns = header[short["count"][0] :]
        else:
            grid.leave_out(grid.lines == grid.lines[-1], "as cut short")
    return grid


def from_frame(frame: pl.DataFrame) -> Grid:
    """Of typed columns, as Parquet has."""
    simple = [column for column in frame if not column.dtype.is_nested() and column.dtype != pl.Binary]
    texts = [
        (column.dt.total_microseconds() / 1000).cast(pl.String) + " ms"
        if column.dtype == pl.Duration
        else column.cast(pl.String)
        for column in simple
    ]
    return _tidy(Grid(pl.DataFrame(texts), pl.int_range(1, len(frame) + 1, eager=True), counted_in="row"))


def from_objects(objects: Sequence[Mapping[str, Any]]) -> Grid:
    limit_rows(len(objects))
    header = dict.fromkeys(name for entry in objects for name in entry)

    def text(value: Any) -> str | None:
        return value if value is None or isinstance(value, str) else json.dumps(value)

    return from_frame(
        pl.DataFrame([pl.Series(n, [text(o.get(n)) for o in objects], pl.String) for n in header])
    )


def _tidy(grid: Grid) -> Grid:
    """Without empty rows, or the header that joined exports repeat."""
    if not grid.cells.width:
        raise InputError("it is a table without any column of numbers or text")
    cells = grid.cells.select(pl.all().str.strip_chars().replace("", None))
    repeats = pl.all_horizontal(
        pl.nth(place).eq_missing(pl.lit(name)) for place, name in enumerate(cells.columns)
    )
    kept = cells.select(~(pl.all_horizontal(pl.all().is_null()) | repeats)).to_series()
    grid.cells, grid.lines = cells.filter(kept), grid.lines.filter(kept)
    return grid
