"""A table with a run in each row: W&B's or MLflow's runs, a README's, or anybody's own."""

import re
from collections.abc import Mapping

import polars as pl

from perf.importers import gpus, names, questions, values
from perf.importers.formats import trainer_totals
from perf.importers.grid import Grid
from perf.importers.names import ANY_FIGURE, MEMORY, METHOD, TIME, Meaning
from perf.importers.parsed import (
    IDENTITY,
    TAG_PREFIX,
    WHERE,
    Options,
    ParsedFile,
    Question,
    Unanswered,
    assumed,
)
from perf.workload.settings import IMPLIED

MEASURED = (*ANY_FIGURE, MEMORY)
FAILURES = {"oom": r"(?i)^\W*(cuda )?(oom|out.of.memory)\b", "error": r"(?i)^\W*(fail|error|crash)(ed)?\W*$"}
SUMMARY = r"(?i)^((grand |sub)?totals?|sum|average|avg|mean|median|std|gesamt|summe)\b[\W\d]*$"
UNIT = re.compile(
    r"(?i)units?|[(\[]?(in )?([#%-]|[µum]?s(ec(onds)?)?|min|[KMG]i?B|bytes|tokens|TFLOPS|[\w ]+(/\w+)+)[)\]]?"
)
# Tags are named as their columns are, but for those that pages and plans look for.
USUAL_TAGS = ("name", "machine", "zero_stage", "tp", "pp", "cp", "ep", "fp16", "bf16")


def read(grid: Grid, options: Options, kind: str = "a table") -> ParsedFile:
    is_wandb = bool(grid.find("name") and (grid.find("state") or grid.find("created")))
    is_mlflow = bool(grid.find("run_id") and (grid.find("source_type") or grid.find("artifact_uri")))
    kind = "a W&B runs table" if is_wandb else "MLflow's table of runs" if is_mlflow else kind
    found, is_given = _meanings(grid, options), options.settings.keys() & set(ANY_FIGURE)
    if not is_given and not any(known.column in ANY_FIGURE for known in found.values()):
        raise questions.no_figure(grid.cells.columns, kind)
    _leave_out_totals(grid, found)
    parsed = ParsedFile(kind, pl.DataFrame(), is_table=True, is_mapped=True)
    if not is_given:  # before any cell is parsed, so that a footnote's words are not taken for a bad number
        telling = [grid.cells[h] for h, known in found.items() if known.column in (*MEASURED, "status")]
        blank = pl.all_horizontal(cells.fill_null("").str.contains(values.EMPTY) for cells in telling)
        grid.leave_out(pl.select(blank).to_series(), "as they hold no time or rate")
    rows = _rows(grid, found, options, parsed)
    if not is_given:  # a figure of 0 is none either
        lacking = (pl.col(column).is_null() for column in ANY_FIGURE if column in rows)
        is_blank = rows.select(pl.all_horizontal(pl.col("status").fill_null("ok") == "ok", *lacking))[:, 0]
        grid.leave_out(is_blank, "as they hold no time or rate")
        rows = rows.filter(~is_blank)
    parsed.rows = _for_steps_that_ran(rows.with_columns(_identity(rows)), grid, found, options)
    parsed.notes += grid.notes
    with_units = {cells.name: f"{cells.name} {_unit_of(cells)}" for cells in grid.cells}
    parsed.questions += questions.unread_memory(with_units, found)
    parsed.unscoped_name = next(iter(names.best(found, names.UNSCOPED_TOKENS)), "")
    return parsed


