"""A table with a run in each row: W&B's or MLflow's runs, a README's, or anybody's own."""

import re
from collections.abc import Mapping

import polars as pl

from perf.errors import InputError
from perf.importers import gpus, names, values
from perf.importers.grid import Grid
from perf.importers.names import ANY_FIGURE, MEMORY, METHOD, Meaning
from perf.importers.parsed import (
    ASSUMED_PREFIX,
    IDENTITY,
    TAG_PREFIX,
    Options,
    ParsedFile,
    Question,
    Unanswered,
)
from perf.workload.settings import IMPLIED

MEASURED = (*ANY_FIGURE, MEMORY)
FAILURES = {
    "oom": r"(?i)^\W*(cuda )?(oom|out.of.memory)\b",
    "error": r"(?i)^\W*(fail(ed)?|error|crash(ed)?)\W*$",
}
SUMMARY = r"(?i)^((grand |sub)?totals?|sum|average|avg|mean|median|std|gesamt|summe)\b[\W\d]*$"
UNIT = re.compile(
    r"[(\[]?(in )?([#%-]|[µum]?s(ec(onds)?)?|min|[KMG]i?B|bytes|tokens|TFLOPS|[\w ]+(/\w+)+)[)\]]?", re.I
)
# Tags are named as their columns are, but for those that pages and plans look for.
USUAL_TAGS = ("name", "machine", "zero_stage", "tp", "pp", "cp", "ep", "fp16", "bf16")


def read(grid: Grid, options: Options, kind: str = "a table") -> ParsedFile:
    is_wandb = bool(grid.find("name") and (grid.find("state") or grid.find("created")))
    is_mlflow = bool(grid.find("run_id") and (grid.find("source_type") or grid.find("artifact_uri")))
    kind = "a W&B runs table" if is_wandb else "MLflow's table of runs" if is_mlflow else kind
    found = _meanings(grid, options, is_wandb)
    if not any(column in ANY_FIGURE for column in (*(m.column for m in found.values()), *options.settings)):
        raise names.no_figure(grid.cells.columns, kind)
    _leave_out_other_rows(grid, found, options)

    reader = _Columns(grid, found, options)
    rows = reader.rows()
    is_unknown = pl.all_horizontal(pl.lit(True), *(pl.col(c).is_null() for c in ANY_FIGURE if c in rows))
    if not options.settings.keys() & set(ANY_FIGURE):  # a figure of 0 is none either
        blank = rows.select(is_unknown & (pl.col("status").fill_null("ok") == "ok")).to_series()
        grid.leave_out(blank, "as they hold no time or rate")
        rows = rows.filter(~blank)
    unscoped = next(iter(names.best(found, names.UNSCOPED_TOKENS)), "")
    notes = [f"Columns: {', '.join(reader.taken)}.", *reader.notes, *grid.notes]
    rows = rows.with_columns(grid.where(), _identity(rows))
    return ParsedFile(kind, rows, notes, reader.questions, is_table=True, unscoped_name=unscoped)


def _meanings(grid: Grid, options: Options, is_wandb: bool) -> dict[str, Meaning]:
    headers, units = grid.cells.columns, _row_of_units(grid)
    found = names.meanings(headers, options.mapping, [names.FROM_WANDB] * is_wandb)
    for header in headers:
        own, first = found.get(header), grid.cells[header].drop_nulls().head(1)
        if header in units and own and own.column in (names.TIME, MEMORY):
            found[header] = own._replace(unit=names.unit_in(units[header], own.column) or own.unit)
        elif (not own or own.column in (names.SOME_TIME, names.UNSCOPED_TOKENS)) and len(first):
            # "Speed" says little, until its cells say "it/s".
            unit = units.get(header) or re.sub(r"^[\d.,]+ *(k\b)?|.*", "", first[0], count=1)
            if unit and (said := names.meaning(f"{header} {unit}")) and said.column != names.TOKEN_COUNT:
                found[header] = said._replace(unit=said.unit if header in units else own and own.unit)
                if said.column == names.SOME_TIME and said.unit == "ms":
                    found[header] = found[header]._replace(column=names.TIME, doubt=6)
        if (known := found.get(header)) and known.column == names.SOME_TIME and known.unit == "ms":
            found[header] = Meaning(names.TIME, "ms", 6)  # nobody times a whole run in milliseconds
        elif known and known.column == "num_gpus" and len(first) and gpus.count(first[0]):
            found[header] = Meaning("gpu", None, known.doubt + 1)

    columns = {known.column for known in found.values()} | set(options.settings)
    for header in (header for header in headers if header not in found):
        spelling = names.plain(header).removeprefix("args.").removeprefix("config.")
        if "implementation" in columns and spelling in names.ONLY_WHEN_MAPPED:  # its words are this project's
            # `loss` is a setting here, and everywhere else a number.
            if spelling not in IMPLIED or not grid.cells[header].cast(pl.Float64, strict=False).count():
                found[header] = names.EXACT[spelling]
        elif METHOD in columns and spelling in names.BESIDE_A_METHOD:
            found[header] = Meaning(names.BESIDE_A_METHOD[spelling], None, 9)
    # An empty column must not hide one that is filled.
    empty = [h for h in found if found[h].doubt > 0 and grid.cells[h].null_count() == len(grid.lines) > 0]
    return {h: known for h, known in found.items() if known.column not in names.OF_STEPS and h not in empty}


