"""What is asked of the user when a name leaves its meaning open. Each answer is a --map."""

import re
from collections.abc import Mapping, Sequence

from perf.importers import names
from perf.importers.parsed import NoFigure, Options, Question

MEMORY_LIKE = re.compile(r"(?i)mem|(?<![a-z])(v?ram|hbm|[GM]i?B)(?![a-z/])")
OF_A_WHOLE_RUN = re.compile(r"(?i)total|train|run|epoch|wall|remaining|\b(min|minutes|h|hrs|hours)\b")
TIMES = {"time_s": "a step's time in seconds", "time_ms": "a step's time in milliseconds"}
TOKEN_RATES = {names.TOKENS: "tokens/s per GPU", names.JOB_TOKENS: "tokens/s of the whole job"}
SAMPLE_RATES = {"samples_per_s": "samples/s of the whole job"}
TFLOPS = {names.TFLOPS: "TFLOP/s per GPU"}
PER_SECOND = r"[\W_]*(per[\W_]*|/ ?)s(ec|(?![a-z]))"
# What a name leaves possible. The first pattern that it has decides.
READINGS = {
    "tflop": TFLOPS,
    f"tok(ens?)?{PER_SECOND}|tps|tgs": TOKEN_RATES,
    f"(samples?|examples?|seq(uence)?s?){PER_SECOND}": SAMPLE_RATES,
    f"(steps?|it(er)?s?){PER_SECOND}": {"steps_per_s": "steps/s"},
    "time|latency|duration|elapsed|s/(it|step)": TIMES,
    "throughput|speed": TOKEN_RATES | SAMPLE_RATES | TFLOPS,
}
UNITS = {
    names.TIME: {"seconds": "time_s", "milliseconds": "time_ms"},
    names.CLOCK: {"seconds": "clock_s", "milliseconds": "clock_ms"},
    names.MEMORY: {"GiB": "peak_gib", "MiB": "peak_mib", "bytes": "peak_bytes"},
}


def about(name: str, text: str, columns: Mapping[str, str]) -> Question:
    """`columns` has a left side of --map for each answer's label."""
    return Question(text, {label: Options(mapping={column: name}) for label, column in columns.items()})


def unit(name: str, column: str) -> Question:
    if column in UNITS:
        return about(name, f"What is the unit of {name!r}?", UNITS[column])
    return about(
        name, f"Which time is {name!r}?", {"a step's": "time_s", "since the line before": "interval_s"}
    )


def _readings(name: str) -> dict[str, str]:
    return next((columns for form, columns in READINGS.items() if re.search(form, name, re.IGNORECASE)), {})


def figure(text: str, offered: Sequence[str]) -> Question:
    possible = ((name, *reading) for name in offered for reading in _readings(name).items())
    return Question(text, {f"{name} is {said}": Options(mapping={c: name}) for name, c, said in possible})


def unread_memory(texts: Mapping[str, str], found: Mapping[str, names.Meaning]) -> list[Question]:
    """`texts` has each name of a file together with the unit of its values."""
    unread = [name for name, text in texts.items() if name not in found and MEMORY_LIKE.search(text)]
    asked = []
    for name in () if names.best(found, names.MEMORY) else unread[:3]:
        answers = {"yes": "peak_mib"} if names.unit_in(texts[name], names.MEMORY) else UNITS[names.MEMORY]
        asked.append(about(name, f"{name!r} is not read. Is it the peak memory of one GPU?", answers))
    return asked


def no_figure(logged: Sequence[str], kind: str) -> NoFigure:
    """`kind` says what the file is."""
    counts_steps = {"steps", "epochs"} & set(map(names.plain, logged))
    times = [name for name in logged if _readings(name) == TIMES]
    totals = [name for name in times if counts_steps or OF_A_WHOLE_RUN.search(name.replace("_", " "))]
    likely = [name for name in logged if _readings(name) and name not in totals]
    cause = f"it is {kind}, and nothing in it is known to be a step's time or a throughput. It has "
    cause += names.listed(list(dict.fromkeys([*likely, *logged]))) or "no values"
    if totals and not likely:
        advice = "Divide it by their number, in a column named step_time_s"
        return NoFigure(f"{cause}. {names.listed(totals)} is the time of many steps", advice=advice)
    columns = ", ".join(TIMES | TOKEN_RATES | SAMPLE_RATES | TFLOPS)
    advice = f"If one of these is, give --map COLUMN=NAME, where COLUMN is one of {columns}"
    return NoFigure(cause, [figure("Which is its time or its rate?", likely[:30])] if likely else [], advice)
