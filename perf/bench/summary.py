"""A finished run, as a person reads it in a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from perf.bench.workload import describe

Row = Mapping[str, Any]

WIDENED_NOTE = (
    "This CPU only emulates half precision, and the torch_widened back end runs those products in fp32 "
    "instead. That gain is not from fusing DoRA: --backend torch compares like with like."
)


def heading(row: Row) -> str:
    return f"{describe(row)}, {row['tags']['weights']} weights"


def brief(rows: Sequence[Row]) -> list[dict[str, Any]]:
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


def notes(rows: Sequence[Row]) -> list[str]:
    lines = [f"{row['implementation']}: {row['status']}. {row['message']}" for row in rows if row["message"]]
    fused_backends = {
        row["backend"] or "" for row in rows if row["implementation"].startswith(("fused", "matmuls"))
    }
    if any("peft" in backend for backend in fused_backends):
        lines.append("Fused layers fell back to PEFT's own forward; docs/fused-dora.md lists when they do.")
    if any("widened" in backend for backend in fused_backends):
        lines.append(WIDENED_NOTE)
    return lines