def _row_of_units(grid: Grid) -> dict[str, str]:
    first = {header: cell for row in grid.cells.head(1).to_dicts() for header, cell in row.items() if cell}
    others = [
        cell for cell in first.values() if not UNIT.fullmatch(cell) and not re.match("(?i)units?$", cell)
    ]
    if others or set(first.values()) <= {"-"}:
        return {}
    grid.leave_out(grid.lines == grid.lines[0], "and read as the columns' units")
    return first


def _leave_out_other_rows(grid: Grid, found: Mapping[str, Meaning], options: Options) -> None:
    """Before any cell is parsed, so that a footnote's words are not taken for a bad number."""
    if any(header in found for header in grid.cut_columns):
        grid.leave_out(grid.lines == grid.lines[-1], "as cut short")
    label = grid.cells.select(pl.coalesce(pl.all())).to_series()
    is_summary = label.str.contains(SUMMARY)
    for header in names.best(found, "model")[:1]:  # a run of some model may be named "mean"
        is_summary &= (grid.cells[header] == label).fill_null(True)
    grid.leave_out(is_summary, "as a total or an average of others")

    telling = [grid.cells[header] for header, known in found.items() if known.column in (*MEASURED, "status")]
    if not options.settings.keys() & set(ANY_FIGURE):
        blank = pl.select(pl.all_horizontal(values.filled(cells).is_null() for cells in telling)).to_series()
        grid.leave_out(blank, "as they hold no time or rate")


