"""`dorabench plan`."""

import json
from typing import Any

from perf.commands.options import ConfigOption, FormatOption, with_configs, with_flags
from perf.estimate import answer, question
from perf.formats import Format, print_rows, warn_of_skipped


@with_flags(question.PLAN_SETTINGS)
def plan(config: ConfigOption = None, form: FormatOption = Format.table, **flags: Any) -> None:
    """Estimate whether a workload fits, how long it takes and what it costs."""
    from perf.store.database import Store
    from perf.store.evidence import StoredEvidence

    asked = question.ask(with_configs(flags, config))
    store = Store()
    warn_of_skipped(store.problems)
    result = answer.answer(asked, StoredEvidence(store.at(None)))
    if form is Format.json:
        print(json.dumps(result, indent=2))
    elif form is Format.csv:
        print_rows(list(result), [result], form)
    else:
        print(answer.sentence(asked, result), end="\n\n")
        said_in_words = ("kind", "notes", "memory_error", "time_error", "time_basis")
        known = {
            name: value for name, value in result.items() if value is not None and name not in said_in_words
        }
        print_rows(["name", "value"], [{"name": name, "value": value} for name, value in known.items()], form)
        print("", *result["notes"], sep="\n")
