"""The `dorabench` command. Each subcommand imports what it needs: `run` no DuckDB, the others no torch."""

import os
import sys
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from perf import paths
from perf.bench import summary
from perf.bench.progress import Progress
from perf.bench.request import MODEL_HINT, Request, plan_for
from perf.bench.workload import IMPLEMENTATIONS
from perf.commands import options
from perf.commands.compare import compare
from perf.commands.imports import import_files
from perf.commands.options import FormatOption
from perf.commands.plan import plan
from perf.commands.sweep import sweep
from perf.errors import InputError
from perf.formats import Format, print_rows, warn_of_skipped
from perf.jobs import launch, queue
from perf.jobs.job import ERROR_PREFIX, PROGRESS

app = typer.Typer(
    help="Measure fused DoRA against PEFT, and explore the results.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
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


@app.command()
def query(
    sql: Annotated[str, Argument(help="One SELECT over the views results, speedups and throughput.")],
    form: FormatOption = Format.table,
    max_rows: Annotated[int | None, Option(min=1, help="By default 100,000, or 10,000 as a table.")] = None,
    max_seconds: Annotated[float, Option(min=0.1, help="Stop a query that takes longer.")] = 10,
    max_memory_mib: Annotated[int, Option(min=16, help="Stop a query that needs more.")] = 1024,
) -> None:
    """Run one read-only query over your, the shipped and the published results."""
    from perf.store.sandbox import Caps, Sandbox

    caps = Caps(max_rows or (10_000 if form is Format.table else 100_000), max_seconds, max_memory_mib)
    with closing(Sandbox()) as sandbox:
        table, truncated, problems = sandbox.query(sql, caps)
    warn_of_skipped(problems)
    try:
        rows = table.to_pylist(maps_as_pydicts="lossy")
    except (OverflowError, ValueError) as error:
        raise InputError(f"A value cannot be printed; cast it to text: {error}") from error
    print_rows(table.column_names, rows, form)
    if truncated:
        print(
            f"Only the first {caps.rows:,} rows are printed; --max-rows raises that limit.", file=sys.stderr
        )


app.command()(compare)
app.command("import")(import_files)
app.command()(plan)
app.command()(sweep)


@app.command()
def devices(form: FormatOption = Format.table) -> None:
    """List the devices that a benchmark can run on, the default first."""
    from perf.bench import machine

    rows = [asdict(device) for device in machine.devices()]
    print_rows(list(rows[0]), rows, form)


@app.command()
def serve(
    host: Annotated[
        str, Option(help="On any address but loopback, changes need the operator's token.")
    ] = "127.0.0.1",
    port: int = 8501,
) -> None:
    """Start the dashboard."""
    from streamlit.web.cli import main as streamlit

    streamlit(
        ["run", str(paths.APP), f"--server.address={host}", f"--server.port={port}"], prog_name="streamlit"
    )


def main() -> None:
    try:
        app(prog_name="dorabench")
    except InputError as error:
        print(f"{ERROR_PREFIX}{error}", file=sys.stderr)
        sys.exit(2)
