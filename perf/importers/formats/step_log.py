"""A log with a line for each step: JSON lines, printed dicts, or runs of `name: value` and `name value`.

No tool has a parser of its own. What a name means is in `names`, and what the series come to is in `steady`.
"""

import json
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from typing import Any

import polars as pl

from perf.errors import InputError
from perf.importers import names, steady, values
from perf.importers.formats import trainer_totals
from perf.importers.parsed import Options, ParsedFile, Record, Unanswered, frame_of

COLOUR = re.compile(r"(?:\x1b|\\x1b|\^\[)?\[(?:\d+;)*\d+m|\x1b\[[\d;?]*[A-Za-z]")
RANK = re.compile(
    r"[\[(](?:rank|default)[ :=]*(\d+)[\])/]|^ *(\d+): |\brank[ :=]*(\d+) *[|:\]]", re.IGNORECASE
)
DATED = re.compile(r"(\d{4})[-/](\d\d)[-/](\d\d)[ T_-](\d\d):(\d\d):(\d\d)(?:[.,](\d+))?")
# A time of day counts only in a line's prefix: further on it is a duration.
UNDATED = re.compile(r"^[^a-z]{0,24}?(?<![\d:])(\d\d):(\d\d):(\d\d)(?:[.,](\d+))?")
BAR = re.compile(
    r"(?:([^|]*?):)? *\d+%\|[^|]*\| *(\d+)/(\d+) \[[\d:]+<[^,\]]*, *([\d.]+|\?) ?(\w+/\w+)[^\]]*\]"
)
DICT = re.compile(r"\{ *['\"][^{}]*\}?")
DICT_ENTRY = re.compile(
    r"""['"]([^'"]+)['"] *: *(?:[\w.]+\()?(?:'([^']*)'|"([^"]*)"|([^,}) ]+))(?=\)? *[,}])"""
)
DURATION = r"(?:\d+ days?, )?\d+:\d\d(?::\d\d)?(?:\.\d+)?|(?:\d+(?:d|h|m|min) ?)+\d+(?:\.\d+)?s"
NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:[eE][-+]?\d+)?"
# A rate after a number is its unit, unless a value follows: then it is the next name.
UNIT = (
    r"[kKM]?(?: ?(?:[A-Za-z]+(?:/[A-Za-z]+)+|TFLOP[sS])\b(?! *[:=]| +[\d.]|[/_(]))"
    r"| ?(?:[mµu]?s|secs?|seconds|min|[KMG]i?B|%)(?![\w/]| *[:=])|[kKM]\b"
)
VALUE = re.compile(rf"(?<![\w.])(?:({DURATION})|(-?{NUMBER})(?: ?/ *\d+(?![\d.]))?({UNIT})?)(?![\w.]\w)")
SEPARATOR = re.compile(r".*(?:[|;\t\]]|,(?![^(]*\))|\s-\s|>>|\S\s\s+(?=\S)|[:=]\s*(?=\S))")
STEP_WORDS = re.compile(r"(?i)(?:^|\s)(global.step|steps?|iter(?:ation)?|it|update)(?:\(train\))?$")
NOT_TRAINING = re.compile(r"(?i)eval|\bval|test|sav|checkpoint|total|max|warm|num|accum|logging|\bper\b")
METHOD = re.compile(r"Fine-tuning method: (\w+)")  # LLaMA-Factory
FEW_TRAINED = re.compile(r"trainable%: *\d(?:\.\d+)?\b(?!\.)")  # PEFT
TEXT_COLUMNS = ("model", "gpu", "precision", names.METHOD)
MAX_NAMES = 2000
SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}

Fields = dict[str, float | str]


@dataclass
class Steps:
    """One run's numbers, in arrays since a log may have millions."""

    series: dict[str, tuple[array, array]] = field(default_factory=dict)  # the entries' places, and values
    names: dict[str, None] = field(default_factory=dict)  # all of them, in order
    stated: dict[str, Any] = field(default_factory=dict)  # columns
    assumed: dict[str, Any] = field(default_factory=dict)
    totals: dict[str, float] = field(default_factory=dict)  # the Trainer's closing summary
    bars: dict[int, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))  # by length and step
    beginning: list[Any] = field(default_factory=list)  # the first entries, which a longer log has too
    entries: int = 0
    counted: list[float] = field(default_factory=list)  # the first four steps
    epoch: float = 0
    out_of_memory: bool = False

    def frame(self) -> pl.DataFrame:
        def column(name: str, places: array, numbers: array) -> pl.Series:
            empty = pl.Series(name, dtype=pl.Float64).extend_constant(None, self.entries)
            return empty.scatter(pl.Series(places), pl.Series(numbers))

        return pl.DataFrame([column(name, *arrays) for name, arrays in self.series.items()])


