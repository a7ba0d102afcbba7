"""A column of text into typed values. What could be read in two ways is refused."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

import polars as pl
import pyarrow as pa

from perf import catalog
from perf.errors import InputError
from perf.estimate.flops import CONVENTIONS
from perf.importers import dates, gpus, names, questions
from perf.importers.names import MEMORY, TIME, Meaning
from perf.importers.parsed import TYPES, BadCell, Options, Question
from perf.store.schema import SCHEMA
from perf.workload.settings import NF4, PHASES, UNQUANTIZED

EMPTY = r"(?i)^(|--?|[–—?]|nan|null|none|n/?a|undefined|tbd|#n/a|#div/0!)$"
TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
PRECISIONS = {name: name for name in (*catalog.PEAK_COLUMNS, "fp4")}
PRECISIONS |= {"bfloat16": "bf16", "bf16-mixed": "bf16", "bf16-true": "bf16", "float16": "fp16"}
PRECISIONS |= {"float32": "fp32", "mxfp8": "fp8-mx", "fp8mx": "fp8-mx", "fp8cs": "fp8-cs"}
PRECISIONS |= {"nvfp4": "fp4", "mxfp4": "fp4"}
VOCABULARIES: dict[str, dict[str, Any]] = {
    "precision": PRECISIONS,
    "status": {"ok": "ok", "oom": "oom", "out of memory": "oom", "mismatch": "mismatch", "error": "error"}
    | dict.fromkeys(("finished", "running", "success", "completed", "done", "scheduled"), "ok")
    | dict.fromkeys(("crashed", "failed", "killed", "preempted", "canceled", "cancelled"), "error"),
    "phase": {name: name for name in PHASES},
    "flops_convention": {name: name for name in CONVENTIONS},
}
QUANTIZATIONS = {"4bit": NF4, "4-bit": NF4, "no": UNQUANTIZED}
SPELLINGS: dict[str, Callable[[str], str]] = {
    "gpu": gpus.name,
    "model": catalog.model_name,
    "implementation": str.lower,
    "quantization": lambda text: QUANTIZATIONS.get(text.lower(), text.lower()),
}
# Where a table does not show its decimal mark, but its separator is the comma: a point is then a decimal
# point, but a quoted comma still could be either.
PROBABLY_POINT = ".?"
DECIMAL_QUESTION = Question(
    "Which is the decimal mark?", {"a point": Options(decimal="."), "a comma": Options(decimal=",")}
)
# A number, perhaps a spread, a unit, and perhaps a remark: "~1 024.5 ± 3 ms (2.0x)".
AMOUNT = (
    r"^[~≈' ]*(?<digits>[-+]?[0-9.,]+(?:[ '\u2019][0-9]{3}[0-9.,]*)*(?:[eE][-+]?[0-9]+)?) *"
    r"(?:(?:±|\+/-) *[\d.,]+%?)? *(?<unit>.*?) *(?:(?:±|\+/?-).*|\([^)]*\d[^)]*\))?$"
)
# Digits with one mark and exactly three more: a fraction, or thousands.
EITHER_WAY = r"^[1-9]\d{0,2}[.,]\d{3}$"
WITH_MARK = {
    mark: rf"^[-+]?(\d*|[1-9]\d{{0,2}}([{group}]\d{{3}})+)([{mark}]\d*)?([eE][-+]?\d+)?$"
    for mark, group in (".,", ",.")
}
LARGEST = 1e15


def kind_of(column: str) -> Any:
    flag = column in (names.USES_DORA, names.IN_FOUR_BITS)
    return TYPES.get(column, pl.Boolean if flag else pl.String if column == names.METHOD else pl.Float64)


def setting(column: str, text: str) -> Any:
    try:
        cells = pl.Series([text.strip()])
        return parse(cells, names.EXACT.get(column, Meaning(column)), PROBABLY_POINT)[0].to_list()[0]
    except InputError as error:
        raise InputError(f"--set {column}: {error}") from error


def parse(
    cells: pl.Series, meaning: Meaning, mark: str | None, order: str | None = None
) -> tuple[pl.Series, set[str]]:
    """The values, null where unknown, and the units that they were in. `order` is that of --dates."""
    column, kind, units = meaning.column, kind_of(meaning.column), set[str]()
    distinct = cells.drop_nulls().unique(maintain_order=True)
    # Of a quantization, "none" is a value.
    distinct = distinct.filter(
        ~distinct.str.contains(EMPTY) | (distinct == "none") & (column == "quantization")
    )
    if distinct.is_empty():
        return pl.repeat(None, len(cells), dtype=kind, eager=True), units
    if kind.is_numeric():
        parsed, units = _amounts(distinct, meaning, mark)
    elif kind.is_temporal():
        parsed = pl.Series(dates.parse(distinct, order))
    else:
        arrow_kind = SCHEMA.field(column).type if kind.is_nested() else None
        parsed = pl.Series(pa.array([_word(column, text) for text in distinct], arrow_kind))
    places = cells.replace_strict(distinct, pl.int_range(len(distinct), eager=True), default=None)
    return parsed.cast(kind).gather(places), units


def _word(column: str, text: str) -> Any:
    if known := TRUTHS if kind_of(column) == pl.Boolean else VOCABULARIES.get(column):
        word = text.lower().removeprefix("torch.").replace("_", "-")
        if word not in known:
            raise BadCell(text, f"is not known as {column}. Choose from {', '.join(known)}")
        return known[word]
    if kind_of(column).is_nested():
        try:
            return pa.scalar(json.loads(text), SCHEMA.field(column).type).as_py()
        except (ValueError, TypeError) as error:
            raise BadCell(text, "is not JSON of the right kind") from error
    return SPELLINGS.get(column, str)(text)


def split_units(cells: pl.Series) -> pl.DataFrame:
    """Each cell's `digits`, and its `unit`: the text after them."""
    parts = cells.str.normalize("NFKC").str.extract_groups(AMOUNT).struct.unnest()
    return parts.with_columns(pl.col("digits").str.replace_all(r"[ '\u2019]", ""))


