"""A heat map of speedups, as an HTML table: its cells are real links, which a chart's marks are not."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

import polars as pl

from perf.ui.kit import report

GAIN, LOSS = "20, 149, 140", "214, 69, 65"
FULL_COLOR_AT = 3.0
CELL = "padding: 0.4rem 0.7rem; border: 1px solid rgba(128, 128, 128, 0.25); text-align: center"


class Cell(NamedTuple):
    url: str
    speedup: float | None = None
    detail: str = ""  # a cell with neither is unmeasured


def draw(
    corner: str, rows: Sequence[str], columns: Sequence[str], cells: Mapping[tuple[str, str], Cell]
) -> None:
    head = "".join(f'<th scope="col" style="{CELL}">{escape(name)}</th>' for name in (corner, *columns))
    body = "".join(
        f'<tr><th scope="row" style="{CELL}; text-align: left; font-weight: 400">{escape(row)}</th>'
        f"{''.join(_markup(cells[row, column]) for column in columns)}</tr>"
        for row in rows
    )
    markup = (
        '<div style="overflow-x: auto"><table class="heat-map" style="border-collapse: collapse; '
        f'width: 100%; font-size: 0.9rem"><tr>{head}</tr>{body}</table></div>'
    )
    plain = {column: [_text(cells[row, column]) for row in rows] for column in columns}
    report.html(markup, pl.DataFrame({corner: list(rows), **plain}))


def _text(cell: Cell) -> str:
    return f"{f'{cell.speedup:.2f}×' if cell.speedup else ''} {cell.detail}".strip()


def _markup(cell: Cell) -> str:
    anchor = f'<a href="{escape(cell.url)}" style="color: inherit; text-decoration: none; display: block'
    if not _text(cell):
        hint = 'aria-label="Not measured: run it" title="Not measured: run it"'
        return f'<td style="{CELL}">{anchor}; opacity: 0.5" {hint}>+</a></td>'
    shade, figure = "", ""
    if cell.speedup:
        strength = 0.12 + 0.55 * min(1, abs(math.log(cell.speedup, FULL_COLOR_AT)))
        shade = f"; background: rgba({GAIN if cell.speedup >= 1 else LOSS}, {strength:.2f})"
        figure = f"<strong>{cell.speedup:.2f}×</strong><br>"
    return f'<td style="{CELL}{shade}">{anchor}">{figure}<small>{escape(cell.detail)}</small></a></td>'
