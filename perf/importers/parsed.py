"""What an importer is given, and what it returns."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

# A step is warm-up until one comes this close to the median of the run's later half.
STEADY_WITHIN = 0.1


@dataclass(frozen=True)
class Options:
    settings: Mapping[str, str] = field(default_factory=dict)  # --set
    mapping: Mapping[str, str] = field(default_factory=dict)  # --map
    decimal: str | None = None


@dataclass
class Record:
    """One result, as far as the file describes it."""

    where: str  # for messages
    columns: dict[str, Any]
    tags: dict[str, str] = field(default_factory=dict)
    # What makes it the same run when it is imported again. Records with the same one form a run.
    identity: object = None
    # Follows from the file, but gives way to --set.
    derived: dict[str, Any] = field(default_factory=dict)


@dataclass
class ParsedFile:
    format: str
    records: list[Record]
    notes: list[str] = field(default_factory=list)


def first_steady(values: Sequence[float]) -> int:
    """The index at which warm-up ends, for times or rates. The first step always compiles and allocates."""
    if len(values) < 2:
        return len(values)
    typical = statistics.median_low(values[len(values) // 2 :])
    return next(i for i in range(1, len(values)) if abs(values[i] - typical) <= STEADY_WITHIN * typical)


def timing(samples_ms: Sequence[float]) -> dict[str, Any]:
    return {
        "samples_ms": list(samples_ms),
        "time_ms": statistics.median(samples_ms),
        "std_ms": statistics.stdev(samples_ms) if len(samples_ms) > 1 else None,
        "n": len(samples_ms),
    }