class Log:
    """Collects entries, and starts another run where the steps start again."""

    def __init__(self, options: Options) -> None:
        self.options, self.runs = options, [Steps()]
        self.ranks: set[int] = set()
        self._speaker: int | None = None  # the rank whose steps are read
        self._wanted = {"throughput", "wps", *map(names.plain, options.mapping.values())}
        self._kept = lru_cache(MAX_NAMES)(self._column_of)

    def _column_of(self, name: str) -> str | None:
        if known := names.meaning(name):
            return known.column
        wanted = {names.plain(name), names.plain(_without_unit(name))} & self._wanted
        return "" if wanted or name == steady.TIMESTAMPS else None

    def add(self, fields: Mapping[str, float | str], rank: int | None = None) -> None:
        run = self.runs[-1]
        if totals := trainer_totals.among(fields, bool(run.totals)):
            run.totals = totals | run.totals  # its later printing is rounded
            return
        columns = {name: self._kept(name) for name in fields}
        numbers = {name: value for name, value in fields.items() if not isinstance(value, str)}
        counters = [
            numbers[n] for kind in (names.STEP, names.ITERATION) for n in numbers if columns[n] == kind
        ]
        has_loss = any("loss" in name.lower() and not NOT_TRAINING.search(name) for name in numbers)
        if not has_loss and any(re.match(r"(?i)(eval|val)", name) for name in numbers):
            return
        known = [column for column in columns.values() if column]
        # "steps: 100" by itself is a setting.
        is_counted = counters and not all(name.endswith("s") for name in numbers)
        if not (
            is_counted or has_loss or {*known} & {*names.ANY_FIGURE, names.CLOCK} or self._is_mapped(fields)
        ):
            self._state(run, fields, columns, is_step=False)
            return
        if rank is not None:
            self.ranks.add(rank)
            self._speaker = rank if self._speaker is None else self._speaker
            if rank != self._speaker:
                return

        epoch = next((numbers[name] for name in numbers if columns[name] == names.EPOCH), None)
        restarts = counters and len(run.counted) > 3 and counters[0] <= min(run.counted)
        if (run.totals and has_loss) or (restarts and (epoch is None or epoch <= run.epoch)):
            self.runs.append(run := Steps())
        self._state(run, fields, columns, is_step=True)
        if counters and len(run.counted) < 4 and counters[0] not in run.counted:
            run.counted.append(counters[0])
            run.epoch = (epoch or 0) if len(run.counted) == 1 else run.epoch
        if len(run.beginning) < 3:
            run.beginning.append(sorted(numbers.items()))
        if len(run.names) < MAX_NAMES:
            run.names |= dict.fromkeys(name for name in fields if name != steady.TIMESTAMPS)
        for name in (name for name in numbers if columns[name] is not None):
            if name not in run.series:
                run.series[name] = array("q"), array("d")
            run.series[name][0].append(run.entries)
            run.series[name][1].append(numbers[name])
        run.entries += 1

    def _is_mapped(self, fields: Iterable[str]) -> bool:
        return bool(self.options.mapping) and any(
            self._kept(n) is not None for n in fields if n != steady.TIMESTAMPS
        )

    def _state(
        self, run: Steps, fields: Mapping[str, Any], columns: Mapping[str, Any], is_step: bool
    ) -> None:
        for name, value in fields.items():
            column = columns[name]
            if column in run.stated:
                continue
            if isinstance(value, str) and column in TEXT_COLUMNS:
                with suppress(InputError):
                    run.stated[column] = values.setting(column, value)
            # A bare batch size is also printed for each evaluation.
            elif (
                column in steady.SETTINGS and not is_step and names.plain(name) not in ("batch_size", "batch")
            ):
                run.stated |= {column: int(value)} if not isinstance(value, str) and 1 <= value < 1e9 else {}

    def add_bar(self, label: str, done: int, length: int, rate: str, unit: str) -> None:
        if label and not re.search(r"(?i)train|epoch|loss|step", label):
            return
        if self.runs[-1].totals and not done:
            self.runs.append(Steps())
        if rate != "?" and float(rate) and (known := names.unit_in(unit, names.TIME)):
            time_ms = 1000 / float(rate) if known == names.STEPS_A_SECOND else 1000 * float(rate)
            self.runs[-1].bars[length].setdefault(done, time_ms)

    def result(self, kind: str) -> ParsedFile | None:
        """None if nothing in it was a step."""
        runs = [run for run in self.runs if run.entries or run.totals]
        if not runs:
            return None
        parsed = ParsedFile(kind, pl.DataFrame(), several_gpus=len(self.ranks) > 1 or any(self.ranks))
        records = [self._record(run, f"run {place}", parsed) for place, run in enumerate(runs, 1)]
        if not any(records):
            if parsed.questions:
                raise Unanswered(
                    f"it is {kind} whose times can be read in more than one way", parsed.questions
                )
            raise names.no_figure(list({name: None for run in runs for name in run.names}), kind)
        parsed.rows = frame_of(filter(None, records))
        if len(parsed.rows) > 1:
            parsed.notes.append(f"Its steps start again, so it is read as {len(parsed.rows)} runs.")
        parsed.notes[:] = dict.fromkeys(parsed.notes)
        return parsed

    def _record(self, run: Steps, where: str, parsed: ParsedFile) -> Record | None:
        spelt = {_without_unit(name): name for name in run.names}
        mapping = {left: spelt.get(source, source) for left, source in self.options.mapping.items()}
        found = names.meanings([*run.names, *run.totals], mapping, spelt)
        summary = steady.Summary(run.frame(), found)
        if names.TIME not in summary.columns and (bar := _training_bar(run)):
            from_bar = steady.Summary(pl.DataFrame({steady.BAR: bar}), {})
            summary.columns |= from_bar.columns
            summary.taken += from_bar.taken
        record = Record(
            where, run.stated | summary.columns, identity=run.beginning or sorted(run.totals.items())
        )
        record.assumed = {"phase": "step", **run.assumed}
        trainer_totals.complete(record, run.totals, summary)
        parsed.questions += summary.questions
        parsed.unscoped_name = summary.unscoped_name
        if not any(record.columns.get(column) for column in names.ANY_FIGURE):
            if not (run.out_of_memory or summary.only_warm_up()):
                return None
            status, cause = ("oom", "ran out of memory") if run.out_of_memory else ("error", "ends")
            record.columns |= {"status": status, "message": f"The log {cause} before a steady step."}
        elif run.out_of_memory:
            record.columns["message"] += " It ran out of memory later."
        parsed.notes += [f"Columns: {', '.join(summary.taken)}."] * bool(summary.taken)
        parsed.notes.append(record.columns["message"])
        if run.assumed.get(names.METHOD):
            parsed.notes.append("Few of its weights are trained, so it is taken for LoRA unless DoRA is set.")
        return record


