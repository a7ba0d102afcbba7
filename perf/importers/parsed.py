"""What a reader is given, what it returns, and what it asks when a file does not tell."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import polars as pl
import pyarrow as pa

from perf.errors import InputError
from perf.store.schema import SCHEMA

# Beside the schema's own, a reader's rows have these columns, and others that begin with these prefixes.
WHERE, IDENTITY = "_where", "_identity"
TAG_PREFIX, ASSUMED_PREFIX = "tag:", "assumed:"
TYPES = dict(pl.DataFrame(SCHEMA.empty_table()).schema)
MAX_ROWS = 250_000


@dataclass(frozen=True)
class Options:
    settings: Mapping[str, str] = field(default_factory=dict)  # --set
    mapping: Mapping[str, str] = field(default_factory=dict)  # --map
    decimal: str | None = None
    dates: str | None = None

    def __or__(self, later: "Options") -> "Options":
        return Options(
            {**self.settings, **later.settings},
            {**self.mapping, **later.mapping},
            later.decimal or self.decimal,
            later.dates or self.dates,
        )

    def flags(self) -> str:
        pairs = {"--set": self.settings, "--map": self.mapping}
        words = [(flag, f"{name}={value}") for flag, given in pairs.items() for name, value in given.items()]
        words += [
            pair for pair in (("--decimal", self.decimal or ""), ("--dates", self.dates or "")) if pair[1]
        ]
        return " ".join(map(shlex.join, words))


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
        super().__init__(f"{cause}. {advice or ' '.join(map(str, questions))}")
        self.cause, self.questions = cause, questions


class NoFigure(Unanswered):
    """The file was read, and holds no time or rate."""


@dataclass
class Record:
    """One result, for a format that has few."""

    where: str  # for messages
    columns: dict[str, Any]
    tags: dict[str, str] = field(default_factory=dict)
    # What makes it the same run when it is imported again. Records with the same one form a run.
    identity: object = None
    # Follows from the file, but gives way to --set.
    assumed: dict[str, Any] = field(default_factory=dict)


@dataclass
class ParsedFile:
    format: str
    rows: pl.DataFrame
    notes: list[str] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)  # that need no answer for the rows to be right
    is_table: bool = False
    several_gpus: bool = False  # for certain, though their number may be unknown
    unscoped_name: str = ""  # of a token rate that does not say whether it is one GPU's
    released_ids: bool = False  # its identities are those of the first release, and must never change


def frame_of(records: Iterable[Record]) -> pl.DataFrame:
    rows = [
        {WHERE: record.where, IDENTITY: repr(record.identity), **record.columns}
        | {TAG_PREFIX + name: text for name, text in record.tags.items()}
        | {ASSUMED_PREFIX + name: value for name, value in record.assumed.items()}
        for record in records
    ]
    columns = dict.fromkeys(name for row in rows for name, value in row.items() if value is not None)
    kinds = {field.name: field.type for field in SCHEMA}
    arrays = {
        name: pa.array([row.get(name) for row in rows], kinds.get(name.removeprefix(ASSUMED_PREFIX)))
        for name in columns
    }
    return pl.DataFrame(pa.table(arrays))


def limit_rows(count: int) -> None:
    if count > MAX_ROWS:
        raise InputError(f"it has more than {MAX_ROWS:,} rows, which is the limit for a table. Split it")
