"""Tables with a step in each row: a W&B chart's export, or one run's history, as CSV loggers write it."""

from collections import defaultdict
from collections.abc import Mapping

import polars as pl

from perf.errors import InputError
from perf.importers import names, steady
from perf.importers.grid import Grid
from perf.importers.names import Meaning
from perf.importers.parsed import Options, ParsedFile, Question, Record, Unanswered, frame_of

# Of the columns that make each row a run of its own.
OF_RUNS = ("run_id", "status", "implementation", "model", "gpu", names.METHOD, *steady.SETTINGS)


def is_chart(grid: Grid) -> bool:
    """A chart has a column `<run> - <metric>` for each line."""
    first, *series = grid.cells.columns
    return bool(series) and all(" - " in name for name in series) and names.plain(first) not in names.EXACT


def is_history(grid: Grid) -> bool:
    found = names.meanings(grid.cells.columns, {})
    counter = [*names.best(found, names.STEP), *names.best(found, names.ITERATION)]
    # "Steps" is how many a run took.
    if not counter or names.plain(counter[0]).endswith("s") or grid.find("name"):
        return False
    steps = grid.cells[counter[0]].cast(pl.Float64, strict=False).drop_nulls()
    varying = [
        h
        for h, known in found.items()
        if known.column in OF_RUNS and grid.cells[h].drop_nulls().n_unique() > 1
    ]
    return steps.n_unique() > 2 and steps.is_sorted() and not varying


def read_history(grid: Grid, options: Options) -> ParsedFile:
    kind, found = "a table of one run's steps", names.meanings(grid.cells.columns, options.mapping)
    stated = {
        known.column: grid.parse(header, known, ".", options)[0].drop_nulls().first()
        for header, known in found.items()
        if known.column in ("model", "gpu", "precision", "implementation", names.METHOD)
    }
    parsed = ParsedFile(kind, pl.DataFrame())
    record = _record(grid, {header: header for header in found}, found, options, parsed)
    if not record.columns.keys() & set(names.ANY_FIGURE):
        raise _unusable(parsed, grid.cells.columns)
    record.columns |= stated
    parsed.rows = frame_of([record])
    return parsed


def read_chart(grid: Grid, options: Options) -> ParsedFile:
    runs: dict[str, dict[str, str]] = defaultdict(dict)
    for header in grid.cells.columns[1:]:
        if not header.upper().endswith(("__MIN", "__MAX")):
            run, _, metric = header.rpartition(" - ")
            runs[run][metric] = header
    metrics = list(dict.fromkeys(metric for lines in runs.values() for metric in lines))
    mapping = {left: source.rpartition(" - ")[2] for left, source in options.mapping.items()}
    found = names.meanings(metrics, mapping, [names.FROM_WANDB])
    for left in (left for left in mapping if left not in (*names.TARGETS, *names.FIGURES)):
        raise InputError(f"a chart's lines can only be times, rates and memory. Give {left} with --set")
    for column in names.ANY_FIGURE:
        if len(tied := names.best(found, column)) > 1:
            question = Question(
                f"Which is {column}?", {name: Options(mapping={column: name}) for name in tied}
            )
            raise Unanswered(f"{' and '.join(tied)} could each be {column}", [question])

    parsed, records = ParsedFile("a W&B chart", pl.DataFrame()), []
    for run, lines in runs.items():
        record = _record(grid, lines, found, options, parsed)
        record.where, record.tags, record.identity = (
            f"run {run!r}",
            {"name": run},
            (run.lower(), record.identity),
        )
        if not record.columns.keys() & set(names.ANY_FIGURE):
            record.columns = {
                "status": "error",
                "message": "The chart has no step of this run beyond the first.",
            }
        records.append(record)
    has_line = any(known.column in names.ANY_FIGURE for known in found.values())
    if all("status" in record.columns for record in records) and (parsed.questions or not has_line):
        raise _unusable(parsed, metrics)
    parsed.rows, parsed.notes = frame_of(records), list(dict.fromkeys(parsed.notes))
    return parsed


def _unusable(parsed: ParsedFile, logged: list[str]) -> InputError:
    if parsed.questions:
        return Unanswered(f"it is {parsed.format} whose times do not give their unit", parsed.questions[:1])
    return names.no_figure(logged, parsed.format)


def _record(
    grid: Grid, headers: Mapping[str, str], found: Mapping[str, Meaning], options: Options, parsed: ParsedFile
) -> Record:
    """`headers` has the column of each name. Adds to the notes and questions of `parsed`."""
    wanted = (*names.ANY_FIGURE, *names.OF_STEPS, names.MEMORY, *steady.SETTINGS)
    numeric = {
        name: header for name, header in headers.items() if name in found and found[name].column in wanted
    }
    fractions = [h for name, h in numeric.items() if found[name].column in (*names.ANY_FIGURE, names.MEMORY)]
    marks, series, found = grid.marks(fractions, options), [], dict(found)
    for name, header in numeric.items():
        known, mark = found[name], marks.get(header, marks[""])
        if known.column in (names.TIME, names.MEMORY) and grid.cells[header].str.contains(r"[a-zA-Z]$").all():
            found[name] = names.EXACT[known.column]._replace(doubt=known.doubt)  # the cells give their units
        elif known.column == names.CLOCK and grid.cells[header].str.contains(r"^\d{4}-").all():
            moments, _ = grid.parse(header, Meaning("created_at"), mark, options)
            series.append((moments.dt.epoch("ms") / 1000).alias(steady.TIMESTAMPS))
            continue
        else:
            known = Meaning("number")
        series.append(grid.parse(header, known, mark, options)[0].alias(name))
    summary = steady.Summary(pl.DataFrame(series), found)
    parsed.notes += [f"Columns: {', '.join(summary.taken)}."] * bool(summary.taken)
    parsed.questions += [question for question in summary.questions if question not in parsed.questions]
    parsed.unscoped_name = parsed.unscoped_name or summary.unscoped_name
    beginning = sorted(column.drop_nulls().head(3).to_list() for column in series)
    return Record("its steps", summary.columns, identity=beginning)
