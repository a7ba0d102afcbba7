"""DuckDB's `results` and `speedups` views over the published, shipped and the user's results."""

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from perf import paths
from perf.errors import InputError
from perf.store.files import read_run
from perf.store.published import published_results
from perf.store.schema import ORIGIN, WORKLOAD

# Files come in through Arrow, one by one, so that a bad one hides no other and SQL needs no file access.
SETTINGS: dict[str, Any] = {"enable_external_access": False, "lock_configuration": True}


class Store:
    """Keeps the rows in memory, since a query over thousands of small files takes seconds. Thread-safe."""

    def __init__(self) -> None:
        self.problems: dict[Path, str] = {}
        self._folders = (paths.SHIPPED, paths.results_dir())
        self._stamps: dict[Path, tuple[int, int]] = {}
        self._lock = threading.Lock()
        self._connection = duckdb.connect(config=SETTINGS)

        published = _with_file(published_results(), "")
        self._connection.from_arrow(published).create("stored")
        identity = ", ".join(f'own."{column}"' for column in (*ORIGIN, "workload_id", *WORKLOAD))
        views = Path(__file__).with_name("views.sql").read_text(encoding="utf-8")
        self._connection.execute(views.format(identity=identity))
        self.refresh()

    def refresh(self) -> None:
        """Catch up with the files that were added, changed or removed."""
        with self._lock:
            stamps = {path: _stamp(path) for folder in self._folders for path in folder.rglob("*.parquet")}
            gone = [path for path, stamp in self._stamps.items() if stamps.get(path) != stamp]
            new = [path for path, stamp in stamps.items() if self._stamps.get(path) != stamp]
            problems = {path: why for path, why in self.problems.items() if path not in gone}
            tables = []
            for path in new:
                try:
                    tables.append(
                        _with_file(read_run(path, shipped=path.is_relative_to(paths.SHIPPED)), path)
                    )
                except (ValueError, OSError) as error:
                    problems[path] = str(error)
            if gone:
                self._connection.execute("DELETE FROM stored WHERE file IN ?", [[str(path) for path in gone]])
            if tables:
                self._connection.from_arrow(pa.concat_tables(tables)).insert_into("stored")
            self._stamps, self.problems = stamps, problems

    def query(self, sql: str, parameters: Mapping[str, Any] | None = None) -> pa.Table:
        """The result of one SELECT. Values belong in `parameters`, as $name."""
        # A shared connection can hand one thread another's rows; a cursor is a connection of its own.
        with self._lock, self._connection.cursor() as cursor:
            try:
                statements = cursor.extract_statements(sql)
                if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
                    raise InputError(
                        "Queries are read-only: give exactly one SELECT over results or speedups."
                    )
                relation = cursor.sql(sql, params=parameters)
                distinct_names = relation.select("*").columns  # a join often yields one name twice
                return relation.to_arrow_table().rename_columns(distinct_names)
            except duckdb.Error as error:
                raise InputError(str(error)) from error


def _stamp(path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError:  # a dangling link, or just deleted: reading it will name the cause
        return (0, 0)
    return status.st_size, status.st_mtime_ns


def _with_file(table: pa.Table, file: Path | str) -> pa.Table:
    return table.append_column("file", pa.repeat(str(file), len(table)))
