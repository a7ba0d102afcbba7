"""The JSON of transformers' Trainer: trainer_state.json, all_results.json and train_results.json."""

from collections.abc import Mapping
from typing import Any

from perf.importers.formats import step_log, trainer_totals
from perf.importers.formats.entries import Log
from perf.importers.parsed import NoFigure, Options, ParsedFile


def recognises(document: Mapping[str, Any]) -> bool:
    return isinstance(document.get("log_history"), list) or trainer_totals.is_closing(document)


def read(document: Mapping[str, Any], options: Options) -> ParsedFile:
    log, kind = Log(options), "the Trainer's state" if "log_history" in document else "the Trainer's results"
    history = [step_log.fields_of(e) for e in document.get("log_history", [document]) if isinstance(e, dict)]
    own = step_log.fields_of(document)
    log.run.stated["batch"] = int(own["train_batch_size"]) if own.get("train_batch_size", 0) >= 1 else None
    # A run that was continued has the summary of each part in its history.
    closing = [entry for entry in history if trainer_totals.is_closing(entry)]
    for entry in history:
        if not trainer_totals.is_closing(entry):
            log.add(entry)
    if closing:
        log.add({trainer_totals.TOKENS_SEEN: own.get(trainer_totals.TOKENS_SEEN, 0), **closing[-1]})
    try:
        if parsed := log.result(kind):
            return parsed
    except NoFigure:
        if options.mapping or closing:
            raise
    raise NoFigure(
        f"it is {kind} from before training ended, as in a checkpoint, and holds no time. The line "
        "trainer.save_state() after trainer.train() would have recorded it",
        advice="If you kept the run's console output, put it in the run's folder as train.log",
    )
