"""A heat map of speedups, as an HTML table whose cells are links."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import polars as pl

from perf.ui.kit import markup, report

GAIN, LOSS = "20, 149, 140", "214, 69, 65"
FULL_COLOR_AT = 3.0


class Cell(NamedTuple):
    url: str
    speedup: float | None = None
    detail: str = ""  # a cell with neither is unmeasured

    @property
    def figure(self) -> str:
        return f"{self.speedup:.2f}×" if self.speedup else ""

    @property
    def text(self) -> str:
        return f"{self.figure} ({self.detail})" if self.speedup else self.detail

    @property
    def shade(self) -> str:
        if not self.speedup:
            return "none"
        strength = 0.12 + 0.55 * min(1, abs(math.log(self.speedup, FULL_COLOR_AT)))
        return f"rgba({GAIN if self.speedup >= 1 else LOSS}, {strength:.2f})"


def draw(corner: str, cells: Mapping[tuple[str, str], Cell]) -> None:
    """`cells` has one for every row and column, in their order."""
    rows, columns = (list(dict.fromkeys(side)) for side in zip(*cells, strict=True))
    plain = {column: [cells[row, column].text for row in rows] for column in columns}
    report.html(
        markup.templates.heat_map(corner, rows, columns, cells), pl.DataFrame({corner: rows, **plain})
    )
