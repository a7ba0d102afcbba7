"""A table with a run in each row: a W&B runs export, or any other through --map."""

import re
from collections import Counter, defaultdict
from typing import Any

from perf.errors import InputError, close_names
from perf.importers import names, values
from perf.importers.grid import Grid
from perf.importers.parsed import Options, ParsedFile, Record

LOOKS_LIKE_A_RATE = re.compile(r"per_?s|tflop|throughput|/s\b|time.*ms|latency", re.IGNORECASE)
MAX_NAMES_LISTED = 30


def read(grid: Grid, options: Options) -> ParsedFile:
    sources = _sources(grid, options)
    if not sources.keys() & set(names.FIGURES) and not options.settings.keys() & set(names.FIGURES):
        raise no_figure([name for name in grid.header if name])
    used = {index for indices in sources.values() for index in indices}
    tag_columns = {_tag_name(name): i for i, name in enumerate(grid.header) if name and i not in used}
    tag_columns |= {
        t.removeprefix(names.TAG_PREFIX): i[0] for t, i in sources.items() if t.startswith(names.TAG_PREFIX)
    }

    records, seen = [], Counter[str]()
    for line, cells in grid.rows:
        columns = {
            c: _value(grid, line, cells, c, indices) for c, indices in sources.items() if c in names.COLUMNS
        }
        tags = {name: _tag(cells[i], grid) for name, i in tag_columns.items() if cells[i] not in ("", "-")}
        if columns.get("status") == "error" and not columns.get("message"):
            columns["message"] = f"The run's state is {cells[sources['status'][0]].lower()}."
        content = repr((sorted(columns.items()), tags.get("name"))).lower()
        seen[content] += 1
        records.append(Record(f"line {line}", columns, tags, (content, seen[content]), _precision(tags)))
    is_wandb = grid.index("name") is not None and any(grid.index(n) is not None for n in ("state", "created"))
    taken = ", ".join(f"{column} from {grid.header[indices[0]]}" for column, indices in sources.items())
    return ParsedFile("a W&B runs table" if is_wandb else "a table", records, [f"Columns: {taken}."])


def no_figure(metrics: list[str]) -> InputError:
    likely = [name for name in metrics if LOOKS_LIKE_A_RATE.search(name)] or metrics
    more = f" and {len(likely) - MAX_NAMES_LISTED} more" * (len(likely) > MAX_NAMES_LISTED)
    return InputError(
        "nothing in it is known to be a time or a throughput. It has "
        f"{', '.join(likely[:MAX_NAMES_LISTED])}{more}. If one of these is, name it with --map COLUMN=NAME, "
        f"where COLUMN is one of {', '.join(names.FIGURES)}"
    )


def unknown_source(source: str, known: list[str]) -> InputError:
    offered = close_names(source, known) or known[:MAX_NAMES_LISTED]
    return InputError(f"it has no {source!r} for --map. It has {', '.join(offered)}")


def _sources(grid: Grid, options: Options) -> dict[str, list[int]]:
    """For each column, where in a row it may be."""
    mapped = {}
    for column, source in options.mapping.items():
        if (index := grid.index(source)) is None:
            raise unknown_source(source, grid.header)
        mapped[column] = [index]
    is_benchmark = grid.index("implementation") is not None or "implementation" in {
        *mapped,
        *options.settings,
    }
    found = defaultdict(list)
    for index, header in enumerate(grid.header):
        if [index] not in mapped.values() and (known := names.column_for(header, is_benchmark)):
            found[known].append(index)
    return {**found, **mapped}


def _value(grid: Grid, line: int, cells: list[str], column: str, indices: list[int]) -> Any:
    parsed = {}
    for index in indices:
        try:
            value = values.parse(column, cells[index], grid.decimal)
        except InputError as error:
            raise InputError(f"line {line}, column {grid.header[index]}: {error}") from error
        if value is not None:
            parsed[grid.header[index]] = value
    first, *others = [*parsed.values()] or [None]
    if any(other != first for other in others):
        raise InputError(
            f"line {line}: {' and '.join(parsed)} could each be {column}, and differ. Choose with --map "
            f"{column}=NAME"
        )
    return first


def _tag_name(header: str) -> str:
    """As written, but for the names that pages and plans look for."""
    usual = ("name", "machine", "zero_stage", "tp", "pp", "cp", "ep", "fp16", "bf16")
    return names.plain(header) if names.plain(header) in usual else header


def _tag(text: str, grid: Grid) -> str:
    return (
        text.replace(",", ".")
        if grid.decimal == "," and re.fullmatch(r"-?\d+,\d+([eE][-+]?\d+)?", text)
        else text
    )


def _precision(tags: dict[str, str]) -> dict[str, Any]:
    """Megatron's and the Trainer's configs have a switch for each."""
    on = [name for name in ("bf16", "fp16") if tags.get(name, "").lower() == "true"]
    return {"precision": on[0]} if len(on) == 1 else {}
