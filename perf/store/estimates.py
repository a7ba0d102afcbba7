"""The view `estimates`: the dry runs that the user stored, and the catalog's usual jobs by arithmetic."""

from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cache, lru_cache
from itertools import product
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from perf import __version__, catalog, paths
from perf.estimate import accuracy
from perf.estimate.estimator import Estimate, estimate_on
from perf.estimate.job import Job
from perf.estimate.pricing import Operations, can_price, priced_gpus
from perf.estimate.record import DryRun
from perf.store.files import replacing
from perf.store.schema import ARROW_TYPES, WORKLOAD, to_table
from perf.workload.implementations import DORA, LINEUPS, PAPERS_BASELINE
from perf.workload.presets import PRESETS
from perf.workload.request import ANY_GPU, Request, plan_for
from perf.workload.settings import Workload
from perf.workload.shape import shape_of

SUFFIX = ".dry-run"  # Parquet too, but every release reads *.parquet as results
OPERATIONS = pa.struct({name: ARROW_TYPES[kind] for name, kind in Operations.__annotations__.items()})
JOB = {"workload_id": pa.string(), **WORKLOAD, "preset": pa.string(), "created_at": pa.timestamp("us")}
JOB |= {"implementation": pa.string(), "versions": pa.string(), "peak_mib": pa.float64()}
STORED = pa.schema(JOB | {"recorded": pa.list_(OPERATIONS)})
ERRORS = ("time_error_percent", "worst_time_error_percent", "memory_error_percent")
LISTED = pa.schema(
    JOB
    | dict.fromkeys(("gpu", "basis"), pa.string())
    | dict.fromkeys(("time_ms", "device_ms", "host_ms", *ERRORS), pa.float64())
    | dict.fromkeys(("fits", "shipped"), pa.bool_())
    | {"operations": pa.int64(), "profile_ms": pa.map_(pa.string(), pa.float64())}
)
# A job that the user has dry-run takes the catalog's place, and keeps its preset.
VIEWS = """
    CREATE VIEW latest_results AS
    SELECT workload_id, gpu, implementation, arg_max(run_id, (created_at, run_id)) AS measured_run_id
    FROM results WHERE status = 'ok' GROUP BY ALL;
    CREATE VIEW stored_estimates AS
    FROM dry_runs LEFT JOIN latest_results USING (workload_id, gpu, implementation)
    WHERE coalesce(created_at <= getvariable('until'), true);
    CREATE VIEW estimates AS
    SELECT * REPLACE (max(preset) OVER (PARTITION BY workload_id) AS preset) FROM (
        FROM stored_estimates UNION ALL
        FROM usual_jobs LEFT JOIN latest_results USING (workload_id, gpu, implementation))
    QUALIFY row_number() OVER (PARTITION BY workload_id, gpu, implementation ORDER BY shipped) = 1"""


@lru_cache(maxsize=256)
def _identified(workload: Workload) -> dict[str, Any]:
    """Its columns as a run on one GPU would store them, with their id."""
    return dict(
        to_table([vars(workload) | {"num_gpus": 1}]).select(["workload_id", *WORKLOAD]).to_pylist()[0]
    )


def keep(record: DryRun) -> None:
    """In the user's store, in place of an earlier one of the same job."""
    row = record._asdict() | _identified(record.workload)
    row["recorded"] = [entry._asdict() for entry in record.operations]
    row["created_at"] = datetime.now(UTC).replace(tzinfo=None)
    paths.dry_runs_dir().mkdir(parents=True, exist_ok=True)
    with replacing(paths.dry_runs_dir() / f"{row['workload_id']}-{record.implementation}{SUFFIX}") as file:
        pq.write_table(pa.Table.from_pylist([row], STORED), file, compression="zstd")


def listed(found: Estimate, **origin: Any) -> dict[str, Any]:
    """A row of the view. Unless `origin` says otherwise, it is a dry run's."""
    time_error = accuracy.spread(accuracy.like(found)) or {}
    memory_error = max(abs(check.error_percent) for check in accuracy.peaks())
    errors = time_error["median_percent"], time_error["worst_percent"], memory_error
    return {
        **_identified(found.job.workload),
        **{
            "preset": None,
            "shipped": False,
            "gpu": found.gpu.name,
            "implementation": found.job.implementation,
        },
        **{"time_ms": found.step_ms, "operations": found.launches},
        **{name: getattr(found, name) for name in ("device_ms", "host_ms", "profile_ms", "peak_mib", "fits")},
        **dict(zip(ERRORS, errors, strict=True)),
        "basis": "A dry run, priced by the data sheet.",
        **origin,
    }


def _dry_runs(path: Path) -> Iterator[dict[str, Any]]:
    """Settings that were added since the file was written are NULL."""
    table = pq.read_table(path, schema=STORED)
    if table["recorded"].null_count:
        raise ValueError("it is not a dry run")
    for row in table.to_pylist():
        operations = [Operations(**entry) for entry in row["recorded"]]
        record = DryRun(Workload.of(row), row["implementation"], operations, row["peak_mib"], row["versions"])
        for gpu in catalog.gpus().values():
            if can_price(gpu, row["precision"]):
                yield listed(record.on(gpu), created_at=row["created_at"], versions=row["versions"])


@cache
def _usual_jobs() -> pa.Table:
    """The paper's protocol is in bf16, and the others are in each card's own half precision."""
    origin = {
        "shipped": True,
        "basis": "Arithmetic, priced by the data sheet.",
        "versions": f"dorabench {__version__}",
    }
    rows = []
    for model, preset in product(catalog.models(), PRESETS):
        workload = plan_for(Request(model=model, preset=preset), ANY_GPU).workload
        job = Job(
            shape_of(catalog.configs()[model]),
            workload,
            PAPERS_BASELINE if preset == "paper" else LINEUPS[DORA].bare,
        )
        gpus = [gpu for gpu in priced_gpus() if preset != "paper" or can_price(gpu, "bf16")]
        for each in job.side_by_side():
            rows += [listed(found, preset=preset, **origin) for found in estimate_on(each, gpus)]
    return pa.Table.from_pylist(rows, LISTED)


class Estimates:
    """The tables behind the views. Its caller holds the store's lock."""

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self.problems: dict[Path, str] = {}
        self._connection, self._folder = connection, paths.dry_runs_dir()
        self._stamps: dict[Path, int] = {}
        self._has_usual_jobs = False
        for name in ("dry_runs", "usual_jobs"):
            self._fill(name, LISTED.empty_table())
        connection.execute(VIEWS)

    def include_usual_jobs(self) -> None:
        if not self._has_usual_jobs:
            self._fill("usual_jobs", _usual_jobs())
            self._has_usual_jobs = True

    def refresh(self) -> bool:
        """Whether anything has changed."""
        stamps = {path: path.stat().st_ctime_ns for path in self._folder.glob(f"*{SUFFIX}")}
        if stamps == self._stamps:
            return False
        rows, self.problems = list[dict[str, Any]](), {}
        for path in stamps:
            try:
                rows += list(_dry_runs(path))
            except (ValueError, OSError, pa.ArrowException) as error:
                self.problems[path] = str(error)
        self._fill("dry_runs", pa.Table.from_pylist(rows, LISTED))
        self._stamps = stamps
        return True

    def _fill(self, name: str, rows: pa.Table) -> None:
        self._connection.register("incoming", rows)
        self._connection.execute(f"CREATE OR REPLACE TABLE {name} AS FROM incoming").unregister("incoming")
