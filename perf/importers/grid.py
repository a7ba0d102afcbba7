"""A table's header and cells, as spreadsheets really save them."""

import csv
import io
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, product, zip_longest
from typing import Any, NamedTuple

import polars as pl

from perf.errors import InputError
from perf.importers import names, values
from perf.importers.parsed import BadCell, Options, Unanswered, limit_rows

DELIMITERS = ",;\t|"
LINES_TO_JUDGE_BY, LONGEST_HEADER = 60, 2**17 - 1


@dataclass
class Grid:
    cells: pl.DataFrame  # text without its padding, null where empty, under the header's names
    lines: pl.Series  # each row's number in the file
    usual_mark: str | None = "."  # the decimal mark, where neither the numbers nor --decimal tell
    counted_in: str = "line"
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        """Drops empty rows, and the header that joined exports repeat."""
        if not self.cells.width:
            raise InputError("it is a table without any column of numbers or text")
        cells = self.cells.select(pl.all().str.strip_chars().replace("", None))
        is_header = pl.all_horizontal(column.eq_missing(column.name) for column in cells)
        kept = cells.select(~(pl.all_horizontal(pl.all().is_null()) | is_header)).to_series()
        self.cells, self.lines = cells.filter(kept), self.lines.filter(kept)

    def find(self, name: str) -> str | None:
        return next((header for header in self.cells.columns if names.plain(header) == name), None)

    def leave_out(self, unwanted: pl.Series, why: str) -> None:
        unwanted = unwanted.fill_null(False)
        if lines := self.lines.filter(unwanted).to_list():
            unit = self.counted_in if len(lines) == 1 else f"{self.counted_in}s"
            self.notes.append(f"Left out, {why}: {unit} {names.listed(list(map(str, lines)), 5)}.")
            self.cells, self.lines = self.cells.filter(~unwanted), self.lines.filter(~unwanted)

    def parse(
        self, cells: pl.Series, meaning: names.Meaning, mark: str | None, options: Options
    ) -> tuple[pl.Series, set[str]]:
        """`values.parse`, with errors that name their place."""
        try:
            return values.parse(cells, meaning, mark, options.dates)
        except BadCell as error:
            line = self.lines.filter(self.cells[cells.name] == error.cell)[0]
            cause = f"{self.counted_in} {line}, column {cells.name}: {error}"
            raise Unanswered(cause, error.questions) from error

    def mark(self, figures: Iterable[str], options: Options) -> str | None:
        """The decimal mark. Only these columns have a say, since 12.4 may be a version and 0,1 a list."""
        return options.decimal or values.decimal_mark((self.cells[h] for h in figures), self.usual_mark)


class Header(NamedTuple):
    has_figure: bool
    known_names: int
    width: int
    delimiter: str
    line: int


def find_header(text: str, mapped: Iterable[str]) -> Header | None:
    """The line and separator that give the most known names, or else the first of the widest lines."""
    wanted, lines = set(map(names.plain, mapped)), list(islice(io.StringIO(text), LINES_TO_JUDGE_BY))
    found = []
    for delimiter, (number, line) in product(DELIMITERS, enumerate(lines, 1)):
        row = next(csv.reader([line[:LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True))
        cells = [cell for cell in row if cell.strip()]
        columns = [known.column for known in map(names.meaning, cells) if known]
        named = [name for name in map(names.plain, cells) if name in wanted or name == "name"]
        has_figure = bool(set(named) & wanted or set(columns) & set(names.ANY_FIGURE))
        if len(cells) > 1 and "%|" not in line:  # a progress bar has bars and a rate too
            found.append(Header(has_figure, len(columns) + len(named), len(cells), delimiter, number))
    return max(found, key=lambda header: (header.known_names, header.width), default=None)


def read(text: str, header: Header) -> Grid:
    """By the csv module: Polars' reader tells neither a row's line nor how many cells it had."""
    body = islice(io.StringIO(text), header.line - 1, None)
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True)
    rows, line = dict[int, Sequence[str]](), header.line
    try:
        for row in reader:
            following = header.line + reader.line_num
            if following > line + 1 and _swallows_rows(row, header):
                raise csv.Error
            if any(row):
                limit_rows(len(rows))
                rows[line] = tuple(row)
            line = following
    except csv.Error as error:  # also for a cell of over 128 KiB
        raise InputError(f"line {line} opens a quotation mark that swallows the rows after it") from error
    grid = from_rows(rows, values.PROBABLY_POINT if header.delimiter == "," else None)
    *earlier, last = map(len, rows.values())
    if not text.endswith("\n") and last < min(earlier, default=0):
        grid.leave_out(grid.lines == max(rows), "as cut short")
    return grid


def _swallows_rows(row: Sequence[str], header: Header) -> bool:
    inner = (part for cell in row for part in cell.split("\n")[1:])
    return any(part.count(header.delimiter) >= header.width - 1 for part in inner)


def from_rows(rows: Mapping[int, Sequence[str]], usual_mark: str | None) -> Grid:
    """`rows` has each line's cells. The first is the header."""
    header = [" ".join(name.split()) for name in rows[min(rows)]]
    if repeated := [name for name, count in Counter(filter(None, header)).items() if count > 1]:
        raise InputError(f"the header has {repeated[0]!r} twice")
    for line, cells in rows.items():
        if len(cells) > len(header) and "".join(cells[len(header) :]).strip():
            raise InputError(f"line {line} has {len(cells)} cells, and the header has {len(header)}")
    columns = zip(header, zip_longest(*rows.values()), strict=False)
    frame = pl.DataFrame([pl.Series(name, cells[1:], pl.String) for name, cells in columns if name])
    return Grid(frame, pl.Series(list(rows)[1:], dtype=pl.Int64), usual_mark)


def from_frame(frame: pl.DataFrame) -> Grid:
    """Of typed columns, as Parquet has."""
    texts = frame.select(~pl.selectors.nested() & ~pl.selectors.binary()).with_columns(
        (pl.selectors.duration().dt.total_microseconds() / 1000).cast(pl.String) + " ms"
    )
    return Grid(texts.cast(pl.String), pl.int_range(1, len(frame) + 1, eager=True), counted_in="row")


def from_objects(objects: Sequence[Mapping[str, Any]]) -> Grid:
    def text(value: Any) -> str | None:
        return value if value is None or isinstance(value, str) else json.dumps(value)

    limit_rows(len(objects))
    header = dict.fromkeys(name for entry in objects for name in entry)
    return from_frame(pl.DataFrame({name: [text(entry.get(name)) for entry in objects] for name in header}))