def _meanings(grid: Grid, options: Options) -> dict[str, Meaning]:
    headers, units = grid.cells.columns, _row_of_units(grid)
    found = names.meanings(headers, options.mapping)
    for header in headers:
        own, first = found.get(header, Meaning("")), str(grid.cells[header].drop_nulls().first())
        unit = units.get(header) or _unit_of(grid.cells[header])
        said = names.meaning(f"{header} {unit}") if unit else None
        if header in units and own.column in (TIME, MEMORY):
            own = own._replace(unit=names.unit_in(unit, own.column) or own.unit)
        elif own.column in (names.CLOCK, names.SOME_TIME) and "/" in unit:
            own = said or names.meaning(unit) or own  # a "Runtime" of 2.0s/step is no clock
        elif said and own.column in ("", names.SOME_TIME, names.UNSCOPED_TOKENS):
            own = said  # "Speed" says little, until its cells say "it/s"
        if own.column == names.SOME_TIME and own.unit == "ms":
            own = Meaning(TIME, "ms", 6)  # nobody times a whole run in milliseconds
        elif own.column == "num_gpus" and gpus.count(first):
            own = Meaning("gpu", None, own.doubt + 1)
        # An empty column must not hide one that is filled.
        is_empty = own.doubt > 0 and len(grid.lines) and not grid.cells[header].count()
        found[header] = Meaning("") if is_empty or own.column in names.OF_STEPS else own

    columns = {known.column for known in found.values()} | set(options.settings)
    for header in (header for header in headers if not found[header].column):
        spelling = names.plain(header).removeprefix("args.").removeprefix("config.")
        if "implementation" in columns and spelling in names.ONLY_WHEN_MAPPED:  # its words are this project's
            # `loss` is a setting here, and everywhere else a number.
            if spelling not in IMPLIED or not grid.cells[header].cast(pl.Float64, strict=False).count():
                found[header] = names.EXACT[spelling]
        elif METHOD in columns and spelling in names.BESIDE_A_METHOD:
            found[header] = Meaning(names.BESIDE_A_METHOD[spelling], None, 9)
    return {header: known for header, known in found.items() if known.column}


def _unit_of(cells: pl.Series) -> str:
    """What follows the first number."""
    return str(cells.head(100).str.extract(r"^[~≈]?[\d.,]+ *(?:k\b)?(.*)").drop_nulls().first() or "")


def _row_of_units(grid: Grid) -> dict[str, str]:
    first = {header: cell for row in grid.cells.head(1).to_dicts() for header, cell in row.items() if cell}
    if set(first.values()) <= {"-"} or not all(map(UNIT.fullmatch, first.values())):
        return {}
    grid.leave_out(grid.lines == grid.lines[0], "and read as the columns' units")
    return first


def _leave_out_totals(grid: Grid, found: Mapping[str, Meaning]) -> None:
    label = grid.cells.select(pl.coalesce(pl.all())).to_series()
    is_summary = label.str.contains(SUMMARY)
    for header in names.best(found, "model")[:1]:  # a run of some model may be named "mean"
        is_summary &= (grid.cells[header] == label).fill_null(True)
    grid.leave_out(is_summary, "as a total or an average of others")


def _rows(grid: Grid, found: Mapping[str, Meaning], options: Options, parsed: ParsedFile) -> pl.DataFrame:
    """Parses the columns that have a meaning, and makes tags of the others. Adds to the notes of `parsed`."""
    failures = _take_failures(grid, found)
    typed = {header: known for header, known in found.items() if not known.column.startswith(TAG_PREFIX)}
    mark = grid.mark((h for h, known in typed.items() if values.kind_of(known.column) == pl.Float64), options)
    best = {known.column: names.best(typed, known.column) for known in typed.values()}
    columns, taken = {WHERE: f"{grid.counted_in} " + grid.lines.cast(pl.String)}, {}
    for column in sorted(best, key=lambda column: (found[best[column][0]].doubt, column == TIME)):
        try:
            columns[column], taken[column] = _column(grid, {h: found[h] for h in best[column]}, mark, options)
        except Unanswered as problem:
            # A column that only resembles a known one may stay a tag, unless the result hangs on it.
            is_needed = column in ANY_FIGURE and not (columns.keys() & set(ANY_FIGURE) and problem.questions)
            if is_needed or found[best[column][0]].doubt <= 0:
                raise
            parsed.notes.append(f"Not read as {column}, and kept as a tag: {problem.cause}.")
            parsed.questions += problem.questions
    parsed.notes.insert(0, names.columns_note(taken))

    used = {header for column in taken if column != METHOD for header in best[column]}
    for cells in (cells for cells in grid.cells if cells.name not in used):
        name = names.plain(cells.name) if names.plain(cells.name) in USUAL_TAGS else cells.name
        tag = found[cells.name].column if cells.name in found.keys() - typed.keys() else TAG_PREFIX + name
        with_points = cells.str.replace(r"^(-?\d+),(\d+([eE][-+]?\d+)?)$", "$1.$2") if mark == "," else cells
        columns[tag] = with_points.replace("-", None)
    columns["status"] = failures.fill_null(columns.get("status", failures))
    return _with_implied(pl.DataFrame(columns), grid, best)


