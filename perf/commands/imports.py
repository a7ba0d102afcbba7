"""`dorabench import`."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from perf.commands.options import FormatOption
from perf.errors import InputError
from perf.formats import Format, print_rows, printable, warn_of_skipped

if TYPE_CHECKING:
    import polars as pl

MAX_ROWS_IN_A_TABLE, FIRST_ROWS = 100, 10


def import_files(
    files: Annotated[
        list[Path] | None, Argument(help="Output folders, logs, tables, JSON or Parquet.")
    ] = None,
    settings: Annotated[
        list[str] | None, Option("--set", help="column=value, for what a file lacks.")
    ] = None,
    mapping: Annotated[
        list[str] | None, Option("--map", help="column=name, for a table's column or a log's value.")
    ] = None,
    decimal: Annotated[str | None, Option(help="A table's decimal mark, where it does not show.")] = None,
    dates: Annotated[str | None, Option(help="day-first or month-first, where dates do not show.")] = None,
    preview: Annotated[bool, Option("--preview", help="Show the rows, and store nothing.")] = False,
    replace: Annotated[
        bool, Option("--replace", help="Replace stored runs that have grown or had other settings.")
    ] = False,
    listing: Annotated[bool, Option("--list", help="List the stored imports.")] = False,
    correct: Annotated[str | None, Option(help="Give the import with this id the values of --set.")] = None,
    remove: Annotated[str | None, Option(help="Undo the import with this id.")] = None,
    form: FormatOption = Format.table,
) -> None:
    """Bring in runs: the Trainer's output, step logs, W&B, MLflow, TensorBoard, Megatron or any table."""
    from perf.importers import sources, staging
    from perf.store import imports
    from perf.store.database import Store

    if sum(map(bool, (files, listing, correct, remove))) != 1:
        raise InputError("Give files to import, or --list, or --correct ID, or --remove ID.")
    options = staging.parse_options(settings or [], mapping or [], decimal, dates)
    if preview and (remove or correct):
        raise InputError("--preview is for files. Nothing was changed.")
    if remove:
        staging.remove(remove)
        _say(f"Removed import {remove}. Any result that it replaced is back.")
        return
    if correct:
        _say(*staging.correct(correct, options.settings), f"Corrected import {correct}.")
        return
    with ThreadPoolExecutor() as meanwhile:
        opening = meanwhile.submit(Store)
        prepared, skipped = staging.prepare_all(sources.on_disk(files), options) if files else ([], [])
    store = opening.result()
    warn_of_skipped(store.problems)
    if listing:
        print_rows(["import_id", "imported_at", "results", "files"], imports.listing(store), form)
        return

    staged, import_id = staging.stage(prepared, store, replace), None
    if not preview:
        staged, import_id = staging.commit(staged, store)
    _print_preview(staged.preview, form)
    for one in prepared:
        _say(" ".join(one.notes), *map(str, one.questions), *one.doubts)
    ending = f"Stored. To undo: dorabench import --remove {import_id}" if import_id else "Nothing was stored."
    _say(*skipped, f"{staged.summary()} {ending}")


def _print_preview(rows: "pl.DataFrame", form: Format) -> None:
    if len(rows) <= MAX_ROWS_IN_A_TABLE or form in (Format.csv, Format.markdown):
        print_rows(rows.columns, rows.to_dicts(), form)
    elif form is Format.json:  # indenting so many would take longer than importing them
        print(json.dumps(rows.to_dicts()))
    else:
        print_rows(rows.columns, rows.head(FIRST_ROWS).to_dicts(), form)
        _say(f"These are the first {FIRST_ROWS} results. --format csv prints all.")


def _say(*lines: str) -> None:
    print(*map(printable, lines), sep="\n", file=sys.stderr)
