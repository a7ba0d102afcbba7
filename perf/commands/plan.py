"""`dorabench plan`."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from perf.commands.estimate import follow_in_view
from perf.commands.options import ConfigOption, FormatOption, with_configs, with_flags
from perf.errors import InputError
from perf.estimate import alternatives, answer, question
from perf.estimate.record import Job
from perf.formats import Format, print_rows, warn_of_skipped

if TYPE_CHECKING:
    from perf.store.database import Store

SAID_IN_WORDS = ("kind", "notes", "memory_error", "time_error", "time_basis")


@with_flags(question.PLAN_SETTINGS)
def plan(config: ConfigOption = None, form: FormatOption = Format.table, **flags: Any) -> None:
    """Estimate whether a workload fits, how long it takes and what it costs."""
    from perf.store.database import Store
    from perf.store.evidence import StoredEvidence

    asked = question.ask(with_configs(flags, config))
    store = Store()
    warn_of_skipped(store.problems)
    evidence = StoredEvidence(store.at(None))
    notes = _dry_run(alternatives.missing_dry_runs(asked, evidence), asked, store)
    result = answer.answer(asked, evidence)
    result["notes"] += notes
    methods = alternatives.side_by_side(asked, evidence)
    gpus = [found[0].gpu for found in alternatives.on_each_gpu(asked, evidence)]

    if form is Format.json:
        print(json.dumps(result | {"side_by_side": list(map(asdict, methods)), "fits_on": gpus}, indent=2))
    elif form is Format.csv:
        print_rows(list(result), [result], form)
    else:
        print(answer.sentence(asked, result), end="\n\n")
        if methods:
            rows = [_brief(method) for method in methods]
            print_rows(list(rows[0]), rows, form)
            print("", alternatives.sentence(asked, methods), sep="\n")
            print(f"Fused, it fits on {', '.join(gpus) or 'no GPU of the catalog'}.", end="\n\n")
        known = {
            name: value for name, value in result.items() if value is not None and name not in SAID_IN_WORDS
        }
        print_rows(["name", "value"], [{"name": name, "value": value} for name, value in known.items()], form)
        print("", *result["notes"], sep="\n")


def _dry_run(missing: Sequence[Job], asked: question.Question, store: "Store") -> list[str]:
    """Only when a time is asked for, so that a question about memory is answered at once."""
    if not missing or asked.mfu:
        return []
    if not asked.tokens:
        return ["With --tokens, a dry run of about half a minute gives this job's own time."]
    if not find_spec("torch"):
        return ["A dry run would give this job's own time, but PyTorch is not installed."]
    print("Following this job in a dry run, which is kept for the next time.", file=sys.stderr)
    try:
        follow_in_view(missing, [asked.gpu.name], store)
    except InputError as error:
        return [f"No dry run could be made. {error}"]
    return []


def _brief(method: alternatives.Alternative) -> dict[str, Any]:
    row = {name: getattr(method, name) for name in ("implementation", "peak_mib", "step_ms", "hours", "cost")}
    return row | {"fits": "yes" if method.fits else "no", "time_is": method.time_source}