class _Columns:
    """Parses the columns that have a meaning. The others become tags."""

    def __init__(self, grid: Grid, found: Mapping[str, Meaning], options: Options) -> None:
        self.grid, self.found, self.options = grid, found, options
        self.taken: list[str] = []
        self.notes: list[str] = []
        self.questions: list[Question] = []
        self.used: set[str] = set()

    def rows(self) -> pl.DataFrame:
        grid, found = self.grid, self.found
        failures = self._take_failures()
        fractions = [h for h, known in found.items() if values.kind_of(known.column) == pl.Float64]
        self.marks = grid.marks(
            [h for h in fractions if not found[h].column.startswith(TAG_PREFIX)], self.options
        )
        columns: dict[str, pl.Series] = {}
        problems: dict[str, InputError] = {}
        for column in dict.fromkeys(m.column for m in found.values() if not m.column.startswith(TAG_PREFIX)):
            headers = names.best(found, column)
            try:
                columns[column] = self._column(column, headers)
            except InputError as error:
                if found[headers[0]].doubt <= 0:
                    raise
                problems[column] = error
        for column, problem in problems.items():
            self._do_without(column, problem, columns)

        rows = grid.where().to_frame().with_columns(**columns).with_columns(self._tags())
        stated = pl.col("status") if "status" in rows else pl.lit(None, pl.String)
        rows = rows.with_columns(status=pl.coalesce(failures, stated))
        return rows.with_columns(self._implied(rows))

    def _take_failures(self) -> pl.Series:
        """The status that a word such as OOM gives its row. Its cell is emptied."""
        status = pl.Series([None] * len(self.grid.lines), dtype=pl.String)
        for header in (header for header, known in self.found.items() if known.column in MEASURED):
            for name, pattern in FAILURES.items():
                cells = self.grid.cells[header]
                if (failed := cells.str.contains(pattern).fill_null(False)).any():
                    status = status.set(failed, name)
                    self.grid.cells = self.grid.cells.with_columns(cells.set(failed, None))
        return status

    def _column(self, column: str, headers: list[str]) -> pl.Series:
        parsed = {
            h: self.grid.parse(h, self.found[h], self.marks.get(h, self.marks[""]), self.options)
            for h in headers
        }
        first, *others = (series for series, _ in parsed.values())
        for other in others:
            for line in self.grid.lines.filter(first != other).head(1):
                question = Question(f"Which is {column}?", {h: Options(mapping={column: h}) for h in headers})
                raise Unanswered(
                    f"line {line}: {' and '.join(headers)} could each be {column}, and differ", [question]
                )
            first = first.fill_null(other)
        units = parsed[headers[0]][1]
        self.taken.append(f"{column.replace('unscoped_', '')} from {headers[0]}{names.conversion(units)}")
        if self.found[headers[0]].doubt < 0 and units in ({"ms"}, {"MiB"}):
            self.taken[-1] += f" (in {min(units)})"
        self.used |= set() if column == METHOD else set(headers)
        return first

    def _do_without(self, column: str, problem: InputError, columns: Mapping[str, pl.Series]) -> None:
        """A column that only resembles a known one may stay a tag, unless a figure hangs on it."""
        others = [self.found[names.best(self.found, c)[0]] for c in columns if c in ANY_FIGURE]
        asks_unit = isinstance(problem, Unanswered) and "its unit" in problem.cause
        if column in ANY_FIGURE and not any(known.doubt <= 0 or asks_unit for known in others):
            raise problem
        cause = problem.cause if isinstance(problem, Unanswered) else str(problem).rstrip(".")
        self.notes.append(f"Not read as {column}, and kept as a tag: {cause}.")
        self.questions += problem.questions if isinstance(problem, Unanswered) else []

    def _tags(self) -> list[pl.Series]:
        tags = {}
        for cells in (cells for cells in self.grid.cells if cells.name not in self.used):
            name = names.plain(cells.name) if names.plain(cells.name) in USUAL_TAGS else cells.name
            mapped = self.found.get(cells.name, Meaning("")).column
            if self.marks[""] == ",":
                cells = cells.str.replace(r"^(-?\d+),(\d+([eE][-+]?\d+)?)$", "$1.$2")
            tags[mapped if mapped.startswith(TAG_PREFIX) else TAG_PREFIX + name] = cells.replace("-", None)
        return [cells.alias(name) for name, cells in tags.items()]

    def _implied(self, rows: pl.DataFrame) -> list[pl.Expr]:
        def known(column: str, otherwise: pl.Expr | pl.Series) -> pl.Expr:
            return pl.coalesce(*[column] * (column in rows), otherwise).alias(column)

        implied = []
        for header in names.best(self.found, "gpu")[:1]:
            cells = self.grid.cells[header]
            counts = {text: count for text in cells.drop_nulls().unique() if (count := gpus.count(text))}
            if counts:
                implied.append(
                    known("num_gpus", cells.replace_strict(counts, default=None, return_dtype=pl.Int64))
                )
        for header in names.best(self.found, "status")[:1]:
            state = "The run's state is " + self.grid.cells[header].str.to_lowercase() + "."
            failed = (pl.col("status") == "error") & self.grid.cells[header].is_not_null()
            implied.append(known("message", pl.when(failed).then(state)))
        # Megatron's and the Trainer's configs have a switch for each precision.
        switches = {
            name: self.grid.find(name) or self.grid.find(f"params.{name}") for name in ("bf16", "fp16")
        }
        on = {n: self.grid.cells[h].str.to_lowercase().eq_missing("true") for n, h in switches.items() if h}
        if on:
            chosen = pl.coalesce(pl.when(is_on).then(pl.lit(name)) for name, is_on in on.items())
            implied.append(
                pl.when(pl.sum_horizontal(*on.values()) == 1).then(chosen).alias(f"{ASSUMED_PREFIX}precision")
            )
        return implied


def _identity(rows: pl.DataFrame) -> pl.Expr:
    """A row's settings, name and first figure, and which of the rows with those it is."""
    figures = [pl.col(column) for column in ANY_FIGURE if column in rows]
    settings = [
        c for c in sorted(rows.columns) if c in (*names.COLUMNS, METHOD, "tag:name") and c not in MEASURED
    ]
    parts = [f"{c}=" + pl.col(c).cast(pl.String) for c in settings if not rows[c].dtype.is_nested()]
    figure = pl.coalesce(*figures, 0.0).round_sig_figs(9).cast(pl.String)
    content = rows.select(
        pl.concat_str(*parts, figure, separator="|", ignore_nulls=True).str.to_lowercase().alias("c")
    )
    occurrence = pl.int_range(pl.len()).over("c") if content["c"].is_duplicated().any() else pl.lit(0)
    return pl.lit(content.select(pl.format("{}#{}", "c", occurrence)).to_series()).alias(IDENTITY)
