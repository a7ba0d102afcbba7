"""dorabench's own Parquet and CSV, from a store, from `query` or from a download. Runs keep their ids."""

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from perf.errors import InputError
from perf.importers import names, values
from perf.importers.grid import Grid
from perf.importers.parsed import TAG_PREFIX, TYPES, Options, ParsedFile
from perf.store.files import conform

SIGNATURE = ("schema_version", "run_id", "workload_id")
PLAIN_ARROW = pl.CompatLevel.oldest()


def from_parquet(table: pa.Table) -> ParsedFile:
    if "created_at" in table.column_names:  # some published rows have no date, which a stored file must
        table = table.filter(table["created_at"].is_valid())
    try:
        rows = frame_of_stored(conform(table, shipped=False))
    except ValueError as error:
        raise InputError(str(error)) from error
    # What is published is already here; a row that only claims to be is somebody's file.
    source = pl.when(source="measured").then("source").otherwise(pl.lit("imported"))
    return ParsedFile("dorabench's results", rows.with_columns(source=source))


def frame_of_stored(table: pa.Table) -> pl.DataFrame:
    """With a column for each tag."""
    tags = table["tags"].combine_chunks()
    return pl.DataFrame(table.drop_columns("tags")).with_columns(
        pl.Series(TAG_PREFIX + name, pc.map_lookup(tags, name, "first"))
        for name in tags.keys.unique().to_pylist()
    )


def from_csv(grid: Grid, options: Options) -> ParsedFile:
    headers = {column: header for column in TYPES if (header := grid.find(column))}
    mark = grid.mark((header for column, header in headers.items() if TYPES[column] == pl.Float64), options)
    columns = {}
    for column, header in headers.items():
        if TYPES[column] == pl.String and column not in values.VOCABULARIES:
            # The apostrophe was put there against spreadsheets.
            columns[column] = grid.cells[header].str.replace(r"^'([-=+@])", "$1")
        else:
            meaning = names.EXACT.get(column, names.Meaning(column))
            columns[column], _ = grid.parse(grid.cells[header], meaning, mark, options)
    parsed = from_parquet(pl.DataFrame(columns).to_arrow(compat_level=PLAIN_ARROW))
    parsed.notes += grid.notes
    return parsed


def stored_form(rows: pl.DataFrame) -> pa.Table:
    """In the store's schema, with the tags' columns as one."""
    tags = rows.select(pl.selectors.starts_with(TAG_PREFIX)).rename(
        lambda name: name.removeprefix(TAG_PREFIX)
    )
    row, column = np.nonzero(tags.select(pl.all().is_not_null()).to_numpy())
    texts = pl.concat(tags.get_columns()).gather(column * len(rows) + row).to_arrow(compat_level=PLAIN_ARROW)
    offsets = np.searchsorted(row, np.arange(len(rows) + 1)).astype(np.int32)
    columns = {"tags": pa.MapArray.from_arrays(offsets, pa.array(tags.columns).take(column), texts)}
    columns |= {c.name: c.to_arrow(compat_level=PLAIN_ARROW) for c in rows if c.name in TYPES and c.count()}
    return conform(pa.table(columns), shipped=False)
