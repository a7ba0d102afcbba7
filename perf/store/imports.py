"""The files that imports are stored in, and what the store knows of them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa

from perf import paths
from perf.errors import InputError, unknown_name
from perf.store.database import LINEAGE, Store
from perf.store.files import read_run, write_run

FILE_PREFIX = "import-"
OF_IMPORTS = ("source", "import_id", "content_id", "step_checksums", "corrections")
LISTING = """
    SELECT import_id, max(stored_at) AS imported_at, count(*) AS results,
        string_agg(DISTINCT tags['file'], ', ' ORDER BY tags['file']) AS files
    FROM stored WHERE import_id IS NOT NULL GROUP BY ALL ORDER BY imported_at DESC, import_id"""


def listing(store: Store) -> list[dict[str, Any]]:
    """The newest first."""
    store.refresh()
    return store.at(None).rows(LISTING)


def settings_by_file(store: Store, import_id: str, columns: Iterable[str]) -> list[dict[str, Any]]:
    """For each file of an import, the distinct values of these columns."""
    lists = ", ".join(f'list(DISTINCT "{column}") AS "{column}"' for column in columns)
    sql = f"""SELECT tags['file'] AS file, {lists} FROM stored
        WHERE import_id = $id AND source = 'imported' GROUP BY ALL ORDER BY file"""
    return store.at(None).rows(sql, id=import_id)


def comparable_rows(store: Store, columns: Iterable[str], tag: str) -> pa.Table:
    """Of every row that is here. The names are the program's own, never a user's."""
    selected = ", ".join(f'"{column}"' for column in (*columns, *OF_IMPORTS))
    return store.query(f"""SELECT {selected}, tags['{tag}'] AS {tag}, {LINEAGE} AS lineage,
        coalesce(list_avg(samples_ms), time_ms) AS mean_ms FROM results""")


def _files() -> list[Path]:
    return sorted(paths.results_dir().rglob(f"{FILE_PREFIX}*.parquet"))


def _files_of(import_id: str) -> list[Path]:
    """Merging stores may have left several copies."""
    known = sorted({path.stem.removeprefix(FILE_PREFIX) for path in _files()})
    if import_id not in known:
        raise unknown_name("import", import_id, known) if known else InputError("Nothing has been imported.")
    return [path for path in _files() if path.stem == FILE_PREFIX + import_id]


def read(import_id: str) -> pa.Table:
    try:
        return read_run(_files_of(import_id)[0], shipped=False)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"Import {import_id} cannot be read: {error}.") from error


def write(import_id: str, rows: pa.Table) -> None:
    """In place of any file with this id."""
    folders = [path.parent for path in _files() if path.stem == FILE_PREFIX + import_id]
    for folder in folders or [paths.results_dir()]:
        try:
            write_run(rows, folder, FILE_PREFIX + import_id)
        except OSError as error:
            raise InputError(f"The import could not be stored in {folder}: {error.strerror}.") from error


def remove(import_id: str) -> None:
    try:
        for path in _files_of(import_id):
            path.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Import {import_id} could not be removed: {error.strerror}.") from error
