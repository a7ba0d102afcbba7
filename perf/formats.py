"""Rows as text: the --format choices."""

import csv
import io
import json
import math
import re
import sys
from collections.abc import Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


class Format(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"
    markdown = "markdown"


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.splitlines()))


def printable(text: str) -> str:
    """A terminal obeys control characters, so those in a user's text are spelt out."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)


def print_rows(
    columns: Sequence[str], rows: Sequence[Mapping[str, Any]], form: Format, file: TextIO | None = None
) -> None:
    cells = [[row[column] for column in columns] for row in rows]
    file = file or sys.stdout
    if form is Format.json:
        objects = [dict(zip(columns, map(_json_value, line), strict=True)) for line in cells]
        print(json.dumps(objects, indent=2, default=str), file=file)
    elif form is Format.csv:
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        writer.writerows([map(spreadsheet_value, line) for line in [columns, *cells]])
        file.write(printable(text.getvalue()) if file.isatty() else text.getvalue())
    elif form is Format.markdown:
        for line in [columns, ["---"] * len(columns), *cells]:
            print("|", " | ".join(escape_markdown(readable(value)) for value in line), "|", file=file)
    else:
        _print_table(columns, cells, file)


def warn_of_skipped(problems: Mapping[Path, str]) -> None:
    for path, problem in problems.items():
        print(printable(f"Skipped {path}: {problem}"), file=sys.stderr)


def _print_table(columns: Sequence[str], cells: list[list[Any]], file: TextIO) -> None:
    header = (Column(Text(printable(name)), overflow="fold") for name in columns)
    table = Table(*header, box=box.SIMPLE_HEAD, show_edge=False)
    for line in cells:
        table.add_row(*(Text(readable(v), justify="left" if isinstance(v, str) else "right") for v in line))
    # A pipe has no width to wrap to.
    Console(file=file, width=None if file.isatty() else 100_000).print(table)


def readable(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    if isinstance(value, list):
        return ", ".join(map(readable, value))
    if isinstance(value, dict):
        return ", ".join(f"{readable(key)}={readable(entry)}" for key, entry in value.items())
    return "" if value is None else printable(str(value))


def _json_value(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def spreadsheet_value(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, default=str)
    # The apostrophe stops a spreadsheet from running the text as a formula.
    return (
        f"'{value}"
        if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
        else value
    )
