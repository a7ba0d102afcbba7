"""A W&B chart's export: a step in each row, and a column `<run> - <metric>` for each line."""

import statistics
from collections import defaultdict

from perf.errors import InputError
from perf.importers import names, table, values
from perf.importers.grid import Grid
from perf.importers.parsed import Options, ParsedFile, Record, first_steady, timing


def recognises(grid: Grid) -> bool:
    series = [name for name in grid.header[1:] if name]
    return bool(series) and all(" - " in name for name in series) and not names.column_for(grid.header[0])


def read(grid: Grid, options: Options) -> ParsedFile:
    runs: dict[str, dict[str, int]] = defaultdict(dict)
    for index, header in enumerate(grid.header):
        if index and header and not header.upper().endswith(("__MIN", "__MAX")):
            run, _, metric = header.rpartition(" - ")
            runs[run][metric] = index
    metrics = list(dict.fromkeys(metric for found in runs.values() for metric in found))
    chosen = _figures(metrics, options)

    records = []
    for run, found in runs.items():
        record = Record(f"run {run!r}", {}, {"name": run})
        series = {
            column: _series(grid, column, found[metric])
            for column, metric in chosen.items()
            if metric in found
        }
        record.identity = (run.lower(), {column: points[:2] for column, points in series.items()})
        for column, points in series.items():
            if steady := points[first_steady(points) :]:
                record.columns |= (
                    timing(steady) if column == "time_ms" else {column: statistics.median(steady)}
                )
                skipped = f"{len(points) - len(steady)} of {len(points)}"
                record.columns["message"] = f"The first {skipped} logged steps are left out as warm-up."
        if not record.columns:
            record.columns = {
                "status": "error",
                "message": "The chart has no step of this run beyond the first.",
            }
        records.append(record)
    return ParsedFile(
        "a W&B chart", records, [f"Columns: {', '.join(f'{c} from {m}' for c, m in chosen.items())}."]
    )


def _figures(metrics: list[str], options: Options) -> dict[str, str]:
    by_plain = {names.plain(metric): metric for metric in metrics}
    chosen: dict[str, str] = {}
    for column, source in options.mapping.items():
        if column not in names.FIGURES:
            raise InputError(
                f"a chart's lines can only be {', '.join(names.FIGURES)}. Give {column} with --set"
            )
        if (metric := by_plain.get(names.plain(source.rpartition(" - ")[2]))) is None:
            raise table.unknown_source(source, metrics)
        chosen[column] = metric
    for column in names.FIGURES:
        fitting = [m for m in metrics if names.column_for(m) == column and m not in chosen.values()]
        if len(fitting) > 1 and column not in chosen:
            raise InputError(
                f"{' and '.join(fitting)} could each be {column}. Choose with --map {column}=NAME"
            )
        if fitting:
            chosen.setdefault(column, fitting[0])
    if not chosen:
        raise table.no_figure(metrics)
    return chosen


def _series(grid: Grid, column: str, index: int) -> list[float]:
    points = []
    for line, cells in grid.rows:
        try:
            points.append(values.parse(column, cells[index], grid.decimal))
        except InputError as error:
            raise InputError(f"line {line}, column {grid.header[index]}: {error}") from error
    return [point for point in points if point]
