"""Callbacks for transformers' Trainer, and so for TRL, LLaMA-Factory, ms-swift and axolotl."""

import logging
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from traceback import walk_stack
from typing import Any

from torch import nn
from transformers import TrainerCallback

from perf.dora.fusing import NO_ADAPTER, fuse
from perf.dora.measuring.training_record import TrainingRecord
from perf.dora.report import FuseReport, adapted_layers, what_ran
from perf.dora.reuse import is_fused, reuse_norms_while
from perf.options import BackendChoice, Formula, Options, Recompute

logger = logging.getLogger("perf.dora")


class ReuseNormsCallback(TrainerCallback):
    """Computes each fused layer's norm once per accumulation window, and once per evaluation."""

    def __init__(self) -> None:
        self._window = ExitStack()
        self._is_evaluating: Callable[[], bool] | None = None

    def on_step_begin(self, *_: Any, **kwargs: Any) -> None:
        self._open(kwargs["model"], "train")

    def on_prediction_step(self, *_: Any, **kwargs: Any) -> None:
        """No callback hears that an evaluation begins, so this comes after its first batch."""
        if not (self._is_evaluating and self._is_evaluating()) and is_fused(kwargs["model"]):
            self._is_evaluating = self._open(kwargs["model"], "evaluation_loop")

    def _open(self, model: nn.Module, caller: str) -> Callable[[], bool]:
        self._close()
        self._window.enter_context(reuse_norms_while(model, is_running := _while_in(caller)))
        return is_running

    def _close(self, *_: Any, **__: Any) -> None:
        self._window.close()
        self._is_evaluating = None

    on_pre_optimizer_step = on_step_end = on_epoch_end = on_train_begin = on_train_end = _close
    on_evaluate = on_predict = _close


class FuseCallback(ReuseNormsCallback):
    """Fuses when training begins, reuses norms, logs the report and records the run in `dorabench.json`.

    The arguments are those of `fuse`, but here padding is skipped by default.
    """

    def __init__(
        self,
        *,
        backend: BackendChoice = "auto",
        dropout: Formula = "peft",
        blocks: bool = True,
        skip_padding: bool = True,
        recompute: Recompute = "always",
    ) -> None:
        super().__init__()
        self._options = Options(backend, dropout, blocks, skip_padding, recompute)
        self._first_step = True
        self._record: TrainingRecord | None = None
        # What `fuse` foresaw, and from the end of the first step on what really ran.
        self.report: FuseReport | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._finish()  # a run that was interrupted
        self._first_step, self.report = True, None
        if not adapted_layers(kwargs["model"]):  # the same script may well train every weight for comparison
            warnings.warn(NO_ADAPTER, stacklevel=2)
            return
        self.report = self.fuse(kwargs["model"])
        if self.report:
            _log(state, self.report)
            if state.is_world_process_zero:
                self._record = TrainingRecord(kwargs["model"], args, state.max_steps, self._options)

    def fuse(self, model: nn.Module) -> FuseReport | None:
        """A subclass may decide against it."""
        return fuse(model, **asdict(self._options))

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        if self.report:
            super().on_step_begin(*args, **kwargs)
        if self._record:
            self._record.begin_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._close()
        if self.report and self._first_step:
            self._first_step, self.report = False, what_ran(kwargs["model"])
            _log(state, replace(self.report, dropout=None))  # that has just been said
        if self._record and self.report:
            self._record.end_step(self.report)

    def on_train_end(self, args: Any = None, state: Any = None, *_: Any, **kwargs: Any) -> None:
        self._finish()
        if self.report and "model" in kwargs:
            self.report = what_ran(kwargs["model"])
            if lines := self.report.work_left_out():
                _log(state, "\n".join(lines))

    def _finish(self) -> None:
        self._close()
        if self._record:
            self._record.close()
        self._record = None


def _while_in(function: str) -> Callable[[], bool]:
    """No callback hears of an interrupt, so this tells whether that call of `function` is still running."""

    def calls() -> set[object]:
        return {frame for frame, _ in walk_stack(sys._getframe()) if frame.f_code.co_name == function}

    began_in = calls()
    return lambda: bool(began_in or function == "train") and began_in <= calls()


def _log(state: Any, report: FuseReport | str) -> None:
    if state.is_world_process_zero:
        # The lowest level that Python shows when logging has not been configured.
        logger.warning("dorabench: %s", report)
