"""TensorBoard's event files, through its own library."""

import json
import shutil
import tempfile
from contextlib import suppress
from itertools import groupby
from typing import Any, BinaryIO

from perf.errors import InputError
from perf.importers import names, steady
from perf.importers.formats import step_log, trainer_totals
from perf.importers.parsed import NoFigure, Options, ParsedFile

KIND = "a TensorBoard event file"
# The Trainer logs its arguments as text. These are read as settings.
ARGUMENTS = {"per_device_train_batch_size": "batch", "gradient_accumulation_steps": "grad_accum"}


def recognises(start: bytes) -> bool:
    return b"brain.Event:" in start[:64]


def read(file: BinaryIO, options: Options) -> ParsedFile:
    try:
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError as error:
        raise InputError(f"it is {KIND}. To read those, pip install 'dorabench[tensorboard]'") from error

    log = step_log.Log(options)
    with tempfile.NamedTemporaryFile() as copy:  # the library opens files by name, and an upload has none
        shutil.copyfileobj(file, copy)
        copy.flush()
        for step, events in groupby(EventFileLoader(copy.name).Load(), lambda event: event.step):
            fields: step_log.Fields = {}
            for event in events:
                for value in event.summary.value:
                    number = make_ndarray(value.tensor)
                    if value.tag == "args/text_summary":
                        _state_arguments(log.runs[-1], number.item().decode(errors="replace"))
                    elif (
                        number.size == 1
                        and number.dtype.kind in "fiu"
                        and not value.tag.endswith(" vs samples")
                    ):
                        # As it was before it became a 32-bit float.
                        fields[value.tag] = float(f"{number.item():.7g}")
                        fields.setdefault(steady.TIMESTAMPS, event.wall_time)
            _add(log, step, fields)
    if parsed := log.result(KIND):
        return parsed
    raise NoFigure(f"it is {KIND} without any scalar", advice="Give the run's log instead")


def _add(log: step_log.Log, step: int, fields: step_log.Fields) -> None:
    """The Trainer's summary, and evaluation, share their step with an entry of training."""
    fields = {name: value for name, value in fields.items() if not name.startswith(("eval", "val"))}
    if fields.keys() - {steady.TIMESTAMPS}:
        closing = [f"train/{key}" for key in (*trainer_totals.RATES, "total_flos", "train_loss")]
        own = {name: value for name, value in fields.items() if name not in closing}
        if "train/loss" in own or len(own) == len(fields):
            log.add({names.STEP: float(step), **own})
        if len(own) < len(fields):
            log.add({names.STEP: float(step), **fields})


def _state_arguments(run: step_log.Steps, text: str) -> None:
    with suppress(ValueError, AttributeError):
        arguments: dict[str, Any] = json.loads(text)
        run.stated |= {column: arguments[key] for key, column in ARGUMENTS.items() if arguments.get(key)}
        run.stated["checkpointing"] = bool(arguments.get("gradient_checkpointing")) or None
        run.stated["precision"] = next((name for name in ("bf16", "fp16") if arguments.get(name)), None)