def decimal_mark(columns: Iterable[pl.Series], usual: str | None) -> str | None:
    """By the numbers that can be read in only one way. None where they disagree."""
    marks = set()
    for cells in columns:
        digits = split_units(cells.filter(cells.str.contains("[.,]")).head(2000))["digits"]
        point, comma = (digits.str.contains(WITH_MARK[mark]) for mark in ".,")
        marks |= {mark for mark, only in {".": point & ~comma, ",": comma & ~point}.items() if only.any()}
    return usual if not marks else marks.pop() if len(marks) == 1 else None


def _amounts(cells: pl.Series, meaning: Meaning, mark: str | None) -> tuple[pl.Series, set[str]]:
    def refuse(wrong: pl.Series, problem: str, *asked: Question) -> None:
        if wrong.any():
            raise BadCell(cells.filter(wrong)[0], problem, *asked)

    column, whole = meaning.column, kind_of(meaning.column).is_integer()
    digits, suffixes = split_units(cells).get_columns()
    either = digits.str.contains(EITHER_WAY)
    grouped = either & ~digits.str.ends_with("000") & (suffixes == "") & whole
    if mark in (None, PROBABLY_POINT):
        unclear = either & ~grouped & (digits.str.contains(",") | (mark is None))
        refuse(unclear, "could be a fraction or thousands", DECIMAL_QUESTION)
    readings = [
        pl.when(digits.str.contains(WITH_MARK[own])).then(digits.str.replace_many({other: "", own: "."}))
        for own, other in ((",.", ".,") if mark == "," else (".,", ",."))
    ]
    plain = pl.coalesce(pl.when(grouped).then(digits.str.replace("[.,]", "")), *readings)
    numbers = pl.select(plain.cast(pl.Float64, strict=False)).to_series()
    refuse(numbers.is_null(), "is not a number")

    units = {text: _unit(column, text) if text else meaning.unit for text in suffixes.unique()}
    refuse(suffixes.is_in([text for text in units if text and not units[text]]), "is in no unit known here")
    if column in (TIME, MEMORY) and not meaning.unit:
        refuse(suffixes == "", "does not give its unit", questions.unit(cells.name, column))
    for text, unit in units.items():
        numbers = convert(numbers, unit).zip_with(suffixes == text, numbers)
    refuse(~numbers.is_between(0, LARGEST), f"is not a number from 0 to {LARGEST:g}")
    refuse((numbers != numbers.floor()) & whole, "is not a whole number")
    may_be_zero = column in ("dropout", "std_ms") or column.endswith(("_error", "_percent"))
    return numbers if may_be_zero else numbers.replace(0, None), set(filter(None, units.values()))


def _unit(column: str, text: str) -> str | None:
    """Of a cell whose number is followed by `text`."""
    if column in (TIME, MEMORY):
        is_unit = re.fullmatch(r"(?i)[^\W\d]+( ?(/|per) ?(s|sec|it|iter|step|batch|gpu))?", text)
        short = {"g": "GB", "m": "MB"} if column == MEMORY else {}
        return (short.get(text.lower()) or names.unit_in(text, column)) if is_unit else None
    scale = text[0] if re.match(r"[kKM](?![^\W\d])", text) else ""
    rest = text.removeprefix(scale).strip()
    said = names.meaning(rest)
    same_rate = said and any(column in kinds and said.column in kinds for kinds in names.RATES.values())
    if rest and not same_rate and (column, rest.lower()) not in (("seq_len", "tokens"), ("num_gpus", "gpus")):
        return None
    return "Ki" if scale and column == "seq_len" else scale.replace("K", "k") or "1"


def convert(numbers: pl.Series, unit: str | None) -> pl.Series:
    """Into the column's own unit. Rounding removes the binary noise of a product such as 1.1 × 1000."""
    if unit == names.STEPS_A_SECOND:
        return (1000 / numbers).set(numbers == 0, 0)
    factor = names.FACTORS.get(unit or "", 1)
    return numbers if factor == 1 else (numbers * factor).round_sig_figs(12)
