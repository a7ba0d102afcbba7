"""Dates as programs and spreadsheets write them. A whole column is read in one way."""

import re
from datetime import UTC, datetime, timedelta

import polars as pl
from dateutil import parser

from perf.importers.parsed import BadCell, Options, Question

ORDERS = DAY_FIRST, MONTH_FIRST = "day-first", "month-first"
ORDER_QUESTION = Question(
    "Which comes first in its dates?",
    {"the day": Options(dates=DAY_FIRST), "the month": Options(dates=MONTH_FIRST)},
)
EITHER_ORDER = re.compile(r"(\d\d?)[-/](\d\d?)[-/]")
UNIX, SPREADSHEET = datetime(1970, 1, 1), datetime(1899, 12, 30)
# Numbers that count from an origin: their range, the origin, and the seconds in their unit.
COUNTS = ((3e4, 8e4, SPREADSHEET, 86400.0), (1e9, 4e9, UNIX, 1.0), (1e12, 4e12, UNIX, 1e-3))


def parse(cells: pl.Series, order: str | None) -> list[datetime]:
    """In UTC, which a date without a zone is taken to be in."""
    pairs = {text: (int(m[1]), int(m[2])) for text in cells if (m := EITHER_ORDER.match(text))}
    shown = {ORDERS[pair.index(max(pair))] for pair in pairs.values() if max(pair) > 12}
    order = order or (shown.pop() if len(shown) == 1 else None)
    for text, (first, second) in pairs.items():
        if not order and first != second:
            raise BadCell(text, "could have the day or the month first", ORDER_QUESTION)
    return [_moment(text, order == DAY_FIRST if text in pairs else "." in text[:3]) for text in cells]


def _moment(text: str, day_first: bool) -> datetime:
    try:
        for low, high, origin, seconds in COUNTS:
            if text.replace(".", "", 1).isdecimal() and low < float(text) < high:
                return origin + timedelta(seconds=round(float(text) * seconds))
        moment = parser.parse(text.upper(), default=datetime.min, dayfirst=day_first)
        if moment.year >= UNIX.year:
            return moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
    except (ValueError, OverflowError):
        pass
    raise BadCell(text, "is not a date like 2026-03-14. To keep it as text, give --map tag:date=COLUMN")
