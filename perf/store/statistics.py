"""`perf.intervals` as functions of SQL, and the macros that choose among them."""

from collections.abc import Callable
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from perf import intervals

MACROS = """
CREATE MACRO valid_ms(status, time_ms) AS
    CASE WHEN status = 'ok' AND time_ms > 0 AND isfinite(time_ms) THEN time_ms END;
-- Of log(time_ms).
CREATE MACRO standard_error(time_ms, std_ms, n, samples_ms) AS CASE
    WHEN len(samples_ms) > 0 THEN median_error(samples_ms)
    WHEN n > 1 AND time_ms > 0 THEN std_ms / sqrt(n) / time_ms
END;
-- Only a measurement's samples are of the same rounds.
CREATE MACRO speedup_ends(speedup, own, base) AS CASE
    WHEN speedup IS NULL OR own.relative_error + base.relative_error IS NULL THEN NULL
    WHEN own.source = 'measured' AND len(own.samples_ms) = len(base.samples_ms)
        THEN paired_ends(base.samples_ms, own.samples_ms)
    ELSE [speedup / margin(own.relative_error, own.n, base.relative_error, base.n),
        speedup * margin(own.relative_error, own.n, base.relative_error, base.n)]
END;
"""


def install(connection: duckdb.DuckDBPyConnection) -> None:
    functions: list[Any] = [
        ("median_error", _median_error, ["DOUBLE[]"], "DOUBLE"),
        ("paired_ends", _paired_ends, ["DOUBLE[]"] * 2, "DOUBLE[]"),
        ("margin", _margin, ["DOUBLE"] * 4, "DOUBLE"),
    ]
    options: dict[str, Any] = {"type": "arrow", "null_handling": "special"}
    for function in functions:
        connection.create_function(*function, **options)
    connection.execute(MACROS)


def _median_error(samples: Any) -> pa.Array:
    return _finite(_by_length(intervals.median_error, (), samples))


def _paired_ends(baseline: Any, own: Any) -> pa.Array:
    ends = _by_length(intervals.paired_ends, (2,), baseline, own)
    return pa.ListArray.from_arrays(np.arange(0, ends.size + 1, 2), _finite(ends.ravel()))


def _margin(error_a: Any, n_a: Any, error_b: Any, n_b: Any) -> pa.Array:
    return _finite(intervals.unpaired_margin(*(each.to_numpy() for each in (error_a, n_a, error_b, n_b))))


def _by_length(function: Callable[..., Any], shape: tuple[int, ...], *lists: Any) -> Any:
    """Rows with equally many samples go through `function` as one matrix."""
    first, *others = (pc.list_value_length(each).fill_null(0).to_numpy() for each in lists)
    lengths = first * np.all([first == each for each in (first, *others)], 0)
    results = np.full((len(lengths), *shape), np.nan)
    for length in np.unique(lengths[lengths > 1]):
        rows = lengths == length
        with np.errstate(all="ignore"):
            results[rows] = function(
                *(pc.list_flatten(each.filter(rows)).to_numpy().reshape(-1, length) for each in lists)
            )
    return results


def _finite(values: Any) -> pa.Array:
    return pa.array(values, mask=~np.isfinite(values))