def _take_failures(grid: Grid, found: Mapping[str, Meaning]) -> pl.Series:
    """The status that a word such as OOM gives its row. Its cell is emptied."""
    status = pl.repeat(None, len(grid.lines), dtype=pl.String, eager=True)
    for header in (header for header, known in found.items() if known.column in MEASURED):
        for name, pattern in FAILURES.items():
            failed = grid.cells[header].str.contains(pattern).fill_null(False)
            status = status.set(failed, name)
            grid.cells = grid.cells.with_columns(grid.cells[header].set(failed, None))
    return status


def _column(
    grid: Grid, found: Mapping[str, Meaning], mark: str | None, options: Options
) -> tuple[pl.Series, str]:
    """From the headers that could each be it, and for the preview where it is from."""
    (first, units), *others = (grid.parse(grid.cells[h], found[h], mark, options) for h in found)
    header, known = next(iter(found.items()))
    for other, _ in others:
        for line in grid.lines.filter(first != other).head(1):
            cause = f"line {line}: {' and '.join(found)} could each be {known.column}, and differ"
            answers = {name: Options(mapping={known.column: name}) for name in found}
            raise Unanswered(cause, [Question(f"Which is {known.column}?", answers)])
        first = first.fill_null(other)
    return first, header + names.conversion(units)


def _with_implied(rows: pl.DataFrame, grid: Grid, best: Mapping[str, list[str]]) -> pl.DataFrame:
    for cells in (grid.cells[header] for header in best.get("gpu", [])[:1]):
        counts = {text: gpus.count(text) for text in cells.drop_nulls().unique()}
        if any(counts.values()):
            counted = cells.replace_strict(counts, default=None, return_dtype=pl.Int64)
            rows = rows.with_columns(num_gpus=pl.coalesce(pl.col("^num_gpus$"), counted))
    # Megatron's and the Trainer's configs have a switch for each precision.
    for name in ("fp16", "bf16"):
        if switch := grid.find(name) or grid.find(f"params.{name}"):
            precision = pl.when(grid.cells[switch].str.to_lowercase() == "true").then(pl.lit(name))
            rows = rows.with_columns(**assumed(precision=pl.coalesce(precision, "^assumed:precision$")))
    return rows


def _for_steps_that_ran(
    rows: pl.DataFrame, grid: Grid, found: Mapping[str, Meaning], options: Options
) -> pl.DataFrame:
    """The Trainer's rates of a run that stopped early. It is unknown which steps its token rate is over."""
    own = {names.SECTION.sub("", names.plain(cells.name)): cells for cells in grid.cells}
    totals = [own.get(key) for key in (trainer_totals.RUNTIME, trainer_totals.STEP_RATE, "global_step")]
    if not (given := [cells for cells in totals if cells is not None])[2:]:
        return rows
    mark = grid.mark((cells.name for cells in given), options)
    numbers = (grid.parse(cells, Meaning("number"), mark, options)[0].fill_null(0) for cells in given)
    share = pl.Series(map(trainer_totals.share_that_ran, *numbers), dtype=pl.Float64)
    factors = {trainer_totals.STEP_RATE: 1 / share, trainer_totals.SAMPLE_RATE: share}
    factors[trainer_totals.TOKEN_RATE] = share.set(share < 1, None)
    for header, factor in ((own[key].name, factor) for key, factor in factors.items() if key in own):
        if header in found and header in names.best(found, column := found[header].column):
            rows = rows.with_columns((pl.col(f"^{column}$") * factor).round_sig_figs(12))
    return rows


def _identity(rows: pl.DataFrame) -> pl.Series:
    """A row's settings, name and first figure, and which of the rows with those it is."""
    settings = sorted(set(rows.columns) & {*names.COLUMNS, METHOD, "tag:name"} - set(MEASURED))
    parts = [f"{c}=" + pl.col(c).cast(pl.String) for c in settings if not rows[c].dtype.is_nested()]
    figure = pl.coalesce(*(column for column in ANY_FIGURE if column in rows), 0.0).round_sig_figs(9)
    content = pl.concat_str(*parts, figure, separator="|", ignore_nulls=True).str.to_lowercase()
    counted = pl.format("{}#{};", "content", pl.int_range(pl.len()).over("content"))
    return rows.with_columns(content=content).select(counted.cast(pl.Binary).alias(IDENTITY)).to_series()
