"""DuckDB's views over the published, shipped and the user's results."""

import json
import re
import threading
from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from perf import paths
from perf.errors import InputError
from perf.store import costs, folder, statistics
from perf.store.estimates import Estimates
from perf.store.published import published_results
from perf.store.schema import ORIGIN, WORKLOAD

# Files come in through Arrow, one by one, so that a bad one hides no other and SQL needs no file access.
SETTINGS: dict[str, Any] = {
    "enable_external_access": False,
    "temp_directory": "",
    "lock_configuration": True,
}
# The keys stand for several columns in the joins and groupings that every click repeats.
DERIVED = """*,
    standard_error(time_ms, std_ms, n, samples_ms) AS relative_error,
    hash(run_id, workload_id, gpu) AS pair_key,
    hash(source, workload_id, gpu, machine_id, threads, implementation) AS kind_key,
    false AS duplicate"""
REMEMBERED_ANSWERS = 128
# What an imported result shares with those that replace it.
LINEAGE = "coalesce(replaces, content_id, concat_ws('/', run_id, workload_id, gpu, implementation))"
# A replaced result stays in its file, so that removing the later import brings it back.
MARK_DUPLICATES = f"""
    UPDATE stored SET duplicate = NOT duplicate WHERE rowid IN (
        SELECT row_key FROM (
            SELECT *, rowid AS row_key, coalesce(
                stored_at < max(stored_at) FILTER (replaces IS NOT NULL) OVER (PARTITION BY {LINEAGE}), false
            ) AS is_replaced
            FROM stored WHERE run_id IN (
                SELECT unnest($runs::VARCHAR[]) UNION ALL SELECT run_id FROM stored WHERE source = 'imported'
            )
        )
        QUALIFY duplicate != (is_replaced OR row_number() OVER (
            PARTITION BY run_id, workload_id, gpu, implementation
            ORDER BY is_replaced, shipped DESC, file, row_key
        ) > 1)
    )"""
UNCOSTED = f"""
    SELECT DISTINCT ON (workload_id, shape) * FROM (
        SELECT workload_id, coalesce(shape, '') AS shape, {", ".join(costs.INPUTS)} FROM stored
    ) ANTI JOIN costs USING (workload_id, shape)"""


