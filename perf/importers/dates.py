"""Dates as programs and spreadsheets write them. A whole column is read in one way."""

from datetime import UTC, datetime, timedelta

import polars as pl

from perf.errors import InputError
from perf.importers.parsed import Options, Question

ORDERS = {"day-first": ("%d/%m/%y", "%d/%m/%Y"), "month-first": ("%m/%d/%y", "%m/%d/%Y")}
ORDER_QUESTION = Question(
    "Which comes first in its dates?",
    {"the day": Options(dates="day-first"), "the month": Options(dates="month-first")},
)
UNAMBIGUOUS = ("%d.%m.%y", "%d.%m.%Y", "%d/%B/%y", "%d/%B/%Y", "%B/%d/%Y", "%Y/%m/%d", "%Y.%m.%d")
TIME_OF_DAY = r"(?i)[ T,]+(\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)? ?(?:[AP]M)?)(?: ?(?:UTC|Z))?$"
TIMES = ("%I:%M:%S%p", "%I:%M%p", "%H:%M:%S%.f", "%H:%M")
# Numbers that count from an origin: a spreadsheet's days, and Unix time in seconds and milliseconds.
COUNTS = (
    (3e4, 8e4, datetime(1899, 12, 30), 86400.0),
    (1e9, 4e9, datetime(1970, 1, 1), 1.0),
    (1e12, 4e12, datetime(1970, 1, 1), 1e-3),
)


class DateError(InputError):
    def __init__(self, cell: str, problem: str, question: Question | None = None) -> None:
        super().__init__(f"{cell!r} {problem}")
        self.cell, self.question = cell, question


def parse(cells: pl.Series, order: str | None) -> pl.Series:
    """In UTC, which a date without a zone is taken to be in."""
    standard = pl.Series([_standard(text) for text in cells], dtype=pl.Datetime("us"))
    if not standard.null_count():
        return standard
    readings = [standard.fill_null(_written(cells, ORDERS[name])) for name in ([order] if order else ORDERS)]
    first, *others = sorted(readings, key=pl.Series.null_count)
    for cell in cells.filter(first.is_null()).head(1):
        raise DateError(
            cell, "is not a date like 2026-03-14. To keep the column as text, give --map tag:date=COLUMN"
        )
    for other in (other for other in others if not other.null_count()):
        for cell in cells.filter(first != other).head(1):
            raise DateError(cell, "could have the day or the month first", ORDER_QUESTION)
    return first


def _standard(text: str) -> datetime | None:
    try:
        if text.replace(".", "", 1).isdecimal():
            for low, high, origin, seconds in COUNTS:
                if low < float(text) < high:
                    return origin + timedelta(seconds=round(float(text) * seconds))
        moment = datetime.fromisoformat(text.upper())
        return moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
    except (ValueError, OverflowError):
        return None


def _written(cells: pl.Series, ordered: tuple[str, ...]) -> pl.Series:
    day = pl.first().str.replace(TIME_OF_DAY, "").str.replace_all(r"[-, ]+", "/")
    clock = pl.first().str.extract(TIME_OF_DAY).str.replace(" ", "").fill_null("0:00")
    days = [day.str.to_date(form, strict=False) for form in (*ordered, *UNAMBIGUOUS)]
    date = pl.coalesce(pl.when(one.dt.year() >= 1970).then(one) for one in days)
    time = pl.coalesce(clock.str.to_time(form, strict=False) for form in TIMES)
    return cells.to_frame().select(date.dt.combine(time)).to_series()
