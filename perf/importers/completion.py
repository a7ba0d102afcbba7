"""From what a file says to whole rows: --set fills its gaps, and each run gets an id from its content."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from perf.errors import InputError
from perf.importers import names, values
from perf.importers.parsed import ParsedFile, Record
from perf.spec.implementations import FULL_TRAINING

NEEDED, FOR_MFU = ("model", "gpu"), ("precision", "seq_len", "num_gpus")


def rows_of(parsed: ParsedFile, settings: Mapping[str, str], now: datetime) -> list[dict[str, Any]]:
    """Adds to the notes of `parsed`."""
    if not parsed.records:
        raise InputError(f"it is {parsed.format} without any result")
    tags = {
        n.removeprefix(names.TAG_PREFIX): text
        for n, text in settings.items()
        if n.startswith(names.TAG_PREFIX)
    }
    given = {name: _setting(name, text) for name, text in settings.items() if name in names.COLUMNS}

    rows, kept, lacking = [], Counter[str](), defaultdict(list)
    for record in parsed.records:
        known = {name: value for name, value in record.columns.items() if value is not None}
        kept.update(name for name, value in given.items() if known.get(name, value) != value)
        row = {
            "created_at": now,
            "status": "ok",
            **record.derived,
            **given,
            **known,
            "tags": tags | record.tags,
        }
        if "source" not in row:  # dorabench's own rows are whole already
            for name in _gaps(row):
                lacking[name].append(record.where)
        rows.append(row | {"stored_at": now})
    if lacking:
        raise _missing(lacking, len(rows))

    parsed.notes += [
        f"--set {name} is not used for {count} rows, which have their own." for name, count in kept.items()
    ]
    if any("implementation" not in row for row in rows):
        parsed.notes.append("Rows that name no implementation are stored as steps of full training.")
    if unknown := [
        name for name in FOR_MFU if any(row["status"] == "ok" and name not in row for row in rows)
    ]:
        parsed.notes.append(f"Not given, and needed for an MFU: {', '.join(unknown)}. --set adds them.")
    _name_runs(parsed.records, rows)
    whole = {"source": "imported", "model": "unknown", "implementation": FULL_TRAINING}
    return [whole | ({} if "implementation" in row else {"phase": "step"}) | row for row in rows]


def _setting(name: str, text: str) -> Any:
    try:
        return values.parse(name, text, ".?")
    except InputError as error:
        raise InputError(f"--set {name}: {error}") from error


def _gaps(row: Mapping[str, Any]) -> list[str]:
    """A run that crashed may not have lived to log its configuration."""
    needed = (*NEEDED, *["implementation"] * ("rank" in row)) if row["status"] == "ok" else ()
    return [name for name in needed if not row.get(name)]


def _missing(lacking: Mapping[str, list[str]], total: int) -> InputError:
    gaps = [
        name if len(places) == total else f"{name} ({', '.join(places[:3])})"
        for name, places in lacking.items()
    ]
    flags = " ".join(f"--set {name}=..." for name in lacking)
    return InputError(
        f"it does not give {' or '.join(gaps)}. Add {flags}, or use --map for a column of a table"
    )


def _name_runs(records: list[Record], rows: list[dict[str, Any]]) -> None:
    """Rows form a run by a run_id in the table, and otherwise by their identity."""
    groups = defaultdict(list)
    for record, row in zip(records, rows, strict=True):
        if "source" not in row:
            groups[row.get("run_id") or repr(record.identity)].append((repr(record.identity), row))
    for members in groups.values():
        digest = hashlib.sha256(repr(sorted({identity for identity, _ in members})).encode()).hexdigest()
        for _, row in members:
            row["tags"] |= {"source_run_id": row["run_id"]} if "run_id" in row else {}
            row["run_id"] = f"imported-{digest[:16]}"
