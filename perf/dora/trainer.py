"""`reuse_norms` for transformers' Trainer."""

import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import transformers
from transformers import TrainerCallback

from perf.dora.reuse import window


class ReuseNormsCallback(TrainerCallback):
    """Computes each fused layer's norm once per accumulation window."""

    def __init__(self) -> None:
        self._window = ExitStack()

    def on_step_begin(self, *_: Any, **kwargs: Any) -> None:
        self._window.close()
        self._window.enter_context(window(kwargs["model"], is_open=_while_the_trainer_runs()))

    def _close(self, *_: Any, **__: Any) -> None:
        self._window.close()

    on_pre_optimizer_step = on_step_end = on_epoch_end = on_train_begin = on_train_end = _close


def _while_the_trainer_runs() -> Callable[[], bool]:
    """No callback hears of an exception, and after an interrupt a notebook may go on to change weights."""
    thread = threading.get_ident()
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    loop = next(frame for frame in frames if isinstance(frame.f_locals.get("self"), transformers.Trainer))

    def is_running() -> bool:
        # Checkpointing recomputes on another thread, so it is the Trainer's thread that is looked at.
        frame = sys._current_frames().get(thread)
        while frame is not None and frame is not loop:
            frame = frame.f_back
        return frame is loop

    return is_running
