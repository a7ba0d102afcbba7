"""A log's lines as entries: JSON lines, printed dicts, or runs of `name: value` and `name value`."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any

from perf.importers import names, steady
from perf.importers.formats.entries import NOT_TRAINING, RANK, Fields, Log
from perf.importers.parsed import TRAINABLE, Options, ParsedFile

COLOUR = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
# As a log keeps it when the escape character is lost or spelt out.
BROKEN_COLOUR = re.compile(r"(?:\\x1b|\^\[)?\[(?:\d+;){0,9}\d{1,3}m")
BAR = re.compile(r"%\|[^|]*\| *(\d+)/(\d+) \[([\d:]+)<[^,\]]*, *(?:(\d+\.\d+)|\?) ?(\w+)/(\w+)[^\]]*\]")
TRAINING_BAR = re.compile(r"(?i)train|epoch|loss|step|^(\W|\d|rank|default)*$")
STEP_UNITS = {"it", "step", "steps", "batch", "batches"}
RANK_PREFIX = re.compile(r"(?i)[\[(](?:rank|default)[ :=]*(\d+)[\])/]|^ *(\d+): |\brank[ :=]*(\d+) *[|:\]]")
DATED = re.compile(r"\d{4}[-/]\d\d[-/]\d\d[ T_-]\d\d:\d\d:\d\d(?:[.,]\d+)?")
# A time of day counts only in a line's prefix: further on it is a duration.
UNDATED = re.compile(r"[^a-z]{0,24}?(?<![\d:])(\d\d:\d\d:\d\d(?:[.,]\d+)?)")
DURATION = r"(?:\d+ days?, )?\d+:\d\d(?::\d\d)?(?:\.\d+)?|(?:\d+(?:d|h|m|min) ?){1,3}\d+(?:\.\d+)?s"
NUMBER = r"-?(?:\d{1,3}(?:,\d{3}){1,5}(?!\d)|\d{1,30})(?:\.\d+)?(?:[eE][-+]?\d+)?"
# A rate after a number is its unit, unless a value follows: then it is the next name.
UNIT = (
    r"[kKM]?(?: ?(?:[A-Za-z]+(?:/[A-Za-z]+)+|TFLOP[sS])\b(?! *[:=]| +[\d.]|[/_(]))"
    r"| ?(?:[mµu]?s|secs?|seconds|min|[KMG]i?B|%)(?![\w/]| *[:=])|[kKM]\b"
)
VALUE = re.compile(rf"(?<![\w.])(?:({DURATION})|({NUMBER})(?: ?/ *\d+(?![\d.]))?({UNIT})?)(?![\w.]\w)")
SEPARATOR = re.compile(r".*(?:[|;\t\]{]|,(?![^(]*\))|\s-\s|>>|\S\s\s+(?=\S)|[:=]\s*(?=\S))")
STEP_WORDS = re.compile(r"(?i)(?:^|\s)(global.step|steps?|iter(?:ation)?|it|update)(?:\(train\))?$")
PYTHONS_OWN = re.compile(r": (?:nan|-?inf|None|True|False)\b")
METHOD = re.compile(r"Fine-tuning method: (\w+)")  # LLaMA-Factory
FEW_TRAINED = re.compile(r"trainable%: *(\d(?:\.\d+)?)\b(?!\.)")  # PEFT, of any method
SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
ZEROED, MAX_SHAPES = bytes.maketrans(b"123456789", b"000000000"), 2**14
DECODER = json.JSONDecoder()


def read(lines: Iterable[str], options: Options) -> ParsedFile | None:
    """None for a text without steps."""
    log, pairs, before = Log(options), _Pairs(), Fields()
    for line in lines:
        if "out of memory" in line:
            log.run.failure = "oom"
        elif "method: " in line and (named := METHOD.search(line)):
            log.run.stated[names.METHOD] = named[1]
        elif "trainable%" in line and (share := FEW_TRAINED.search(line)):
            log.run.stated[TRAINABLE] = share[1]
        text = COLOUR.sub("", line)
        text = BROKEN_COLOUR.sub("", text) if "[0m" in text or "[39m" in text else text
        while "%|" in text and (bar := BAR.search(text)):
            done, length, elapsed, rate, *units = bar.groups("0")
            if float(rate) and TRAINING_BAR.search(text[: bar.start()]) and STEP_UNITS.intersection(units):
                time_ms = 1000 * float(rate) if units[0] == "s" else 1000 / float(rate)
                log.add_bar(int(done), int(length), _number(elapsed), time_ms)
            text = text[bar.end() :]
        prefix, entry = _split_off_dict(text)
        fields = pairs.read(prefix)
        if entry:
            log.add_settings(entry)
            fields |= fields_of(entry)
        if fields and (line.endswith("\n") or entry or not _is_cut(fields, before)):
            log.add(before := fields)
    return log.result("a step log")


def _is_cut(last: Fields, before: Fields) -> bool:
    """A last line without its newline may lack values, or end in half a number."""
    first, final = next(iter(last)), next(reversed(last))
    is_shorter = not before.keys() <= last.keys() or last[final] < before.get(final, 0) / 5
    return first == next(iter(before), None) and is_shorter


def _split_off_dict(text: str) -> tuple[str, dict[str, Any]]:
    """One that is not valid, as with tensor(1.5) in it, stays in the text, where its pairs are found."""
    prefix, brace, rest = text.partition("{")
    if not brace:
        return text, {}
    if rest.startswith("'"):
        rest = PYTHONS_OWN.sub(": null", rest).replace("'", '"')
    try:
        return prefix, DECODER.raw_decode(brace + rest)[0]
    except (ValueError, RecursionError):
        return re.sub(r"['\"]|(?<=: )[\w.]+\(", "", text), {}


def fields_of(entry: Mapping[str, Any], section: str = "") -> Fields:
    """A dict's numbers, each under its name and unit. Nested names are joined as W&B joins them."""
    fields = Fields()
    for key, value in entry.items():
        if type(value) is float or (type(value) is int and abs(value) < 1e300):
            fields[section + key] = float(value)
        elif type(value) is dict:
            fields |= fields_of(value, f"{section}{key}/")
        elif type(value) is str and value.replace(".", "", 1).isdecimal():
            fields[section + key] = float(value)
        elif type(value) is str and (found := VALUE.fullmatch(value.strip())):
            name, factor = _named(section + key, "s" if found[1] else found[3])
            fields[name] = factor * _number(found[1] or found[2])
        elif type(value) is str and (found := DATED.match(value)):
            fields[names.TIMESTAMPS] = _number(found[0])
    return fields


