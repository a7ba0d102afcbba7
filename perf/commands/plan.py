"""`dorabench plan`."""

import json
import math
import sys
from collections.abc import Sequence
from typing import Annotated, Any

from typer import Option

from perf.commands.options import ConfigOption, FormatOption, with_flags
from perf.estimate import question, search, wording
from perf.estimate.answer import Answer
from perf.estimate.search import ESTIMATED, Row, Way
from perf.formats import Format, print_rows, printable, warn_of_skipped
from perf.workload import configs
from perf.workload.settings import settings_labels

LISTS = ("notes", "side_by_side", "fits_on", "ways", "changes")
# On the one GPU that was asked for, other settings are worth showing from this share of the time.
WORTH_CHANGING = 0.97


@with_flags(question.PLAN_SETTINGS)
def plan(
    config: ConfigOption = None,
    detail: Annotated[
        bool, Option("--detail", help="Also print every figure, and how a config was read.")
    ] = False,
    form: FormatOption = Format.table,
    **flags: Any,
) -> None:
    """Estimate whether a job fits, how long it takes and what it costs, and choose how to run it."""
    from perf.store import measurements
    from perf.store.database import Store

    reading = configs.apply(configs.load(config), flags, for_plan=True) if config else None
    asked = (
        question.ask(reading.flags, reading.model_config, tool=reading.tool)
        if reading
        else question.ask(flags)
    )
    store = Store()
    warn_of_skipped(store.problems)
    found = measurements.planned(store.at(None), asked)
    if reading:
        print(printable(str(reading) if detail else reading.in_brief()), end="\n\n", file=sys.stderr)
    if form is Format.json:
        print(json.dumps(found.fields(), indent=2))
    elif form is Format.csv:
        print_rows(list(fields := found.fields()), [fields], form)
    else:
        _print_answer(found, form)
        if detail:
            known = {name: value for name, value in found.fields().items() if value is not None}
            rows = [{"name": name, "value": value} for name, value in known.items() if name not in LISTS]
            _print_table(f"It fits on {', '.join(known['fits_on']) or 'no GPU of the catalog'}.", rows, form)


def _print_answer(found: Answer, form: Format) -> None:
    work, own, chose = found.question.job.workload, found.own, found.chose
    print(printable(found.verdict))
    if found.choice:
        print(found.choice)
    if found.taken:
        print(f"That is with these changes: {'; '.join(found.taken.lines)}.")
    settings = ", ".join(settings_labels(vars(work)))
    _print_table(
        settings, [{"implementation": row.implementation} | _figures(row) for row in found.rows], form
    )
    if found.summary:
        print("", *found.summary, sep="\n")

    def is_better(row: Row) -> bool:
        usual = search.row_of(found.timed, found.question).tokens_per_s_per_gpu or math.inf
        return not own.fits or WORTH_CHANGING * (row.tokens_per_s_per_gpu or 0) > usual

    order = "cheapest" if found.question.prices else "fastest"
    ways = found.ways if chose else [way for way in found.ways if is_better(way.row)][:2]
    _print_ways(f"The {order} ways that fit, with {own.implementation}:", ways, form)
    if chose or not all(row.fits for row in found.rows):
        offers = [way for way in found.changes if way.row.fits]
        _print_ways("Changes to the job that save memory:", offers, form)
    print("", *map(printable, found.assumptions), sep="\n")


def _print_ways(title: str, ways: Sequence[Way], form: Format) -> None:
    rows = [
        {"gpu": way.row.gpu} | _figures(way.row) | {"change": "; ".join(way.lines) or "nothing"}
        for way in ways
    ]
    _print_table(title, rows, form)


def _print_table(title: str, rows: Sequence[dict[str, Any]], form: Format) -> None:
    if rows:
        print(f"\n{title}", end="\n\n" if form is Format.markdown else "\n")
        print_rows([name for name in rows[0] if any(row[name] for row in rows)], rows, form)


def _figures(row: Row) -> dict[str, str]:
    is_estimate = row.time_source == ESTIMATED
    return {
        "peak GiB": f"{row.peak_mib / 1024:,.1f}",
        "needs GiB": f"{row.needed_mib / 1024:,.1f}",
        "fits": "yes" if row.fits else "no",
        "step": wording.step_time(row.step_ms, row.step_range_ms) if row.step_ms else "",
        "hours": "" if row.hours is None else f"{row.hours:,.1f}",
        "cost": "" if row.cost is None else f"{row.cost:,.2f}",
        "time is": "" if is_estimate else row.time_source or "",
        "estimate": "" if is_estimate or not row.estimated_ms else wording.duration(row.estimated_ms / 1000),
    }