class Store:
    """Keeps the rows in memory, since a query over thousands of small files takes seconds. Thread-safe."""

    def __init__(self) -> None:
        self._problems: folder.Problems = {}
        self._shipped, self._own = paths.SHIPPED, paths.results_dir()
        self._stamps: folder.Stamps = {}
        self._changes, self._answer = 0, lru_cache(REMEMBERED_ANSWERS)(self._ask)
        self._lock = threading.Lock()
        self._connection = duckdb.connect(config=SETTINGS)

        statistics.install(self._connection)
        published = folder.with_file(published_results(), "")
        self._connection.from_arrow(published).project(DERIVED).create("stored")
        self._connection.from_arrow(costs.COSTS.empty_table()).create("costs")
        self._connection.from_arrow(costs.peaks()).create("peaks")
        identity = ", ".join(f'"{column}"' for column in (*ORIGIN, "workload_id", *WORKLOAD))
        self._connection.execute(_script("views.sql").format(identity=identity))
        self._estimates = Estimates(self._connection)
        self._add_costs()
        self.refresh()

    @property
    def problems(self) -> folder.Problems:
        """The files that could not be read, each with the reason."""
        return self._problems | self._estimates.problems

    def refresh(self) -> None:
        """Catch up with the files that were added, changed or removed."""
        with self._lock:
            self._changes += self._estimates.refresh()
            shipped = folder.find(self._shipped)
            stamps = shipped | folder.find(self._own)
            if stamps == self._stamps:
                return
            gone = {file for file, stamp in self._stamps.items() if stamps.get(file) != stamp}
            new = {file: stamp for file, stamp in stamps.items() if self._stamps.get(file) != stamp}
            problems = {path: why for path, why in self._problems.items() if str(path) not in gone}

            self._connection.begin()  # queries see all of the change or none
            try:
                runs = self._delete(gone) if gone else set()
                for rows in self._read(new, shipped, problems):
                    runs |= self._insert(rows)
                self._connection.execute(MARK_DUPLICATES, {"runs": list(runs)})
                self._add_costs()
            except BaseException:
                self._connection.rollback()
                raise
            self._connection.commit()
            self._stamps, self._problems = stamps, problems
            self._changes += 1

    def query(
        self,
        sql: str,
        parameters: Mapping[str, Any] | None = None,
        *,
        until: datetime | None = None,
        max_rows: int | None = None,
    ) -> pa.Table:
        """The result of one SELECT, over the rows stored up to `until`. Values go in `parameters`, as $name.

        It has no limit on time or memory: a user's own SQL goes through `Sandbox`.
        """
        self.prepare_for(sql)
        # A shared connection can hand one thread another's rows; a cursor is a connection of its own.
        with self._connection.cursor() as cursor:
            try:
                statements = cursor.extract_statements(sql)
                if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
                    raise InputError(
                        "Queries are read-only: give exactly one SELECT over results, speedups, throughput "
                        "or estimates."
                    )
                if until:
                    cursor.execute("SET VARIABLE until = $until", {"until": until})
                relation = cursor.sql(_without_ending(sql), params=parameters or None)
                table = (relation if max_rows is None else relation.limit(max_rows)).to_arrow_table()
                if len(set(table.column_names)) < table.num_columns:  # a join often yields one name twice
                    return table.rename_columns(relation.select("*").columns)
                return table
            except (duckdb.Error, OSError) as error:
                raise InputError(str(error)) from error

    def remembered(self, sql: str, parameters: Mapping[str, Any] | None, until: datetime | None) -> pa.Table:
        """`query`, answered from memory until the store changes: most of a click repeats the last one."""
        return self._answer(sql, json.dumps(parameters), until, self._changes)

    def _ask(self, sql: str, parameters: str, until: datetime | None, _changes: int) -> pa.Table:
        return self.query(sql, json.loads(parameters), until=until)

    def distinct(self, column: str) -> list[Any]:
        values = self.remembered(
            f'SELECT DISTINCT "{column}" AS value FROM stored ORDER BY value', None, None
        )
        return list(values["value"].drop_null().to_pylist())

    def include(self, path: Path) -> str:
        """Add a file from outside the store, for as long as this object lives. Returns its run's id."""
        problems: dict[Path, str] = {}
        with self._lock:
            runs = {run for table in folder.read([str(path)], problems) for run in self._insert(table)}
            self._connection.execute(MARK_DUPLICATES, {"runs": list(runs)})
            self._changes += 1
        if len(runs) != 1:
            raise InputError(f"{path} cannot be used: {problems.get(path, f'it holds {len(runs)} runs')}")
        return runs.pop()

    def prepare_for(self, sql: str) -> None:
        """Estimating the whole catalog takes seconds, which only a query of that view should wait for."""
        if re.search(r"\bestimates\b", sql, re.IGNORECASE):
            with self._lock:
                self._estimates.include_usual_jobs()

    def at(self, until: datetime | None) -> "Snapshot":
        return Snapshot(self, until)

    def _read(
        self, new: folder.Stamps, shipped: folder.Stamps, problems: folder.Problems
    ) -> Iterator[pa.Table]:
        """The cache serves the opening, when every file is new. It holds only the user's own."""
        if self._stamps:
            yield from folder.read(list(new), problems)
        else:
            yield from folder.read(list(shipped), problems)
            own = {file: stamp for file, stamp in new.items() if file not in shipped}
            yield from folder.read_through_cache(own, self._own / folder.CACHE_NAME, problems)

    def _insert(self, rows: pa.Table) -> set[str]:
        self._connection.from_arrow(rows).project(DERIVED).insert_into("stored")
        return set(rows["run_id"].unique().to_pylist())

    def _delete(self, files: set[str]) -> set[str]:
        sql = "DELETE FROM stored WHERE file IN (SELECT unnest($files)) RETURNING run_id"
        return {run for (run,) in self._connection.execute(sql, {"files": list(files)}).fetchall()}

    def _add_costs(self) -> None:
        workloads = self._connection.sql(UNCOSTED).to_arrow_table().to_pylist()
        self._connection.from_arrow(costs.costs(workloads)).insert_into("costs")


class Snapshot:
    """A store without the rows that came after a cut-off."""

    def __init__(self, store: Store, until: datetime | None) -> None:
        self._store, self._until = store, until

    def query(self, sql: str, parameters: Mapping[str, Any] | None = None) -> pa.Table:
        return self._store.remembered(sql, parameters, self._until)

    def rows(self, sql: str, **parameters: Any) -> list[dict[str, Any]]:
        return list(self.query(sql, parameters).to_pylist(maps_as_pydicts="lossy"))


def _without_ending(sql: str) -> str:
    """A relation wraps its text in another query, where a semicolon before a comment is an error."""
    text, end = sql.encode(), None
    for start, kind in reversed(duckdb.tokenize(sql) if ";" in sql else []):  # offsets are in bytes
        if kind != duckdb.token_type.comment and not text.startswith(b";", start):
            break
        end = start
    return text[:end].decode()


def _script(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")
