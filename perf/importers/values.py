"""Cells into typed values. What could be read in two ways is refused."""

import json
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa

from perf import catalog
from perf.errors import InputError, unknown_name
from perf.estimate.flops import CONVENTIONS
from perf.spec.workload import PHASES
from perf.store.schema import SCHEMA

EMPTY = {"", "-", "nan", "null", "none", "n/a", "na", "undefined"}
TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
VOCABULARIES: dict[str, dict[str, str]] = {
    "precision": {name: name for name in catalog.PEAK_COLUMNS}
    | {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "mxfp8": "fp8-mx", "bf16-mixed": "bf16"}
    | {"fp8cs": "fp8-cs", "fp8mx": "fp8-mx"},
    "status": {name: name for name in ("ok", "oom", "mismatch", "error")}
    | dict.fromkeys(("finished", "running"), "ok")
    | dict.fromkeys(("crashed", "failed", "killed", "preempted"), "error"),
    "phase": {name: name for name in PHASES},
    "flops_convention": {name: name for name in CONVENTIONS},
}
# Digits with one mark and exactly three more: a fraction, or thousands.
EITHER_WAY = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
SPELLINGS = {
    mark: re.compile(
        rf"[-+]?(\d*|[1-9]\d{{0,2}}([{group}]\d{{3}})+)([{mark}]\d*)?(e[-+]?\d+)?", re.IGNORECASE
    )
    for mark, group in (".,", ",.")
}
SPACES = re.compile(r"(?<=\d)[ \u00a0\u202f'](?=\d{3}\b)")
LARGEST = 1e15


def is_empty(text: str) -> bool:
    return text.strip().lower() in EMPTY


def decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """By the numbers that can be read in only one way. None where the table does not tell."""
    marks = set()
    for cell in cells:
        if "." in cell or "," in cell:
            possible = [
                mark for mark, pattern in SPELLINGS.items() if pattern.fullmatch(cell) and cell != mark
            ]
            marks.update(possible if len(possible) == 1 else [])
    if not marks and delimiter == ",":
        return ".?"  # a point is then a decimal point, but a quoted comma still could be either
    return marks.pop() if len(marks) == 1 else None


def number(text: str, mark: str | None, whole: bool = False) -> float:
    text = SPACES.sub("", text.strip())
    if EITHER_WAY.fullmatch(text):
        if whole and not text.endswith("000"):
            return float(re.sub("[.,]", "", text))
        if mark is None or (mark == ".?" and "," in text):
            raise InputError(f"{text!r} could be a fraction or thousands; give --decimal . or --decimal ,")
    for tried in dict.fromkeys([(mark or ".")[0], ".", ","]):
        if SPELLINGS[tried].fullmatch(text) and re.search(r"\d", text.lower().partition("e")[0]):
            return float(text.replace("," if tried == "." else ".", "").replace(",", "."))
    raise InputError(f"{text!r} is not a number")


def parse(column: str, text: str, mark: str | None = ".") -> Any:
    """A cell as the schema's `column`. Unknown is None."""
    text, kind = text.strip(), SCHEMA.field(column).type
    if is_empty(text):
        return None
    if column in VOCABULARIES:
        word = text.lower().removeprefix("torch.").replace("_", "-")
        if word not in VOCABULARIES[column]:
            raise unknown_name(column, text, VOCABULARIES[column])
        return VOCABULARIES[column][word]
    if pa.types.is_string(kind):
        return {"gpu": catalog.gpu_name, "model": catalog.model_name, "implementation": str.lower}.get(
            column, str
        )(text)
    if pa.types.is_boolean(kind):
        if text.lower() not in TRUTHS:
            raise InputError(f"{text!r} is neither true nor false")
        return TRUTHS[text.lower()]
    if pa.types.is_timestamp(kind):
        return _moment(text)
    if pa.types.is_nested(kind):
        try:
            return pa.scalar(json.loads(text), kind).as_py(maps_as_pydicts="lossy")
        except (ValueError, TypeError) as error:
            raise InputError(f"{text[:40]!r} is not JSON of the right kind") from error
    return _amount(column, text, mark, whole=pa.types.is_integer(kind))


def _amount(column: str, text: str, mark: str | None, whole: bool) -> float | None:
    value = number(text, mark, whole)
    if not 0 <= value < LARGEST or (whole and value != int(value)):
        raise InputError(f"{text!r} is not a {'whole ' * whole}number from 0 to {LARGEST:g}")
    may_be_zero = column in ("dropout", "std_ms") or column.endswith(("_error", "_percent"))
    return None if not (value or may_be_zero) else int(value) if whole else value


def _moment(text: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text.upper())
    except ValueError:
        raise InputError(
            f"{text!r} is not a date written like 2026-03-14 or 2026-03-14T09:30:00. To keep the column as "
            "text, give --map tag:date=COLUMN"
        ) from None
    return moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
