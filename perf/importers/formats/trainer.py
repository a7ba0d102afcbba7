"""The JSON of transformers' Trainer: trainer_state.json, all_results.json and train_results.json."""

from collections.abc import Mapping
from typing import Any

from perf.importers.formats import step_log, trainer_totals
from perf.importers.parsed import NoFigure, Options, ParsedFile


def recognises(document: Mapping[str, Any]) -> bool:
    return isinstance(document.get("log_history"), list) or any(
        key in document for key in trainer_totals.RATES
    )


def read(document: Mapping[str, Any], options: Options) -> ParsedFile:
    log, is_state = step_log.Log(options), "log_history" in document
    kind = "the Trainer's state" if is_state else "the Trainer's results"
    batch, tokens = document.get("train_batch_size"), document.get("num_input_tokens_seen")
    entries = [entry for entry in document.get("log_history", [document]) if isinstance(entry, Mapping)]
    # A run that was continued has the summary of each part in its history.
    closing = [entry for entry in entries if any(key in entry for key in trainer_totals.RATES)]
    for entry in entries:
        if not any(entry is summary for summary in closing):
            log.add(step_log.fields_of(entry))
    for entry in closing[-1:]:
        log.add(step_log.fields_of({"num_input_tokens_seen": tokens, **entry}))
    if isinstance(batch, int) and batch > 0:
        log.runs[-1].stated["batch"] = batch
    try:
        if parsed := log.result(kind):
            return parsed
    except NoFigure:
        if options.mapping or closing:
            raise
    logged = ", ".join(log.runs[0].names) or "nothing"
    raise NoFigure(
        f"it is {kind} from before training ended, as in a checkpoint, and has no time: it logs "
        f"{logged}. Give the run's console output, or the state that trainer.save_state() writes at the end",
        advice="With include_num_input_tokens_seen=True, the Trainer logs a clock at every entry",
    )