class _Pairs:
    """Lines that differ only in their digits hold the same names in the same places, which are found once."""

    def __init__(self) -> None:
        self._places: dict[bytes, list[tuple[str, float, slice]]] = {}

    def read(self, text: str) -> Fields:
        shape = text.encode().translate(ZEROED)
        if shape not in self._places:
            if len(self._places) > MAX_SHAPES:
                self._places.clear()
            # Of two values with one name, the first counts.
            found = list(_find_pairs(text))
            firsts = {name: place for name, _, place in reversed(found)}
            self._places[shape] = [pair for pair in found if firsts[pair[0]] == pair[2]]
        return {name: factor * _number(text[place]) for name, factor, place in self._places[shape]}


def _find_pairs(text: str) -> Iterator[tuple[str, float, slice]]:
    """Each value's name, its factor and its place."""
    prefixes = {RANK: RANK_PREFIX.search(text), names.TIMESTAMPS: DATED.search(text) or UNDATED.match(text)}
    for name, prefix in prefixes.items():
        if prefix:
            yield name, 1, slice(*prefix.span(prefix.lastindex or 0))
            text = text[: prefix.start()] + "|" * len(prefix[0]) + text[prefix.end() :]
    end = 0
    for found in VALUE.finditer(text):
        label, end = text[end : found.start()][-80:], found.end()
        # "iter time: 5 ms (10 ms)" is a remark on the value before, and "[10/100]" counts steps.
        name = _name(label) or ("step" if label.rstrip().endswith("[") and "/" in found[0] else "")
        if name or (found[3] and found[3] != "%" and "(" not in label):
            yield *_named(name, "s" if found[1] else found[3]), slice(*found.span(1 if found[1] else 2))


@lru_cache(maxsize=MAX_SHAPES)
def _name(label: str) -> str:
    name = SEPARATOR.sub("", label.rstrip(" \t:=[(~"), count=1).strip(" :=)" if "(" not in label else " :=")
    counter = STEP_WORDS.search(name)
    return counter[1] if counter and not NOT_TRAINING.search(name) else name


@lru_cache(maxsize=MAX_SHAPES)
def _named(name: str, suffix: str | None) -> tuple[str, float]:
    """The name with the value's unit, unless it says that already, and the factor of a k or an M."""
    own, unit, factor = names.meaning(name), (suffix or "").strip(), 1.0
    if scaled := re.match(r"([kKM])(?: |$)(.*)", unit):
        is_setting = own and own.column in steady.SETTINGS  # 1.02K is no batch size
        unit, factor = scaled[2], 0 if is_setting else 1e6 if scaled[1] == "M" else 1e3
    joined = f"{name} [{unit}]".strip()
    return name if unit in ("", "%") or (own and (own.unit or not names.meaning(joined))) else joined, factor


def _number(text: str) -> float:
    """Of 1,024.5, or the seconds of a date, of 1 day, 2:03:04 and of 2h 3m 4s."""
    if ":" not in text and text[-1] != "s":
        return float(text.replace(",", ""))
    if text[4:5] in ("-", "/"):
        try:
            return datetime.fromisoformat(text.replace("/", "-") + "Z").timestamp()
        except ValueError:
            return 0
    if ":" not in text:
        return sum(float(count) * SECONDS[unit] for count, unit in re.findall(r"([\d.]+) ?([dhms])", text))
    *days, clock = text.split(" ")
    seconds = 0.0
    for part in clock.replace(",", ".").split(":"):
        seconds = 60 * seconds + float(part or 0)
    return seconds + SECONDS["d"] * int(days[0]) if days else seconds
