"""Callbacks for transformers' Trainer, and so for TRL, LLaMA-Factory, ms-swift and axolotl."""

import logging
import warnings
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

from torch import nn
from transformers import TrainerCallback

from perf.dora.fusing import NO_ADAPTER, fuse
from perf.dora.ops.dropout import Formula
from perf.dora.report import FuseReport, adapted_layers, what_ran
from perf.dora.reuse import reuse_norms
from perf.dora.state import BackendChoice, Options

logger = logging.getLogger("perf.dora")


class ReuseNormsCallback(TrainerCallback):
    """Computes each fused layer's norm once per accumulation window."""

    def __init__(self) -> None:
        self._window = ExitStack()

    def on_step_begin(self, *_: Any, **kwargs: Any) -> None:
        self._window.close()
        self._window.enter_context(reuse_norms(kwargs["model"]))

    def _close(self, *_: Any, **__: Any) -> None:
        self._window.close()

    on_pre_optimizer_step = on_step_end = on_epoch_end = on_train_begin = on_train_end = _close


class FuseCallback(ReuseNormsCallback):
    """Fuses when training begins, reuses norms, and logs the report. The arguments are those of `fuse`."""

    def __init__(
        self, *, backend: BackendChoice = "auto", dropout: Formula = "peft", blocks: bool = True
    ) -> None:
        super().__init__()
        self._options = Options(backend, dropout, blocks)
        self._first_step = True
        # What `fuse` foresaw, and from the end of the first step on what really ran.
        self.report: FuseReport | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._close()
        self._first_step, self.report = True, None
        if not adapted_layers(kwargs["model"]):  # the same script may well train every weight for comparison
            warnings.warn(NO_ADAPTER, stacklevel=2)
            return
        self.report = self.fuse(kwargs["model"])
        if self.report:
            _log(state, self.report)

    def fuse(self, model: nn.Module) -> FuseReport | None:
        """A subclass may decide against it."""
        return fuse(model, **asdict(self._options))

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        if self.report:
            super().on_step_begin(*args, **kwargs)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._close()
        if self.report and self._first_step:
            self._first_step, self.report = False, what_ran(kwargs["model"])
            _log(state, replace(self.report, dropout=None))  # that has just been said


def _log(state: Any, report: FuseReport) -> None:
    if state.is_world_process_zero:
        # The lowest level that Python shows when logging has not been configured.
        logger.warning("dorabench: %s", report)
