"""Entries of steps, gathered into runs. Every log, and every table of steps, comes to these."""

import re
import zlib
from array import array
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import polars as pl

from perf.errors import InputError
from perf.importers import names, questions, steady, values
from perf.importers.formats import trainer_totals
from perf.importers.parsed import IDENTITY, WHERE, NoFigure, Options, ParsedFile, Record, Unanswered, frame_of

Fields = dict[str, float]
RANK = "rank"  # of the process that printed an entry
NOT_TRAINING = re.compile(r"(?i)eval|\bval|test|sav|checkpoint|total|max|warm|num|accum|logging|\bper\b")
# LLaMA-Factory and ms-swift log the progress of a prediction, too, with its remaining time.
OF_EVALUATION = re.compile(r"(?i)eval|val|test|predict|remaining_time")
SOURCE_LINE = re.compile(r"\.(py|cc|cpp|cu)\b")  # the number after it is a line's, as in logging.py:157
TEXT_COLUMNS = ("model", "gpu", "precision", "implementation", names.METHOD)
FAILURES = {"oom": "It ran out of memory", "error": "It has a traceback"}
FIRST_STEPS, MAX_NAMES = 4, 2000


class Run:
    def __init__(self) -> None:
        # By the names that an entry has: its place, and its values. Arrays, since a log may have millions.
        self.entries: dict[tuple[str, ...], array] = defaultdict(lambda: array("d"))
        self.checksums = array("I")
        self.stated, self.totals = Record(), Fields()
        self.bars: dict[int, dict[int, float]] = defaultdict(dict)  # a step's ms, by length and step
        self.bar_seconds: dict[int, float] = {}
        self.count = 0  # of its entries of steps
        self.first_steps: dict[float, float] = {}  # each with its epoch
        self.failure: str | None = None

    def append(self, fields: Fields, kept: tuple[str, ...]) -> None:
        self.entries[kept].extend([len(self.checksums), *map(fields.__getitem__, kept)])
        self.checksums.append(zlib.crc32(array("d", sorted(fields.values()))))

    def summary(self, found: Mapping[str, names.Meaning], has_loss: bool) -> steady.Summary:
        parts = [
            pl.DataFrame(np.array(numbers).reshape(-1, len(kept) + 1), [WHERE, *kept], orient="row")
            for kept, numbers in (self.entries or {(): array("d")}).items()
        ]
        summary = steady.Summary(pl.concat(parts, how="diagonal").sort(WHERE), found, self.stated)
        # Training's bar outlasts those of evaluation. Without a loss, it is not known to be of training.
        if names.TIME not in summary.columns and self.bar_seconds and has_loss:
            bar = self.bars[max(self.bar_seconds, key=self.bar_seconds.__getitem__)]
            summary.take("its progress bar", steady.timing(list(bar.values())))
        if self.totals:
            trainer_totals.complete(summary, self.totals)
        summary.derive_token_rate()
        if self.failure and summary.taken.keys() & set(names.ANY_FIGURE):
            summary.columns["message"] += f" {FAILURES[self.failure]} later."
        elif self.failure and self.count <= 2:
            summary.columns.update(status=self.failure, message=f"{FAILURES[self.failure]} in its warm-up.")
        return summary


