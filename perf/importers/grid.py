"""A table's header and rows, as spreadsheets really save them."""

import csv
import io
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice

from perf.errors import InputError
from perf.importers import names, values

DELIMITERS = ",;\t|"
LINES_TO_JUDGE_BY = 60


@dataclass(frozen=True)
class Grid:
    header: list[str]
    rows: list[tuple[int, list[str]]]  # with their line numbers
    decimal: str | None

    def index(self, name: str) -> int | None:
        """An exact spelling wins over one that differs in case."""
        if name in self.header:
            return self.header.index(name)
        return next(
            (i for i, header in enumerate(self.header) if names.plain(header) == names.plain(name)), None
        )

    def cells(self, index: int) -> list[str]:
        return [cells[index] for _, cells in self.rows]


def read(text: str, mapped: Collection[str], decimal: str | None) -> Grid:
    try:
        delimiter, header_line = _find_header(text, {names.plain(name) for name in mapped})
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=False)
        lines = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise InputError(f"it is not a readable table: {error}") from error
    (_, header), *body = [(line, row) for line, row in lines if line >= header_line and any(row)]

    rows = []
    for line, row in body:
        if any(row[len(header) :]):
            raise InputError(
                f"line {line} has {len(row)} cells, and the header on line {header_line} has {len(header)}"
            )
        if row != header:  # exports that were joined repeat it
            rows.append((line, row + [""] * (len(header) - len(row))))
    if repeated := [name for name, count in Counter(filter(None, header)).items() if count > 1]:
        raise InputError(f"the header has {repeated[0]!r} twice")
    return Grid(header, rows, decimal or values.decimal_mark((c for _, row in rows for c in row), delimiter))


def _find_header(text: str, mapped: set[str]) -> tuple[str, int]:
    """The line and separator that give the most known names, or else the first of the widest lines."""
    best, found = (0, 1), None
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        for row in islice(reader, LINES_TO_JUDGE_BY):
            cells = [cell for cell in row if cell.strip()]
            known = sum(
                bool(names.column_for(c)) or names.plain(c) in (*mapped, "name", "step") for c in cells
            )
            if (known, len(cells)) > best:
                best, found = (known, len(cells)), (delimiter, reader.line_num)
    if found is None:
        raise InputError(
            "it is not a format that can be imported: a Megatron log with iteration lines, a table with a "
            "header, the DoRA paper's JSON, or dorabench's Parquet"
        )
    return found
