"""`dorabench sweep`."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from perf import paths
from perf.bench.progress import Progress
from perf.commands.options import ConfigOption, FormatOption
from perf.formats import Format, print_rows
from perf.jobs import grid, queue


def sweep(
    file: Annotated[Path, Argument(help="A TOML file, or a shipped sweep: paper or laptop.")],
    name: Annotated[
        str | None, Option(help="Cells finished under this name are skipped. By default the file's.")
    ] = None,
    scheduler: Annotated[
        str | None, Option(help="A Dask scheduler's address, to run on its workers.")
    ] = None,
    wait: Annotated[float, Option(min=0, help="Seconds that a cell waits for a worker with its GPU.")] = 30,
    config: ConfigOption = None,
    preview: Annotated[bool, Option("--preview", help="List the cells, and run none.")] = False,
    form: FormatOption = Format.table,
    job: Annotated[Path | None, Option(hidden=True)] = None,
) -> None:
    """Run a grid of benchmarks, or resume one. Exits with 1 if a cell failed."""
    from perf.jobs import sweep as sweeping
    from perf.store.files import require_writable

    cells = grid.load(file, name, config or ())
    for reading in dict.fromkeys(cell.reading for cell in cells if cell.reading):
        print(reading, end="\n\n", file=sys.stderr)
    lines = sweeping.listing(cells)
    print(sweeping.size(lines), file=sys.stderr)
    if not preview:
        runner: sweeping.Runner = sweeping.locally
        if scheduler:
            from perf.jobs.cluster import on_cluster

            runner = partial(on_cluster, scheduler, wait)
        require_writable(paths.results_dir())
        if job:
            queue.wait_for_turn(job)
        with Progress(job and job / queue.PROGRESS) as progress:
            lines = sweeping.run(cells, runner, progress)
    print_rows(list(lines[0]), lines, form)
    if any(line["outcome"] == sweeping.FAILED for line in lines):
        raise typer.Exit(1)