def _training_bar(run: Steps) -> list[float]:
    """Evaluation has bars too, but shorter ones. A log without a loss is not known to be of training."""
    if not any("loss" in name.lower() for name in (*run.names, *run.totals)):
        return []
    bars = {length: list(bar.values()) for length, bar in run.bars.items() if len(bar) > 2}
    steps = trainer_totals.steps(run.totals)
    lengths = [length for length in bars if not steps or abs(length / steps - 1) < 0.1]
    return bars[max(lengths, key=lambda length: length * bars[length][-1])] if lengths else []


def read(lines: Iterable[str], options: Options) -> ParsedFile | None:
    """None for a text without steps."""
    log, day, before, latest = Log(options), 0, Fields(), 0.0
    for line in lines:
        is_whole, run = line.endswith("\n"), log.runs[-1]
        line = COLOUR.sub("", line) if "[" in line else line
        if "out of memory" in line:
            run.out_of_memory = True
        elif named := "method: " in line and METHOD.search(line):
            run.stated[names.METHOD] = named[1]
        elif "trainable%" in line and FEW_TRAINED.search(line):
            run.assumed[names.METHOD] = "lora"
        if "%|" in line:
            for label, done, length, rate, unit in BAR.findall(line):
                log.add_bar(label.strip(), int(done), int(length), rate, unit)
            line = BAR.sub(" ", line)
        rank = (
            next((int(text) for text in found.groups() if text), None)
            if (found := RANK.search(line))
            else None
        )
        moment, rest = _moment(line)
        if moment is not None and moment < 86400:  # midnight
            day += moment + day * 86400 < latest - 43200
            latest = moment = moment + day * 86400
        for fields in _entries(line, RANK.sub(" ", rest, 1) if rank is not None else rest):
            if not is_whole and "}" not in line and _is_cut(fields, before):
                continue
            before = fields if len(fields) > 1 else before
            own_rank = fields.get("rank", fields.get("global_rank", rank))
            stamp = {} if moment is None else {steady.TIMESTAMPS: moment}
            log.add(fields | stamp, int(own_rank) if isinstance(own_rank, int | float) else None)
    is_log = any(run.totals or len(run.names) > 1 for run in log.runs)
    return log.result("the Trainer's output" if log.runs[0].totals else "a step log") if is_log else None


