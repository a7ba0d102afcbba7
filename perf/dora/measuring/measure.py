"""Stock PEFT against fused, on a trainer's own batches."""

import copy
import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from perf import stopwatch
from perf.dora.fusing import fuse, unfuse
from perf.dora.measuring import record
from perf.dora.measuring.comparison import Comparison, Timing
from perf.dora.measuring.rehearsal import Modules, refuse_what_is_unsafe, rehearsal
from perf.dora.ops.dropout import Formula
from perf.dora.report import adapted_layers, what_ran
from perf.dora.reuse import reuse_norms

# Of these first micro-batches, or of a longer step's, those are timed whose sizes are spread evenly.
BATCHES_SEEN = 32
MIN_ROUNDS, MAX_ROUNDS = 5, 25


def measure(trainer: Any, *, seconds: float = 60.0) -> Comparison:
    """Time the trainer's forward and backward passes, stock and fused. The result prints as a few lines.

    It trains nothing, and the training that follows is the same bit for bit. The result is also added to
    `dorabench.json` in the output folder. A job whose micro-batches are slow takes longer than `seconds`.
    """
    refuse_what_is_unsafe(trainer)
    deadline = time.monotonic() + seconds
    with rehearsal(trainer) as (twin, loader):
        batches = sorted(islice(loader, max(BATCHES_SEEN, twin.args.gradient_accumulation_steps)), key=_size)
        loader.end()  # accelerate would take it for the loader in use
        if not batches:
            raise ValueError("measure cannot run, because the trainer has no batch.")
        run = record.new_run("measure", twin.model, twin.args)
        race = _Race(twin, ("peft", "adapter") if run["job"]["dropout"] else ("peft",))
        differences = race.compare(batches[len(batches) // 2])
        grad_accum = min(twin.args.gradient_accumulation_steps, len(batches))
        pace = race.warm_up(batches[-min(grad_accum, stopwatch.MICRO_BATCHES_TO_PEAK) :])

        affordable = int((deadline - time.monotonic()) / (MIN_ROUNDS * pace))
        count = max(1, min(grad_accum, affordable))
        timed = [batches[(2 * index + 1) * len(batches) // (2 * count)] for index in range(count)]
        for round_index in range(MAX_ROUNDS):
            if round_index >= MIN_ROUNDS and time.monotonic() + count * pace > deadline:
                break
            race.take_samples(timed, round_index)
        ran, sizes = race.finish()

    stock, *fused = race.timings
    job = run["job"] | sizes | {"grad_accum": count}
    comparison = Comparison(
        _heading(job, run), stock, fused, count, grad_accum, twin.state.max_steps, *differences, ran
    )
    results = [asdict(timing) | {"fused": bool(timing.dropout)} for timing in race.timings]
    found = dict(zip(("loss_difference", "gradient_difference"), differences, strict=True))
    run |= {"job": job, "results": results, "ran": ran, **found}
    comparison.path = record.save(trainer.args.output_dir, run)
    return comparison


def _size(batch: Any) -> int:
    return sum(leaf.numel() for leaf in tree_leaves(dict(batch)) if isinstance(leaf, Tensor))


def _heading(job: dict[str, Any], run: dict[str, Any]) -> str:
    facts = [f"{'DoRA' if job['is_dora'] else 'LoRA'} of rank {job['rank']}", job["precision"]]
    if job["quantization"] != "none":
        facts.append(job["quantization"])
    if "seq_len" in job:
        facts.append(f"micro-batches of {job['batch']} × {job['seq_len']} tokens")
    return f"{job['model']} on {run['environment']['device_name']}: {', '.join(map(str, facts))}."


class _Race:
    """The contenders share the one model. Each keeps its own modules' state, so a switch costs it nothing."""

    def __init__(self, trainer: Any, formulas: Sequence[Formula]) -> None:
        self.trainer, self.model, self.device = trainer, trainer.model, trainer.args.device
        self.sizes = record.BatchSizes()
        self.sizes.listen_to(self.model)
        unfuse(self.model.train())
        self.timings = [Timing(None), *map(Timing, formulas)]
        self.modules: dict[str | None, Modules] = {None: Modules(self.model)}
        for formula in formulas:
            self.modules[None].restore()
            fuse(self.model, dropout=formula)
            self.modules[formula] = Modules(self.model)

    @contextmanager
    def _as(self, timing: Timing) -> Iterator[None]:
        """Running out of memory is a contender's result."""
        self.modules[timing.dropout].restore()
        try:
            yield
        except Exception as error:
            if not stopwatch.is_out_of_memory(error):
                raise
            timing.status, timing.samples_ms, timing.peak_mib = "oom", [], None
        self.model.zero_grad()
        if timing.status != "ok":
            gc.collect()  # the traceback held the tensors
            torch.cuda.empty_cache()

    def _step(self, timing: Timing, batches: Sequence[Any]) -> Callable[[], Tensor]:
        """Copies, because trainers add keys to a batch and take others out."""
        trainer = self.trainer
        inputs, items = trainer.get_batch_samples(map(copy.copy, batches), len(batches), self.device)
        trainer.current_gradient_accumulation_steps = len(inputs)

        def step() -> Tensor:
            with reuse_norms(self.model) if timing.dropout else nullcontext():
                losses = [trainer.training_step(trainer.model_wrapped, each, items) for each in inputs]
            return torch.stack(losses).sum()

        return step

    def _fitting(self) -> list[Timing]:
        return [timing for timing in self.timings if timing.status == "ok"]

    def compare(self, batch: Any) -> tuple[float | None, float | None]:
        """The relative differences of loss and gradients. Without dropout both formulas are the same."""
        found = []
        for timing in self.timings[:2]:
            with self._as(timing):
                for layer in adapted_layers(self.model).values():
                    for dropout in layer.lora_dropout.values():
                        vars(dropout)["p"] = 0.0
                torch.default_generator.manual_seed(0)  # for the model's own dropout
                if self.device.type == "cuda":
                    torch.cuda.manual_seed(0)
                loss = self._step(timing, [batch])()
                found.append((loss.float().cpu(), _gradients(self.model)))
        if len(found) < 2:
            return None, None
        loss, gradients = (
            ((ours - stock).norm() / stock.norm()).item() for stock, ours in zip(*found, strict=True)
        )
        return loss, gradients

    def warm_up(self, batches: Sequence[Any]) -> float:
        """Takes the peaks. Returns the seconds that one micro-batch takes, summed over the contenders."""
        pace = 1e-9
        for timing in self._fitting():
            with self._as(timing):
                step, times = self._step(timing, batches), []
                timing.peak_mib = stopwatch.peak_mib(
                    lambda: times.append(stopwatch.elapsed_ms(step, self.device)),  # noqa: B023
                    self.device,
                    [*self.model.parameters(), *self.model.buffers()],
                )
                pace += times[0] / 1000 / len(batches)
        self.sizes.passes = self.sizes.sequences = self.sizes.tokens = 0
        return pace

    def take_samples(self, batches: Sequence[Any], round_index: int) -> None:
        for timing in stopwatch.in_turn(self.timings, round_index):
            if timing.status == "ok":
                with self._as(timing):
                    timing.samples_ms.append(stopwatch.elapsed_ms(self._step(timing, batches), self.device))

    def finish(self) -> tuple[str, dict[str, int]]:
        """What ran fused, and the mean size of the timed micro-batches."""
        ran = ""
        for timing in self._fitting():
            if timing.dropout:
                self.modules[timing.dropout].restore()
                report = what_ran(self.model)
                timing.backend = "+".join(sorted(set(report.backends.values()))) or "peft"
                report.dropout = None
                ran = str(report)
        return ran, self.sizes.means()


def _gradients(model: nn.Module) -> Tensor:
    return torch.cat(
        [each.grad.flatten().cpu().float() for each in model.parameters() if each.grad is not None]
    )