class Log:
    """Another run starts after the Trainer's summary, and where the steps start again."""

    def __init__(self, options: Options) -> None:
        self.mapping, self.runs = options.mapping, list[Run]()
        self._names: dict[str, None] = {}
        self._ranks: dict[float, None] = {}  # the steps of the first are read
        self._has_evaluation = False
        self._layout = lru_cache(MAX_NAMES)(self._layout_of)
        self.start_run()

    def start_run(self) -> None:
        self.run = Run()
        self.runs.append(self.run)

    def meanings(self, logged: tuple[str, ...]) -> dict[str, names.Meaning]:
        spelt = {spelling for name in logged for spelling in names.spellings(name)}
        mapping = {column: name for column, name in self.mapping.items() if names.plain(name) in spelt}
        return names.meanings(logged, mapping)

    def _layout_of(self, logged: tuple[str, ...]) -> tuple[str, dict[str, str], tuple[str, ...]]:
        """What entries with these names are, the name of each column in them, and the names to keep."""
        logged = tuple(name for name in logged if not SOURCE_LINE.search(name))
        own = tuple(name for name in logged if name not in (RANK, names.TIMESTAMPS))
        found, has_loss = self.meanings(own), any(map(_is_loss, own))
        columns = {known.column: names.best(found, known.column)[0] for known in found.values()}
        # "steps: 100" by itself is a setting.
        is_counted = columns.keys() & {names.STEP, names.ITERATION} and not all(n.endswith("s") for n in own)
        if trainer_totals.is_closing(own):
            return "closing", columns, tuple(names.best(found, names.MEMORY))
        if not has_loss and any(map(OF_EVALUATION.match, own)):
            return "evaluation", columns, ()
        # A figure that has only its unit for a name, as "2.0s/step", may be a cell of a table.
        named = {column for column, name in columns.items() if not name.startswith("[")}
        if not (has_loss or is_counted or named & {*names.ANY_FIGURE, names.CLOCK}):
            return "settings", columns, ()
        self._names |= dict.fromkeys(logged if len(self._names) < MAX_NAMES else ())
        return "step", columns, tuple(name for name in logged if name in found or name == names.TIMESTAMPS)

    def add(self, fields: Fields) -> None:
        kind, columns, kept = self._layout(tuple(fields))
        if kind == "step":
            self._add_step(fields, columns, kept)
        elif kind == "closing":
            self._close(fields, kept)
        elif kind == "evaluation":
            self._has_evaluation = True
        else:
            for column, name in columns.items():
                # A bare batch size is also printed for each evaluation.
                if column in steady.SETTINGS and names.plain(name) not in ("batch_size", "batch"):
                    self.run.stated.setdefault(column, int(fields[name]) if 1 <= fields[name] < 1e9 else None)

    def _add_step(self, fields: Fields, columns: Mapping[str, str], kept: tuple[str, ...]) -> None:
        if (rank := fields.get(RANK, fields.get("global_rank"))) is not None:
            self._ranks[rank] = None
            if rank != next(iter(self._ranks)):
                return
        if counter := columns.get(names.STEP) or columns.get(names.ITERATION):
            # A counter may also start again with each epoch, and a resume goes back only part of the way.
            step, epoch = fields[counter], fields.get(columns.get(names.EPOCH, ""), 0)
            first = self.run.first_steps
            if len(first) < FIRST_STEPS:
                first.setdefault(step, epoch)
            elif step <= min(first) and epoch <= first[min(first)]:
                self.start_run()
                self.run.first_steps[step] = epoch
        self.run.append(fields, kept)
        self.run.count += 1

    def _close(self, fields: Fields, kept: tuple[str, ...]) -> None:
        """The summary is printed again, by other ranks, and by `log_metrics` with one value a line."""
        totals, earlier = trainer_totals.among(fields), self.runs[-2].totals if self.runs[1:] else {}
        if self.run.count or not earlier or (len(totals) > 1 and totals != earlier):
            self._names |= dict.fromkeys(fields)
            self.run.totals |= totals
            self.run.append(fields, kept)
            if len(totals) > 1:
                self.start_run()

    def add_settings(self, entry: Mapping[str, Any]) -> None:
        """Those that a dict gives as text, before a run's steps or in the first of them."""
        if self.run.count < FIRST_STEPS:
            for name, known in self.meanings(tuple(entry)).items():
                if known.column in TEXT_COLUMNS and isinstance(entry[name], str):
                    self._names[name] = None
                    with suppress(InputError):
                        self.run.stated.setdefault(known.column, values.setting(known.column, entry[name]))

    def add_bar(self, done: int, length: int, seconds: float, time_ms: float) -> None:
        if done not in self.run.bars[length]:
            self.run.bars[length][done], self.run.bar_seconds[length] = time_ms, seconds
            self.run.checksums.append(zlib.crc32(array("d", [done, seconds, time_ms])))

    def result(self, kind: str) -> ParsedFile | None:
        """None if nothing in it was a step. A run that is not understood is never a result."""
        runs = [run for run in self.runs if run.totals or run.count or (run.failure and run.stated)]
        if self._has_evaluation and not runs:
            raise NoFigure(f"it is {kind} of evaluation or prediction: no line of it has a training loss")
        if not runs or (runs[0].count == len(self._names) == 1 and not runs[0].failure):
            return None
        found, records = names.meanings(list(self._names), self.mapping), []
        parsed = ParsedFile(kind, pl.DataFrame(), is_mapped=bool(self.mapping), several_gpus=any(self._ranks))
        parsed.unscoped_name = next(iter(names.best(found, names.UNSCOPED_TOKENS)), "")
        for place, run in enumerate(runs, 1):
            summary = run.summary(found, any(map(_is_loss, self._names)))
            record, where = summary.columns, run.stated.get("tag:name") or f"run {place}"
            if run.count > 1 or run.totals:
                parsed.questions += [asked for asked in summary.questions if asked not in parsed.questions]
            if "status" in record or any(map(record.get, names.ANY_FIGURE)):
                records.append(record | {WHERE: where, IDENTITY: run.checksums.tobytes()})
                parsed.notes += [names.columns_note(summary.taken), record["message"]]
            elif run.count > 1 or run.stated:
                parsed.notes.append(f"Left out, without a time or a rate after its warm-up: {where}.")
        if records:
            parsed.questions += questions.unread_memory({name: name for name in self._names}, found)
            parsed.rows, parsed.notes = frame_of(records), list(dict.fromkeys(filter(None, parsed.notes)))
            return parsed
        if parsed.questions:
            raise Unanswered(f"it is {kind} whose times can be read in several ways", parsed.questions)
        if any(known.column in names.ANY_FIGURE for known in found.values()):
            raise NoFigure(f"it is {kind} without a time or a rate beyond the warm-up of its first step")
        raise questions.no_figure([name for name in self._names if name != names.TIMESTAMPS], kind)


def _is_loss(name: str) -> bool:
    return "loss" in name.lower() and not NOT_TRAINING.search(name)
