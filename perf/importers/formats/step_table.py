"""Tables with a step in each row: a W&B chart's export, or one run's history, as CSV loggers write it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import polars as pl

from perf.errors import InputError
from perf.importers import names, questions, steady, values
from perf.importers.formats import step_log
from perf.importers.formats.entries import TEXT_COLUMNS, Log
from perf.importers.grid import Grid
from perf.importers.parsed import TAG_PREFIX, Options, ParsedFile

# The columns that make each row a run of its own, if they vary.
OF_RUNS = ("run_id", "status", *TEXT_COLUMNS, *steady.SETTINGS)


def read(grid: Grid, options: Options) -> ParsedFile | None:
    """None for a table of runs."""
    first, *series = grid.cells.columns
    runs: dict[str, dict[str, str]] = defaultdict(dict)  # the name of each of a run's columns
    if series and all(" - " in header for header in series) and names.plain(first) not in names.EXACT:
        for header in (header for header in series if not header.upper().endswith(("__MIN", "__MAX"))):
            run, _, metric = header.rpartition(" - ")
            runs[run][header] = metric
        mapping = {column: name.rpartition(" - ")[2] for column, name in options.mapping.items()}
        kind, log = "a W&B chart", Log(replace(options, mapping=mapping))
    elif _is_history(grid):
        runs[""] = {header: header for header in grid.cells.columns}
        kind, log = "a table of steps", Log(options)
    else:
        return None
    for run, metrics in runs.items():
        log.run.stated[f"{TAG_PREFIX}name"] = run or None
        log.run.checksums.extend(run.lower().encode())  # two runs of a chart may show the same figures
        cells = _with_points(grid, list(metrics), options).rename(metrics)
        _require_numbers(grid, cells, log.meanings(tuple(cells.columns)))
        for row in cells.iter_rows(named=True):
            log.add_settings(row)
            log.add(step_log.fields_of(row))
        log.start_run()
    if parsed := log.result(kind):
        return parsed
    raise questions.no_figure(
        list({name: None for metrics in runs.values() for name in metrics.values()}), kind
    )


def _require_numbers(grid: Grid, cells: pl.DataFrame, found: Mapping[str, names.Meaning]) -> None:
    """A log has words among its figures, and a column of figures has none."""
    for name in (name for name, known in found.items() if known.column in (*names.ANY_FIGURE, names.MEMORY)):
        is_odd = cells[name].cast(pl.Float64, strict=False).is_null() & ~cells[name].str.contains(
            values.EMPTY
        )
        for line, text in zip(grid.lines.filter(is_odd), cells[name].filter(is_odd), strict=True):
            if not step_log.fields_of({name: text}):
                raise InputError(f"{grid.counted_in} {line}, column {name}: {text[:80]!r} is not a number")


def _is_history(grid: Grid) -> bool:
    found = names.meanings(grid.cells.columns, {})
    counter = [*names.best(found, names.STEP), *names.best(found, names.ITERATION)]
    # "Steps" is how many a run took.
    if not counter or names.plain(counter[0]).endswith("s") or grid.find("name"):
        return False
    of_runs = (grid.cells[header].drop_nulls() for header, known in found.items() if known.column in OF_RUNS)
    steps = grid.cells[counter[0]].cast(pl.Float64, strict=False).drop_nulls()
    rises = steps.is_sorted() or steady.is_cumulative(steps)
    return steps.n_unique() > 2 and rises and all(cells.n_unique() < 2 for cells in of_runs)


def _with_points(grid: Grid, headers: list[str], options: Options) -> pl.DataFrame:
    """The cells as a log would have them."""
    mark, cells = (
        grid.mark(headers, options),
        grid.cells.select(pl.selectors.by_name(headers).str.normalize("NFKC")),
    )
    for header in headers:  # refuses a number that could be read in two ways
        unclear = grid.cells[header].filter(cells[header].str.contains(values.EITHER_WAY))
        grid.parse(unclear, names.Meaning("number"), mark, options)
    is_number = pl.all().str.contains(r"^[-+\d.]*,\d") & (mark == ",")
    return cells.select(
        pl.when(is_number).then(pl.all().str.replace_many({".": "", ",": "."})).otherwise(pl.all())
    )
