"""`dorabench run`."""

import logging
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from perf import intervals, locks, paths, processes
from perf.bench import hardware, stack
from perf.bench.progress import Progress
from perf.commands.options import ConfigOption, FormatOption, with_configs, with_flags
from perf.errors import InputError
from perf.estimate.admission import admit
from perf.formats import Format, print_rows
from perf.jobs import queue
from perf.workload.implementations import IMPLEMENTATIONS, RIVALS, WIDENED_NOTE
from perf.workload.models import own_config
from perf.workload.request import SETTINGS, Request, plan_for
from perf.workload.setting import Row
from perf.workload.settings import describe

if TYPE_CHECKING:
    import pyarrow as pa


OWN_TAGS = ("weights", "warning", "tuned", "from")


@with_flags(SETTINGS)
def run(
    config: ConfigOption = None,
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N.")] = None,
    trace: Annotated[Path | None, Option(help="Write the profile here, as a trace for Perfetto.")] = None,
    tag: Annotated[
        list[str] | None, Option(help="NAME=VALUE, such as a commit, to find the run by. Repeatable.")
    ] = None,
    form: FormatOption = Format.table,
    job: Annotated[Path | None, Option(hidden=True)] = None,
    output: Annotated[Path | None, Option(hidden=True)] = None,  # for a sweep, which stores the file itself
    **flags: Any,
) -> None:
    """Measure one workload and store it. Flags override a config or preset; the rest fits this machine."""
    from perf.store.files import require_writable, write_run

    def store(table: "pa.Table") -> Path:
        return (
            write_run(table, output.parent, output.stem) if output else write_run(table, paths.results_dir())
        )

    def store_times(table: "pa.Table") -> None:
        with suppress(OSError):  # the whole run is stored again, and a failure is reported then
            store(table)
            if job:
                (job / queue.STORED_RUN).write_text(table["run_id"][0].as_py(), encoding="utf-8")

    request = Request(**with_configs(flags, config))
    tags = dict(map(_tag, tag or ()))
    require_writable(paths.results_dir())
    if trace and not (os.access(trace if trace.exists() else trace.parent, os.W_OK) and not trace.is_dir()):
        raise InputError(f"--trace {trace} is not a file that can be written.")
    stack.require_recent()
    _quieten_libraries()
    if likely := hardware.likely_device(device):  # to refuse before PyTorch takes seconds to load
        plan = plan_for(request, likely)
        admit(plan, own_config(plan.workload.model))
    if output:
        processes.exit_with_parent()
    if job:
        queue.wait_for_turn(job)

    with Progress(job and job / queue.PROGRESS) as progress:
        progress.stage("Loading PyTorch")
        from perf.bench import machine, runner
        from perf.bench.trace import Trace

        plan, profiles = plan_for(request, machine.find_device(device)), Trace() if trace else None
        # Two runs on one device would spoil each other's times. A sweep holds the lock for its cell.
        with nullcontext() if output else locks.holding([plan.device.lock_name], progress.waiting):
            table = runner.run(plan, progress, store_times, profiles, tags)

    rows = table.to_pylist(maps_as_pydicts="strict")
    try:
        path = store(table)
    except OSError as error:
        print_rows(table.column_names, rows, Format.json)
        raise InputError(f"The run could not be stored, so it is printed in full: {error}") from error
    _print(rows, form)
    print(*_notes(rows), f"Stored {path}", sep="\n", file=sys.stderr)
    if trace and profiles:
        profiles.write(trace)
        print(f"Wrote {trace}, which https://ui.perfetto.dev opens", file=sys.stderr)
    if any(row["status"] != "ok" for row in rows):
        raise typer.Exit(1)


def _tag(text: str) -> tuple[str, str]:
    name, _, value = map(str.strip, text.partition("="))
    if not (name and value) or name in OWN_TAGS:
        raise InputError(
            f"--tag takes NAME=VALUE, with a name other than {', '.join(OWN_TAGS)}: not {text!r}."
        )
    return name, value


def _quieten_libraries() -> None:
    warnings.filterwarnings("ignore", "Warning: Profiler clears events")  # torch 2.11; we use one cycle
    # PEFT imports them for every run, and they warn of optional kernels. A needed one raises when called.
    for library in ("bitsandbytes", "kernels"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _print(rows: list[Row], form: Format) -> None:
    if form in (Format.json, Format.csv):
        print_rows(list(rows[0]), rows, form)
        return
    print(f"{describe(rows[0])}, {rows[0]['tags']['weights']} weights")
    if padding := rows[0]["padding"]:
        print(f"{padding:.0%} of the positions are padding.")
    print()
    print_rows(list(brief(rows)[0]), brief(rows), form)


def brief(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """The columns that fit a terminal."""
    return [
        {column: row[column] for column in ("implementation", "backend", "status", "time_ms")}
        | {
            f"vs_{other['implementation']}": _speedup(row, other)
            for other in rows
            if other["implementation"] in RIVALS
        }
        | {"peak_mib": row["peak_mib"]}
        for row in rows
    ]


def _speedup(row: Row, baseline: Row) -> str | None:
    if row is baseline or not (row["samples_ms"] and baseline["samples_ms"]):
        return None
    return str(intervals.speedup(baseline["samples_ms"], row["samples_ms"]))


def _notes(rows: Sequence[Row]) -> list[str]:
    lines = [f"{row['implementation']}: {row['status']}. {row['message']}" for row in rows if row["message"]]
    lines += [f"{row['implementation']}: {row['tags']['tuned']}." for row in rows if "tuned" in row["tags"]]
    lines += filter(None, [rows[0]["tags"].get("warning")])
    ours = [row for row in rows if IMPLEMENTATIONS[row["implementation"]].own_backend]
    backends = " ".join(row["backend"] or "" for row in ours)
    if "peft" in backends:
        lines.append("Fused layers fell back to PEFT's own forward; docs/fused-dora.md lists when they do.")
    if "widened" in backends:
        lines.append(f"{WIDENED_NOTE} --backend torch compares like with like.")
    fused = [row for row in ours if row["status"] == "ok" and IMPLEMENTATIONS[row["implementation"]].fused]
    if fused:
        fastest = min(fused, key=lambda row: row["time_ms"])
        callback = replace(IMPLEMENTATIONS[fastest["implementation"]].options, skip_padding=True).callback
        lines.append(f"To turn it on: Trainer(..., callbacks=[perf.dora.{callback}])")
    return lines
