"""`dorabench query`."""

import sys
from contextlib import closing
from typing import Annotated

from typer import Argument, Option

from perf.commands.options import FormatOption
from perf.errors import InputError
from perf.formats import Format, print_rows, warn_of_skipped


def query(
    sql: Annotated[
        str, Argument(help="One SELECT over the views results, speedups, throughput and estimates.")
    ],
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
