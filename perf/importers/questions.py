"""What is asked of the user when a name leaves its meaning open. Each answer is a --map."""

import re
from collections.abc import Mapping, Sequence

from perf.importers import names
from perf.importers.parsed import NoFigure, Options, Question

RATE_LIKE = re.compile(r"(?i)per_?s|tflop|throughput|speed|/s")
TIME_LIKE = re.compile(r"(?i)time|latency|duration|elapsed")
OF_A_WHOLE_RUN = re.compile(r"(?i)total|train|run|epoch|wall|remaining|\b(min|minutes|h|hrs|hours)\b")
FIGURES = {
    "time_s": "a step's time in seconds",
    "time_ms": "a step's time in milliseconds",
    names.TOKENS: "tokens/s per GPU",
    names.JOB_TOKENS: "tokens/s of the whole job",
    "samples_per_s": "samples/s of the whole job",
    names.TFLOPS: "TFLOP/s per GPU",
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


def no_figure(logged: Sequence[str], kind: str) -> NoFigure:
    """`kind` says what the file is. A name is offered only as what the file leaves possible."""
    found, counts_steps = names.meanings(logged, {}), {"steps", "epochs"} & set(map(names.plain, logged))
    rates = list(filter(RATE_LIKE.search, logged))
    times = [name for name in logged if TIME_LIKE.search(name) and name not in rates]
    totals = [name for name in times if counts_steps or OF_A_WHOLE_RUN.search(name.replace("_", " "))]
    likely = [*rates, *(name for name in times if name not in totals)]
    cause = f"it is {kind}, and nothing in it is known to be a step's time or a throughput. It has "
    cause += names.listed(list(dict.fromkeys([*likely, *logged]))) or "no values"
    if totals and not likely:
        advice = "Divide it by their number, in a column named step_time_s"
        return NoFigure(f"{cause}. {names.listed(totals)} is the time of many steps", advice=advice)
    offered = likely or [name for name in logged[:30] if name not in found]
    answers = {f"{name} is {FIGURES[c]}": Options(mapping={c: name}) for name in offered for c in FIGURES}
    advice = f"If one of these is, give --map COLUMN=NAME, where COLUMN is one of {', '.join(FIGURES)}"
    return NoFigure(cause, [Question("Which is its time or its rate?", answers)] if answers else [], advice)
