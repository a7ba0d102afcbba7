"""The `dorabench` command. Each subcommand imports what it needs: `run` no DuckDB, the others no torch."""

import os
import sys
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
from perf.errors import InputError
from perf.formats import Format, print_rows
from perf.jobs import queue
from perf.jobs.job import ERROR_PREFIX, PROGRESS

app = typer.Typer(
    help="Measure fused DoRA against PEFT, and explore the results.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
FormatOption = Annotated[Format, Option("--format", help="How to print the rows.")]


@app.command()
def run(
    context: typer.Context,
    model: Annotated[str | None, Option(help=MODEL_HINT)] = None,
    layers: Annotated[int | None, Option(help="Keep only the first N decoder layers.")] = None,
    rank: Annotated[int | None, Option(help="The adapter's rank; alpha is twice that.")] = None,
    seq_len: Annotated[int | None, Option(help="Tokens in a sequence.")] = None,
    batch: Annotated[int | None, Option(help="Sequences in a micro-batch.")] = None,
    grad_accum: Annotated[int | None, Option(help="Micro-batches in an iteration.")] = None,
    loss_tokens: Annotated[int | None, Option(help="Compute logits and loss for the last N tokens.")] = None,
    precision: Annotated[str | None, Option(help="bf16 or fp16, under autocast, or fp32.")] = None,
    adapter_precision: Annotated[str | None, Option(help="fp32, or the base's precision.")] = None,
    dropout: Annotated[float | None, Option(help="The adapter's dropout.")] = None,
    checkpointing: Annotated[bool | None, Option(help="Recompute activations in the backward pass.")] = None,
    phase: Annotated[str | None, Option(help="gradient (the default), inference or step.")] = None,
    optimizer: Annotated[str | None, Option(help="For the step phase: adamw or muon+adamw.")] = None,
    preset: Annotated[str | None, Option(help="paper: the protocol of arXiv:2603.22276.")] = None,
    impl: Annotated[str | None, Option(help=f"Comma-separated, of {', '.join(IMPLEMENTATIONS)}.")] = None,
    backend: Annotated[str | None, Option(help="auto, or torch to keep fused DoRA on plain PyTorch.")] = None,
    repeats: Annotated[int | None, Option(help="Timed samples of each implementation.")] = None,
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N.")] = None,
    form: FormatOption = Format.table,
    job: Annotated[Path | None, Option(hidden=True)] = None,
) -> None:
    """Measure one workload and store it. Flags override the preset; the rest fits this machine."""
    from perf.store.files import require_writable, write_run

    request = Request(**{name: context.params[name] for name in Request.__dataclass_fields__})
    require_writable(paths.results_dir())
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would announce each start and stop
    if job:
        queue.wait_for_turn(job)
    with Progress(job and job / PROGRESS) as progress:
        progress.stage("Loading PyTorch")
        from perf.bench import machine, runner

        table = runner.run(plan_for(request, machine.find_device(device)), progress)

    rows = table.to_pylist(maps_as_pydicts="strict")
    try:
        path = write_run(table, paths.results_dir())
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
    sql: Annotated[str, Argument(help="One SELECT over the views results and speedups.")],
    form: FormatOption = Format.table,
) -> None:
    """Run one read-only query over your, the shipped and the published results."""
    from perf.store.database import Store

    store = Store()
    for path, problem in store.problems.items():
        print(f"Skipped {path}: {problem}", file=sys.stderr)
    table = store.query(sql)
    print_rows(table.column_names, table.to_pylist(maps_as_pydicts="strict"), form)


@app.command()
def devices(form: FormatOption = Format.table) -> None:
    """List the devices that a benchmark can run on, the default first."""
    from perf.bench import machine

    rows = [asdict(device) for device in machine.devices()]
    print_rows(list(rows[0]), rows, form)


@app.command()
def serve(
    host: Annotated[
        str, Option(help="Any address but loopback makes the dashboard read-only.")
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
