"""What a reader is given, what it returns, and what it asks when a file does not tell."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import polars as pl
import pyarrow as pa

from perf.errors import InputError
from perf.store.schema import SCHEMA

# A result as a reader gives it: the schema's columns, and those below.
Record = dict[str, Any]
WHERE = "_where"  # its place in the file, for messages
# Bytes that are the same when it is imported again, and differ for a run with other times.
# A log that has grown only adds to their end.
IDENTITY = "_identity"
TAG_PREFIX, ASSUMED_PREFIX = "tag:", "assumed:"
TRAINABLE = f"{TAG_PREFIX}trainable_percent"  # of a run that trains an adapter and does not say which
TYPES = dict(pl.DataFrame(SCHEMA.empty_table()).schema)
MAX_ROWS = 250_000


@dataclass(frozen=True)
class Options:
    settings: Mapping[str, str] = field(default_factory=dict)  # --set
    mapping: Mapping[str, str] = field(default_factory=dict)  # --map
    decimal: str | None = None
    dates: str | None = None

    def __or__(self, later: "Options") -> "Options":
        settings, mapping = {**self.settings, **later.settings}, {**self.mapping, **later.mapping}
        return Options(settings, mapping, later.decimal or self.decimal, later.dates or self.dates)

    def flags(self) -> str:
        words = [("--set", f"{name}={value}") for name, value in self.settings.items()]
        words += [("--map", f"{column}={name}") for column, name in self.mapping.items()]
        words += [("--decimal", self.decimal or ""), ("--dates", self.dates or "")]
        return " ".join(shlex.join(pair) for pair in words if pair[1])


class Question(NamedTuple):
    """The command line shows each answer's flags, and the page a field."""

    text: str
    answers: Mapping[str, Options]  # by their labels

    def __str__(self) -> str:
        answers = (f"{options.flags()} ({label})" for label, options in self.answers.items())
        return f"{self.text} Give {' or '.join(answers)}."


class Unanswered(InputError):
    """`cause` is the message without its advice on flags."""

    def __init__(self, cause: str, questions: Sequence[Question] = (), advice: str | None = None) -> None:
        super().__init__(f"{cause}. {advice or ' '.join(map(str, questions))}".rstrip())
        self.cause, self.questions = cause, questions


class NoFigure(Unanswered):
    """The file was read, and holds no time or rate."""


class BadCell(InputError):
    def __init__(self, cell: str, problem: str, *questions: Question) -> None:
        super().__init__(f"{cell[:80]!r} {problem}")
        self.cell, self.questions = cell, questions


@dataclass
class ParsedFile:
    format: str
    rows: pl.DataFrame
    notes: list[str] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)  # that need no answer for the rows to be right
    is_table: bool = False
    is_mapped: bool = False  # its reader follows --map
    several_gpus: bool = False  # for certain, though their number may be unknown
    unscoped_name: str = ""  # of a token rate that does not say whether it is one GPU's


def assumed(**columns: Any) -> Record:
    """Columns that follow from the file, but give way to --set."""
    return {ASSUMED_PREFIX + name: value for name, value in columns.items()}


def frame_of(records: Sequence[Record]) -> pl.DataFrame:
    kinds = {column.name: column.type for column in SCHEMA}
    given = dict.fromkeys(name for record in records for name, value in record.items() if value is not None)
    types = {name: kinds.get(name.removeprefix(ASSUMED_PREFIX)) for name in given}
    return pl.DataFrame({name: pa.array([r.get(name) for r in records], types[name]) for name in given})


def limit_rows(count: int) -> None:
    if count > MAX_ROWS:
        raise InputError(f"it has more than {MAX_ROWS:,} rows, which is the limit for a table. Split it")
