"""`dorabench compare`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from perf.commands.options import FormatOption
from perf.errors import InputError
from perf.formats import Format, print_rows, printable, warn_of_skipped
from perf.workload.implementations import implementation
from perf.workload.setting import Row

if TYPE_CHECKING:
    from perf.store.database import Store

MAX_HISTORY = 30
RunArgument = Annotated[
    str,
    Argument(
        help="latest, a tag, a run's id or a unique start or end of it, a Parquet file or a dorabench.json."
    ),
]


def compare(
    run_a: RunArgument,
    run_b: RunArgument,
    threshold: Annotated[float, Option(min=0, help="Ignore changes of up to this many percent.")] = 0,
    absolute: Annotated[bool, Option("--absolute", help="Judge times, and not speedups over stock.")] = False,
    form: FormatOption = Format.table,
) -> None:
    """Say per workload whether B is faster or slower than A. Exits with 1 if anything is slower or broke."""
    from perf.store import changes
    from perf.store.database import Store

    store = Store()
    warn_of_skipped(store.problems)
    # Names come first, so that the other side's file is never taken for the latest run.
    names = (text for text in (run_a, run_b) if not text.endswith((".parquet", ".json")))
    stored = {name: changes.find_run(store.at(None), name) for name in names}
    a, b = (stored.get(text) or _include(store, Path(text)) for text in (run_a, run_b))
    rows = changes.changes(store.at(None), a, b, threshold / 100, absolute)
    differences = changes.environment_differences(store.at(None), a, b)

    if form in (Format.json, Format.csv):
        print_rows([*rows[0], "differences"], [row | {"differences": differences} for row in rows], form)
    else:
        print(printable(f"A is {a}, B is {b}. {changes.SLOWDOWN}"))
        for workload in dict.fromkeys(row["workload"] for row in rows):
            own = [row for row in rows if row["workload"] == workload]
            _print(workload, changes.brief(own), form)
            if history := changes.history(store.at(None), own, b).to_pylist()[:MAX_HISTORY]:
                _print("Its latest results on B's hardware:", list(map(_past_result, history)), form)
        _print(f"Their environments {'differ:' if differences else 'are the same.'}", differences, form)
    for remark in changes.remarks(rows):
        print(remark, file=sys.stderr)
    if any(row["verdict"] in changes.REGRESSIONS for row in rows):
        raise typer.Exit(1)


def _include(store: "Store", path: Path) -> str:
    """Of a record it takes the last measurement, which has a baseline, or else the last training."""
    if path.suffix != ".json":
        return store.include(path)
    from perf.importers import sources, staging
    from perf.importers.formats import own, run_record
    from perf.store.files import write_run

    (record,), _ = staging.prepare_all(sources.on_disk([path]), staging.parse_options([], []))
    if record.parsed.format != run_record.KIND:
        raise InputError(f"{path} is not a dorabench.json. Import it, and name its run.")
    rows = record.rows.sort(record.rows["source"] == "measured", "created_at")
    with TemporaryDirectory() as folder:
        return store.include(
            write_run(own.stored_form(rows.filter(run_id=rows["run_id"][-1])), Path(folder), "run")
        )


def _past_result(row: Row) -> Row:
    named = {"Run": row["run_id"], "Implementation": implementation(row["implementation"]).label}
    return named | {"Speedup": row["speedup"], "Time (ms)": row["time_ms"], "Tags": row["tags"]}


def _print(heading: str, lines: Sequence[Row], form: Format) -> None:
    print(printable(f"\n{heading}\n"))
    if lines:
        print_rows(list(lines[0]), lines, form)
