"""Stored dry runs, and the views that price them. They are kept apart from results, in files and in SQL."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from perf import catalog, paths
from perf.estimate import pricing
from perf.estimate.record import DryRun, Job, Operations
from perf.store.files import replacing
from perf.store.schema import ARROW_TYPES, WORKLOAD, to_table
from perf.workload.implementations import REST
from perf.workload.settings import Workload

SHIPPED = paths.ESTIMATES / "dry_runs.parquet"
CHECKED_ERRORS = paths.ESTIMATES / "errors.json"
SUFFIX = ".dry-run"  # Parquet too, but every release reads *.parquet as results
OPERATIONS = pa.struct({name: ARROW_TYPES[kind] for name, kind in Operations.__annotations__.items()})
SCHEMA = pa.schema(
    {
        "workload_id": pa.string(),
        **WORKLOAD,
        **dict.fromkeys(("implementation", "preset", "versions"), pa.string()),
        "created_at": pa.timestamp("us"),
        "peak_mib": pa.float64(),
        "recorded": pa.list_(OPERATIONS),
    }
)
# Only a shipped job has a preset, and it keeps that when someone traces it again.
LOAD = """
    CREATE OR REPLACE TABLE dry_runs AS
    SELECT row_number() OVER () AS dry_run_key,
        * REPLACE (max(preset) OVER (PARTITION BY workload_id) AS preset)
    FROM incoming;
    CREATE OR REPLACE TABLE dry_operations AS
    SELECT dry_run_key, precision, implementation, if(shipped, preset, NULL) AS preset,
        unnest(recorded, recursive := true)
    FROM dry_runs;"""


@lru_cache(maxsize=256)
def identified(workload: Workload) -> dict[str, Any]:
    """Its columns as a run on one GPU would store them, with their id."""
    return dict(
        to_table([asdict(workload) | {"num_gpus": 1}]).select(["workload_id", *WORKLOAD]).to_pylist()[0]
    )


def as_table(records: Iterable[DryRun], presets: Mapping[Job, str] | None = None) -> pa.Table:
    now = datetime.now(UTC).replace(tzinfo=None)
    rows = [
        identified(record.workload)
        | {name: getattr(record, name) for name in ("implementation", "versions", "peak_mib")}
        | {"preset": (presets or {}).get(record.job), "created_at": now}
        | {"recorded": [entry._asdict() for entry in record.operations]}
        for record in records
    ]
    return pa.Table.from_pylist(rows, SCHEMA)


def read(path: Path) -> pa.Table:
    """Settings that were added since it was written are NULL."""
    table = pq.read_table(path, schema=SCHEMA)
    if table["recorded"].null_count:
        raise ValueError("it is not a dry run")
    return table


def records_of(table: pa.Table) -> list[DryRun]:
    return [
        DryRun(
            Workload.of(row),
            row["implementation"],
            [Operations(**entry) for entry in row["recorded"]],
            row["peak_mib"],
            row["versions"],
        )
        for row in table.to_pylist()
    ]


def write(table: pa.Table, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        pq.write_table(table, file, compression="zstd")


def keep(record: DryRun) -> None:
    """In the user's store, in place of an earlier one of the same job."""
    table = as_table([record])
    write(table, paths.dry_runs_dir() / f"{table['workload_id'][0]}-{record.implementation}{SUFFIX}")


class Estimates:
    """The tables behind the views. Its caller holds the store's lock."""

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self.problems: dict[Path, str] = {}
        self._connection, self._folder = connection, paths.dry_runs_dir()
        self._shipped, self._included = read(SHIPPED), SCHEMA.empty_table()
        self._stamps: dict[Path, int] | None = None

        errors = json.loads(CHECKED_ERRORS.read_text(encoding="utf-8"))
        factors = [{"implementation": name, "factor": f} for name, f in pricing.OUR_HOST_FACTORS.items()]
        tables = {"cards": _cards(), "rates": _rates(), "host_factors": factors, "checked_errors": [errors]}
        for name, rows in tables.items():
            connection.from_arrow(pa.Table.from_pylist(rows)).create(name)
        self._load(_marked(SCHEMA.empty_table(), shipped=True))
        script = Path(__file__).with_suffix(".sql").read_text(encoding="utf-8")
        connection.execute(
            script.format(
                workload=", ".join(f'"{column}"' for column in WORKLOAD),
                rest=REST,
                kernel_ms=pricing.KERNEL_MS,
                host_ms=pricing.HOST_MS,
                triton_host_ms=pricing.TRITON_HOST_MS,
                lowest_efficiency=pricing.ATTENTION_EFFICIENCY,
            )
        )

    def include(self, records: Iterable[DryRun]) -> None:
        """Without storing them. They show after the next `refresh`."""
        self._included, self._stamps = pa.concat_tables([self._included, as_table(records)]), None

    def refresh(self) -> bool:
        """Whether anything has changed."""
        stamps = {path: path.stat().st_ctime_ns for path in self._folder.glob(f"*{SUFFIX}")}
        if stamps == self._stamps:
            return False
        own, self.problems = [self._included], {}
        for path in stamps:
            try:
                own.append(read(path))
            except (ValueError, OSError, pa.ArrowException) as error:
                self.problems[path] = str(error)
        self._connection.begin()
        self._load(pa.concat_tables([_marked(self._shipped, True), _marked(pa.concat_tables(own), False)]))
        self._connection.execute("CREATE OR REPLACE TABLE priced AS FROM pricing")
        self._connection.commit()
        self._stamps = stamps
        return True

    def _load(self, rows: pa.Table) -> None:
        self._connection.register("incoming", rows).execute(LOAD).unregister("incoming")


def _marked(table: pa.Table, shipped: bool) -> pa.Table:
    return table.append_column("shipped", pa.repeat(shipped, len(table)))


def _cards() -> list[dict[str, Any]]:
    return [
        {
            "gpu": gpu.name,
            "precision": precision,
            "usual_precision": precision == gpu.half_precision,
            "memory_mib": gpu.memory_mib,
        }
        for gpu in filter(pricing.can_price, catalog.gpus().values())
        for precision in gpu.peak_tflops
    ]


def _rates() -> list[dict[str, Any]]:
    return [
        {"gpu": gpu.name, "unit": unit, "work_per_ms": rate, "bytes_per_ms": pricing.bytes_per_ms(gpu)}
        for gpu in filter(pricing.can_price, catalog.gpus().values())
        for unit, rate in pricing.work_per_ms(gpu).items()
    ]
