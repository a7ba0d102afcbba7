"""A column of text into typed values. What could be read in two ways is refused."""

import json
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import polars as pl
import pyarrow as pa

from perf import catalog
from perf.errors import InputError, unknown_name
from perf.estimate.flops import CONVENTIONS
from perf.importers import dates, gpus, names
from perf.importers.parsed import TYPES, Options, Question
from perf.store.schema import SCHEMA
from perf.workload.settings import NF4, PHASES, UNQUANTIZED

EMPTY = (
    "",
    "-",
    "--",
    "–",
    "—",
    "?",
    "nan",
    "null",
    "none",
    "n/a",
    "na",
    "undefined",
    "tbd",
    "#n/a",
    "#div/0!",
)
TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
VOCABULARIES: dict[str, dict[str, str]] = {
    "precision": {name: name for name in (*catalog.PEAK_COLUMNS, "fp4")}
    | {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "mxfp8": "fp8-mx", "bf16-mixed": "bf16"}
    | {"fp8cs": "fp8-cs", "fp8mx": "fp8-mx", "nvfp4": "fp4", "mxfp4": "fp4", "bf16-true": "bf16"},
    "status": {name: name for name in ("ok", "oom", "mismatch", "error")}
    | dict.fromkeys(("finished", "running", "success", "completed", "done", "scheduled"), "ok")
    | dict.fromkeys(("crashed", "failed", "killed", "preempted", "canceled", "cancelled"), "error")
    | {"out of memory": "oom"},
    "phase": {name: name for name in PHASES},
    "flops_convention": {name: name for name in CONVENTIONS},
}
SPELLINGS: dict[str, Callable[[str], str]] = {
    "gpu": gpus.name,
    "model": catalog.model_name,
    "implementation": str.lower,
    "quantization": lambda text: {"4bit": NF4, "4-bit": NF4, "no": UNQUANTIZED}.get(
        text.lower(), text.lower()
    ),
}
# Where a table does not show its decimal mark, but its separator is the comma: a point is then a decimal
# point, but a quoted comma still could be either.
PROBABLY_POINT = ".?"
DECIMAL_QUESTION = Question(
    "Which is the decimal mark?", {"a point": Options(decimal="."), "a comma": Options(decimal=",")}
)
# Digits with one mark and exactly three more: a fraction, or thousands.
EITHER_WAY = r"^[1-9]\d{0,2}[.,]\d{3}$"
WITH_MARK = {
    mark: rf"^[-+]?(\d*|[1-9]\d{{0,2}}([{group}]\d{{3}})+)([{mark}]\d*)?([eE][-+]?\d+)?$"
    for mark, group in (".,", ",.")
}
DIGITS = r"^[-+]?[0-9.,]+([eE][-+]?[0-9]+)?"
LARGEST = 1e15


class CellError(InputError):
    def __init__(self, cell: str, message: str, question: Question | None = None) -> None:
        super().__init__(message)
        self.cell, self.question = cell, question


class UnknownUnit(InputError):
    pass


def filled(cells: pl.Series) -> pl.Series:
    """With null for each way to write nothing."""
    return cells.set(cells.str.to_lowercase().is_in(EMPTY).fill_null(False), None)


def kind_of(column: str) -> Any:
    flag = column in (names.USES_DORA, names.IN_FOUR_BITS)
    return TYPES.get(column, pl.Boolean if flag else pl.String if column == names.METHOD else pl.Float64)


def setting(column: str, text: str) -> Any:
    try:
        unit = names.EXACT[column].unit if column in names.EXACT else None
        return parse(column, pl.Series([text.strip()]), PROBABLY_POINT, unit)[0].to_list()[0]
    except InputError as error:
        raise InputError(f"--set {column}: {error}") from error


def parse(
    column: str, cells: pl.Series, mark: str | None = ".", unit: str | None = None, order: str | None = None
) -> tuple[pl.Series, set[str]]:
    """The values, null where unknown, and the units that they were in. `order` is that of --dates."""
    kind, units = kind_of(column), set[str]()
    distinct = cells.drop_nulls().unique(maintain_order=True)
    # Of a quantization, "none" is a value.
    distinct = distinct.filter(
        filled(distinct).is_not_null() | ((distinct == "none") & (column == "quantization"))
    )
    if kind.is_numeric():
        parsed, units = _amounts(column, distinct, mark, unit)
    elif kind.is_temporal():
        try:
            parsed = dates.parse(distinct, order)
        except dates.DateError as error:
            raise CellError(error.cell, str(error), error.question) from error
    else:
        read = partial(_word, column)
        arrow_kind = SCHEMA.field(column).type if kind.is_nested() else None
        parsed = pl.Series(pa.array(list(map(read, distinct)), arrow_kind)) if len(distinct) else distinct
    if distinct.is_empty():
        return pl.Series([None] * len(cells), dtype=kind), units
    places = cells.replace_strict(distinct, pl.int_range(len(distinct), eager=True), default=None)
    return parsed.cast(kind).gather(places), units


def _word(column: str, text: str) -> Any:
    kind = kind_of(column)
    if column in VOCABULARIES:
        word = text.lower().removeprefix("torch.").replace("_", "-")
        if word not in VOCABULARIES[column]:
            raise CellError(text, str(unknown_name(column, text, VOCABULARIES[column])))
        return VOCABULARIES[column][word]
    if kind == pl.Boolean:
        if text.lower() not in TRUTHS:
            raise CellError(text, f"{text!r} is neither true nor false")
        return TRUTHS[text.lower()]
    if kind.is_nested():
        try:
            return pa.scalar(json.loads(text), SCHEMA.field(column).type).as_py()
        except (ValueError, TypeError) as error:
            raise CellError(text, f"{text[:40]!r} is not JSON of the right kind") from error
    return SPELLINGS.get(column, str)(text)


