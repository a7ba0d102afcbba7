"""The `dorabench` command. Each subcommand imports what it needs: `run` no DuckDB, the others no torch."""

import sys
from dataclasses import asdict
from typing import Annotated

import typer
from typer import Option

from perf import __version__, paths, processes
from perf.commands.compare import compare
from perf.commands.estimate import estimate
from perf.commands.imports import import_files
from perf.commands.options import FormatOption
from perf.commands.plan import plan
from perf.commands.query import query
from perf.commands.run import run
from perf.commands.sweep import sweep
from perf.errors import ERROR_PREFIX, InputError
from perf.formats import Format, print_rows, printable

app = typer.Typer(
    help="Measure fused DoRA against PEFT, and explore the results.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback(invoke_without_command=True)
def options(version: Annotated[bool, Option("--version", help="Print the version.")] = False) -> None:
    if version:
        print(f"dorabench {__version__}")
        raise typer.Exit


app.command()(run)
app.command()(query)
app.command()(compare)
app.command("import")(import_files)
app.command()(estimate)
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
    if sys.argv[1:2] in (["query"], ["compare"], ["import"], ["estimate"], ["plan"]):
        processes.do_without_pandas()
    try:
        app(prog_name="dorabench")
    except InputError as error:
        print(printable(f"{ERROR_PREFIX}{error}"), file=sys.stderr)
        sys.exit(2)
