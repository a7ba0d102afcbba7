"""`dorabench run`."""

import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from perf import locks, paths, processes
from perf.bench.progress import Progress
from perf.commands.options import FormatOption, with_flags
from perf.errors import InputError
from perf.formats import Format, print_rows
from perf.jobs import queue
from perf.jobs.job import PROGRESS
from perf.spec.implementations import IMPLEMENTATIONS
from perf.spec.request import SETTINGS, Request, plan_for
from perf.spec.setting import Row
from perf.spec.workload import describe

WIDENED_NOTE = (
    "This CPU only emulates half precision, and the torch_widened back end runs those products in fp32 "
    "instead. That gain is not from fusing DoRA: --backend torch compares like with like."
)


@with_flags(SETTINGS)
def run(
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N.")] = None,
    form: FormatOption = Format.table,
    job: Annotated[Path | None, Option(hidden=True)] = None,
    output: Annotated[Path | None, Option(hidden=True)] = None,  # for a sweep, which stores the file itself
    **flags: Any,
) -> None:
    """Measure one workload and store it. Flags override the preset; the rest fits this machine."""
    from perf.store.files import require_writable, write_run

    request = Request(**flags)
    require_writable(paths.results_dir())
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would announce each start and stop
    warnings.filterwarnings("ignore", "Warning: Profiler clears events")  # torch 2.11; we use one cycle
    if output:
        processes.exit_with_parent()
    if job:
        queue.wait_for_turn(job)
    with Progress(job and job / PROGRESS) as progress:
        progress.stage("Loading PyTorch")
        from perf.bench import machine, runner

        plan = plan_for(request, machine.find_device(device))
        # Two runs on one device would spoil each other's times. A sweep holds the lock for its cell.
        waiting = "Waiting for another run to finish on this device"
        with (
            nullcontext()
            if output
            else locks.holding([plan.device.lock_name], lambda: progress.stage(waiting))
        ):
            table = runner.run(plan, progress)

    rows = table.to_pylist(maps_as_pydicts="strict")
    try:
        path = (
            write_run(table, output.parent, output.stem) if output else write_run(table, paths.results_dir())
        )
    except OSError as error:
        print_rows(table.column_names, rows, Format.json)
        raise InputError(f"The run could not be stored, so it is printed in full: {error}") from error

    if form in (Format.json, Format.csv):
        print_rows(table.column_names, rows, form)
    else:
        print(f"{describe(rows[0])}, {rows[0]['tags']['weights']} weights", end="\n\n")
        print_rows(list(_brief(rows)[0]), _brief(rows), form)
    print(*_notes(rows), f"Stored {path}", sep="\n", file=sys.stderr)
    if any(row["status"] in ("mismatch", "error") for row in rows):
        raise typer.Exit(1)


def _brief(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """The columns that fit a terminal. Intervals are in the `speedups` view."""
    peft_ms = next((row["time_ms"] for row in rows if row["implementation"] == "peft"), None)
    return [
        {
            **{
                column: row[column] for column in ("implementation", "backend", "status", "time_ms", "std_ms")
            },
            "vs_peft": f"{peft_ms / row['time_ms']:.2f}x" if peft_ms and row["time_ms"] else None,
            "peak_mib": row["peak_mib"],
        }
        for row in rows
    ]


def _notes(rows: Sequence[Row]) -> list[str]:
    lines = [f"{row['implementation']}: {row['status']}. {row['message']}" for row in rows if row["message"]]
    fused_backends = {
        row["backend"] or "" for row in rows if IMPLEMENTATIONS[row["implementation"]].own_backend
    }
    if any("peft" in backend for backend in fused_backends):
        lines.append("Fused layers fell back to PEFT's own forward; docs/fused-dora.md lists when they do.")
    if any("widened" in backend for backend in fused_backends):
        lines.append(WIDENED_NOTE)
    return lines