def split_units(cells: pl.Series) -> pl.DataFrame:
    """Each cell's `digits`, and its `unit`: the text after them. A spread or a remark is dropped."""
    if cells.str.contains(f"{DIGITS}$").all():
        return pl.DataFrame({"digits": cells}).with_columns(unit=pl.lit(""))
    text = (
        pl.first()
        .str.strip_chars_start("~≈' ")
        .str.replace(r"\s*\([^)]*\d[^)]*\)$", "")
        .str.replace(r"([a-zA-Z])\s*(±|\+/?-).*", "$1")
        .str.replace(r"\s*(±|\+/-)\s*[\d.,]+%?", "")
        .str.replace_all(r"(\d)[ \u00a0\u202f'\u2019](\d{3})", "$1$2")
        .str.replace_all(r"(\d)[ \u00a0\u202f'\u2019](\d{3})", "$1$2")  # the groups that overlap those
    )
    return (
        cells.to_frame()
        .select(text)
        .select(
            digits=pl.first().str.extract(DIGITS, 0),
            unit=pl.first().str.replace(DIGITS, "").str.strip_chars(),
        )
    )


def decimal_mark(columns: Iterable[pl.Series]) -> str | None:
    """By the numbers that can be read in only one way. None where they do not tell, or disagree."""
    marks = set()
    for cells in columns:
        digits = split_units(cells.filter(cells.str.contains("[.,]")).head(2000))["digits"]
        point, comma = (digits.str.contains(WITH_MARK[mark]) for mark in ".,")
        marks |= {mark for mark, only in {".": point & ~comma, ",": comma & ~point}.items() if only.any()}
    return marks.pop() if len(marks) == 1 else None


def _amounts(column: str, cells: pl.Series, mark: str | None, unit: str | None) -> tuple[pl.Series, set[str]]:
    whole = kind_of(column).is_integer()
    parts = split_units(cells).with_columns(cell=cells)
    digits = pl.col("digits")

    def refuse(wrong: pl.Expr, problem: str, question: Question | None = None) -> None:
        for cell in parts.filter(wrong)["cell"].head(1):
            raise CellError(cell, f"{cell!r} {problem}", question)

    either = digits.str.contains(EITHER_WAY)
    grouped = either & ~digits.str.ends_with("000") & (pl.col("unit") == "") & whole
    if mark in (None, PROBABLY_POINT):
        unclear = either & ~grouped & (digits.str.contains(",") | (mark is None))
        refuse(unclear, "could be a fraction or thousands", DECIMAL_QUESTION)
    readings = {
        ".": digits.str.replace_all(",", "", literal=True),
        ",": digits.str.replace_all(".", "", literal=True).str.replace(",", ".", literal=True),
    }
    in_turn = [
        pl.when(digits.str.contains(WITH_MARK[m])).then(readings[m]) for m in (",." if mark == "," else ".,")
    ]
    number = pl.coalesce(pl.when(grouped).then(digits.str.replace("[.,]", "")), *in_turn)
    parts = parts.with_columns(number=number.cast(pl.Float64, strict=False))
    refuse(pl.col("number").is_null(), "is not a number")

    units = {text: _unit(column, text, unit) for text in parts["unit"].unique()}
    refuse(
        pl.col("unit").is_in([text for text in units if text and not units[text]]), "is in no unit known here"
    )
    if column in (names.TIME, names.MEMORY) and None in units.values():
        raise UnknownUnit
    value = pl.lit(None, pl.Float64)
    for text, known in units.items():
        value = pl.when(unit=text).then(convert(pl.col("number"), known)).otherwise(value)
    parts = parts.with_columns(value=value)

    value = pl.col("value")
    refuse(
        ~value.is_between(0, LARGEST, closed="left") | ((value != value.floor()) & whole),
        f"is not a {'whole ' * whole}number from 0 to {LARGEST:g}",
    )
    may_be_zero = column in ("dropout", "std_ms") or column.endswith(("_error", "_percent"))
    amounts = parts.select(pl.when((value != 0) | may_be_zero).then(value)).to_series()
    return amounts, {known for known in units.values() if known and known != "1"}


def _unit(column: str, text: str, of_header: str | None) -> str | None:
    """Of a cell whose number is followed by `text`. "1" is a unit that needs no conversion."""
    if not text:
        return of_header
    if column in (names.TIME, names.MEMORY):
        whole_text = re.fullmatch(
            r"[^\W\d]+( ?(/|per) ?(s|sec|it|iter|step|batch|gpu))?", text, re.IGNORECASE
        )
        short = {"g": "GB", "m": "MB"} if column == names.MEMORY else {}
        return (short.get(text.lower()) or names.unit_in(text, column)) if whole_text else None
    scale, rest = re.fullmatch(r"([kKM](?![^\W\d]))? *(.*)", text, re.DOTALL).groups()  # type: ignore[union-attr]
    said = names.meaning(rest) if rest else None
    same_rate = said and any(column in kinds and said.column in kinds for kinds in names.RATES.values())
    if rest and not same_rate and (column, rest.lower()) not in (("seq_len", "tokens"), ("num_gpus", "gpus")):
        return None
    return "Ki" if scale and column == "seq_len" else {"K": "k"}.get(scale, scale) or "1"


def convert(number: pl.Expr, unit: str | None) -> pl.Expr:
    """Into the column's own unit. Rounding removes the binary noise of a product such as 1.1 × 1000."""
    if unit == names.STEPS_A_SECOND:
        return pl.when(number != 0).then(1000 / number).otherwise(0)
    factors = names.IN_MIB | names.IN_MS | names.MULTIPLES
    factor = factors.get(unit or "", 1)
    return number if factor == 1 else (number * factor).round_sig_figs(12)
