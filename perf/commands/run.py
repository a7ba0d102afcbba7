"""`dorabench run`."""

import os
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from perf import paths
from perf.bench import summary
from perf.bench.progress import Progress
from perf.bench.request import MODEL_HINT, Request, plan_for
from perf.bench.workload import IMPLEMENTATIONS
from perf.commands import options
from perf.commands.options import FormatOption
from perf.errors import InputError
from perf.formats import Format, print_rows
from perf.jobs import launch, queue
from perf.jobs.job import PROGRESS


def run(
    context: typer.Context,
    model: Annotated[str | None, Option(help=MODEL_HINT)] = None,
    layers: options.Layers = None,
    rank: options.Rank = None,
    seq_len: options.SeqLen = None,
    batch: options.Batch = None,
    grad_accum: options.GradAccum = None,
    loss_tokens: options.LossTokens = None,
    precision: Annotated[str | None, Option(help="bf16 or fp16, under autocast, or fp32.")] = None,
    adapter_precision: options.AdapterPrecision = None,
    dropout: options.Dropout = None,
    checkpointing: options.Checkpointing = None,
    phase: options.Phase = None,
    optimizer: options.Optimizer = None,
    preset: options.Preset = None,
    impl: Annotated[str | None, Option(help=f"Comma-separated, of {', '.join(IMPLEMENTATIONS)}.")] = None,
    backend: Annotated[str | None, Option(help="auto, or torch to keep fused DoRA on plain PyTorch.")] = None,
    repeats: Annotated[int | None, Option(help="Timed samples of each implementation.")] = None,
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N.")] = None,
    form: FormatOption = Format.table,
    job: Annotated[Path | None, Option(hidden=True)] = None,
    output: Annotated[Path | None, Option(hidden=True)] = None,  # for a sweep, which stores the file itself
) -> None:
    """Measure one workload and store it. Flags override the preset; the rest fits this machine."""
    from perf.store.files import require_writable, write_run

    request = Request(**{name: context.params[name] for name in Request.__dataclass_fields__})
    require_writable(paths.results_dir())
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would announce each start and stop
    warnings.filterwarnings("ignore", "Warning: Profiler clears events")  # torch 2.11; we use one cycle
    if output:
        launch.exit_with_parent()
    if job:
        queue.wait_for_turn(job)
    with Progress(job and job / PROGRESS) as progress:
        progress.stage("Loading PyTorch")
        from perf.bench import machine, runner

        table = runner.run(plan_for(request, machine.find_device(device)), progress)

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
        print(summary.heading(rows[0]), end="\n\n")
        print_rows(list(summary.brief(rows)[0]), summary.brief(rows), form)
    print(*summary.notes(rows), f"Stored {path}", sep="\n", file=sys.stderr)
    if any(row["status"] in ("mismatch", "error") for row in rows):
        raise typer.Exit(1)
