"""`dorabench import`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, BinaryIO

from typer import Argument, Option

from perf.commands.options import FormatOption
from perf.errors import InputError
from perf.formats import Format, print_rows, warn_of_skipped


def import_files(
    files: Annotated[list[Path] | None, Argument(help="Logs, tables, JSON or Parquet.")] = None,
    settings: Annotated[
        list[str] | None, Option("--set", help="column=value, for what a file lacks.")
    ] = None,
    mapping: Annotated[list[str] | None, Option("--map", help="column=source-column, for a table.")] = None,
    decimal: Annotated[str | None, Option(help="A table's decimal mark, where it does not show.")] = None,
    preview: Annotated[
        bool, Option("--preview", "--dry-run", help="Show the rows, and store nothing.")
    ] = False,
    listing: Annotated[bool, Option("--list", help="List the stored imports.")] = False,
    remove: Annotated[str | None, Option(help="Remove the import with this id.")] = None,
    form: FormatOption = Format.table,
) -> None:
    """Bring in results from Megatron logs, W&B exports, other tables, the DoRA paper's JSON or dorabench."""
    from perf.importers import staging
    from perf.store.database import Store

    if sum(map(bool, (files, listing, remove))) != 1:
        raise InputError("Give files to import, or --list, or --remove ID.")
    if remove:
        staging.remove(remove)
        print(f"Removed import {remove}.", file=sys.stderr)
        return
    options, store = staging.parse_options(settings or [], mapping or [], decimal), Store()
    warn_of_skipped(store.problems)
    if not files:
        print_rows(["import_id", "imported_at", "results", "files"], staging.imports(store), form)
        return

    staged = staging.stage(_opened(files), options, store)
    import_id = None if preview else staging.commit(staged)
    print_rows(["outcome", *staging.PREVIEWED], staged.preview, form)
    ending = f"Stored. To undo: dorabench import --remove {import_id}" if import_id else "Nothing was stored."
    print(*staged.notes, f"{staged.summary()} {ending}", sep="\n", file=sys.stderr)


def _opened(files: list[Path]) -> Iterator[tuple[str, BinaryIO]]:
    for path in files:
        try:
            file = path.open("rb")
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}. Nothing was stored.") from error
        with file:
            if not file.seekable():
                raise InputError(f"{path} is a pipe. Save it as a file first.")
            yield path.name, file
