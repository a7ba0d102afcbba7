"""`dorabench compare`."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from perf.commands.options import FormatOption
from perf.formats import Format, print_rows, warn_of_skipped

BRIEF = ("workload", "implementation", "verdict", "time_a_ms", "time_b_ms", "time_ratio", "ratio_low")
HISTORY, MAX_HISTORY = ("created_at", "run_id", "workload_id", "implementation", "time_ms"), 30
RunArgument = Annotated[str, Argument(help="A run's id, a unique start or end of it, or its Parquet file.")]


def compare(
    run_a: RunArgument,
    run_b: RunArgument,
    threshold: Annotated[float, Option(min=0, help="Ignore changes of up to this many percent.")] = 0,
    form: FormatOption = Format.table,
) -> None:
    """Say per workload whether B is faster or slower than A. Exits with 1 if anything is slower or broke."""
    from perf.store import changes
    from perf.store.database import Store

    store = Store()
    warn_of_skipped(store.problems)
    a, b = (
        store.include(Path(text)) if text.endswith(".parquet") else changes.find_run(store.at(None), text)
        for text in (run_a, run_b)
    )
    rows = changes.changes(store.at(None), a, b, threshold / 100)
    differences = changes.environment_differences(store.at(None), a, b)

    if form in (Format.json, Format.csv):
        print_rows([*rows[0], "differences"], [row | {"differences": differences} for row in rows], form)
    else:
        print(f"A is {a}, B is {b}. time_ratio is B over A, with its 95% interval.\n")
        print_rows([*BRIEF, "ratio_high"], rows, form)
        print("\nSamples:\n")
        print_rows(["workload_id", "implementation", "samples_a_ms", "samples_b_ms"], rows, form)
        print("\nTheir environments differ:\n" if differences else "\nTheir environments are the same.")
        if differences:
            print_rows(["setting", "a", "b"], differences, form)
        history = store.at(None).rows(changes.HISTORY, workloads=changes.shared_workloads(rows), run=b)
        print("\nThe latest results of these workloads on B's hardware:\n")
        print_rows(HISTORY, history[:MAX_HISTORY], form)
    if warning := changes.drift(rows, differences):
        print(warning, file=sys.stderr)
    if any(row["verdict"] in changes.REGRESSIONS for row in rows):
        raise typer.Exit(1)
