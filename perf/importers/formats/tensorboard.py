"""TensorBoard's event files, through its own library."""

import json
import shutil
import tempfile
from contextlib import suppress
from itertools import groupby
from typing import BinaryIO

from perf.errors import InputError
from perf.importers import names
from perf.importers.formats import model_configs, trainer_totals
from perf.importers.formats.entries import Fields, Log
from perf.importers.parsed import NoFigure, Options, ParsedFile

KIND, SIGNATURE = "a TensorBoard event file", b"brain.Event:"


def read(file: BinaryIO, options: Options) -> ParsedFile:
    try:
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError as error:
        raise InputError(f"it is {KIND}. To read those, pip install 'dorabench[tensorboard]'") from error

    log = Log(options)
    with tempfile.NamedTemporaryFile() as copy:  # the library opens files by name, and an upload has none
        shutil.copyfileobj(file, copy)
        copy.flush()
        for step, events in groupby(EventFileLoader(copy.name).Load(), lambda event: event.step):
            fields = Fields()
            for moment, value in ((e.wall_time, value) for e in events for value in e.summary.value):
                held = make_ndarray(value.tensor)
                if value.tag == "args/text_summary":  # the Trainer's arguments
                    with suppress(ValueError, AttributeError):
                        log.run.stated |= model_configs.arguments(json.loads(held.item()))
                elif held.size == 1 and held.dtype.kind in "fiu" and not _is_beside_training(value.tag):
                    fields[value.tag] = float(f"{held.item():.7g}")  # as it was before it became 32 bits
                    fields.setdefault(names.TIMESTAMPS, moment)
            _add(log, step, fields)
    if parsed := log.result(KIND):
        return parsed
    raise NoFigure(f"it is {KIND} without any scalar", advice="Give the run's log instead")


def _is_beside_training(tag: str) -> bool:
    return tag.startswith(("eval", "val")) or tag.endswith(" vs samples")


def _add(log: Log, step: int, fields: Fields) -> None:
    """The Trainer's summary shares its step with an entry of training."""
    if trainer_totals.is_closing(fields) and "train/loss" in fields:
        log.add({names.STEP: step} | {n: v for n, v in fields.items() if not n.endswith("_per_second")})
    if fields:
        log.add({names.STEP: step} | fields)