def _is_cut(last: Fields, before: Fields) -> bool:
    """A last line without its newline may end in half a number."""
    name = next(reversed(last))
    value, earlier = last[name], before.get(name)
    is_shorter = isinstance(value, float) and isinstance(earlier, float) and value < earlier / 5
    return next(iter(last)) == next(iter(before), None) and (is_shorter or not before.keys() <= last.keys())


def _moment(line: str) -> tuple[float | None, str]:
    """In seconds, and the line without it."""
    with suppress(ValueError):
        if found := DATED.search(line):
            moment = datetime(*map(int, found.groups()[:6])) - datetime(1970, 1, 1)  # type: ignore[arg-type]
            return moment.total_seconds() + float(f"0.{found[7] or 0}"), line.replace(found[0], "|", 1)
    if found := UNDATED.match(line):
        return _seconds(":".join(found.groups()[:3])) + float(f"0.{found[4] or 0}"), line[found.end() :]
    return None, line


def _entries(line: str, without_prefix: str) -> Iterator[Fields]:
    if "{" not in line or not (dicts := list(DICT.finditer(line))):
        yield from filter(None, [_pairs(without_prefix)])
        return
    leading = _pairs(without_prefix.partition("{")[0])  # as in "step 10: {...}"
    with suppress(ValueError, RecursionError):
        yield from filter(None, [leading | fields_of(json.loads(line[line.index("{") :]))])
        return
    for found in (found for found in dicts if found[0].endswith("}")):
        entries = {name: "".join(texts) for name, *texts in DICT_ENTRY.findall(found[0])}
        yield from filter(None, [leading | fields_of(entries)])


def fields_of(entry: Mapping[str, Any], section: str = "") -> Fields:
    """A dict's numbers, each under its name and unit. Nested names are joined as W&B joins them."""
    fields: Fields = {}
    for key, value in entry.items():
        name = section + key
        if isinstance(value, Mapping):
            fields |= fields_of(value, f"{name}/")
        elif isinstance(value, int | float) and not isinstance(value, bool):
            fields[name] = float(value) if abs(value) < 1e300 else float("nan")
        elif isinstance(value, str):
            if found := VALUE.fullmatch(value.strip()):
                fields |= [_field(name, found)]
            elif DATED.match(value):
                fields[steady.TIMESTAMPS] = _moment(value)[0] or 0.0
            else:
                fields[name] = value
    return fields


def _pairs(text: str) -> Fields:
    fields: Fields = {}
    end = 0
    for found in VALUE.finditer(text):
        label, end = text[end : found.start()], found.end()
        # "iter time: 5 ms (10 ms)" is a remark on the value before, and "[10/100]" counts steps.
        name = _name(label[-80:]) or ("step" if label.rstrip().endswith("[") and "/" in found[0] else "")
        if name or (found[3] and found[3] != "%" and "(" not in label):
            fields.setdefault(*_field(name, found))
    return fields


@lru_cache(maxsize=2**14)
def _name(label: str) -> str:
    name = SEPARATOR.sub("", label.rstrip(" \t:=[(~"), count=1).strip(" :=)" if "(" not in label else " :=")
    counter = STEP_WORDS.search(name)
    return counter[1] if counter and not NOT_TRAINING.search(name) else name


def _field(name: str, found: re.Match[str]) -> tuple[str, float]:
    if found[1]:
        return _with_unit(name, "s"), _seconds(found[1])
    number, unit = float(found[2].replace(",", "")), (found[3] or "").strip()
    if scaled := re.match(r"([kKM])(?: |$)(.*)", unit):
        is_setting = (
            known := names.meaning(name)
        ) and known.column in steady.SETTINGS  # 1.02K is no batch size
        number, unit = 0 if is_setting else number * (1e6 if scaled[1] == "M" else 1e3), scaled[2]
    return _with_unit(name, unit), number


@lru_cache(maxsize=2**14)
def _with_unit(name: str, unit: str) -> str:
    """Unless the name says it already."""
    own, joined = names.meaning(name), f"{name} [{unit}]".strip()
    return name if unit in ("", "%") or (own and (own.unit or not names.meaning(joined))) else joined


def _without_unit(name: str) -> str:
    return re.sub(r" \[[^\]]*\]$", "", name)


def _seconds(text: str) -> float:
    """Of 1 day, 2:03:04 or 2h 3m 4s."""
    named = sum(float(number) * SECONDS[unit] for number, unit in re.findall(r"([\d.]+) ?([dhms])", text))
    clock = text.rpartition(" ")[2].split(":") if ":" in text else []
    return named + sum(float(part) * 60**place for place, part in enumerate(reversed(clock)))
