"""Stock PEFT against fused, on a trainer's own batches."""

import copy
import gc
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from tqdm.auto import tqdm

from perf import stopwatch
from perf.dora.fusing import fuse, unfuse
from perf.dora.measuring import record
from perf.dora.measuring.batch_sizes import BatchSizes
from perf.dora.measuring.comparison import Comparison, Timing
from perf.dora.measuring.rehearsal import Modules, refuse_what_is_unsafe, rehearsal
from perf.dora.passes.stack import MASK
from perf.dora.report import adapted_layers, what_ran
from perf.dora.reuse import reuse_norms
from perf.options import BARE, Options

# Of these first micro-batches, or of a longer step's, those are timed whose sizes are spread evenly.
BATCHES_SEEN = 32
MAX_ROUNDS = 25


def measure(trainer: Any, *, seconds: float = 60.0) -> Comparison:
    """Time the trainer's forward and backward passes, stock and fused. The result prints as a few lines.

    It trains nothing, and the training that follows is the same bit for bit. The result is also added to
    `dorabench.json` in the output folder. A job whose micro-batches are slow takes longer than `seconds`.
    """
    refuse_what_is_unsafe(trainer)
    hidden = trainer.args.disable_tqdm
    with (
        rehearsal(trainer) as (twin, loader),
        tqdm(desc="Measuring", leave=False, disable=hidden) as progress,
    ):
        batches = sorted(islice(loader, max(BATCHES_SEEN, twin.args.gradient_accumulation_steps)), key=_size)
        loader.end()  # accelerate would take it for the loader in use
        if not batches:
            raise ValueError("measure cannot run, because the trainer has no batch.")
        run, usual = (
            record.new_run("measure", twin.model, twin.args, twin.state.max_steps),
            batches[len(batches) // 2],
        )
        lines = _lines(run["job"])
        fastest_formula = replace(lines[-1], skip_padding=False, recompute="always")
        race = _Race(twin, [*lines, fastest_formula] if any(map(_is_padded, batches)) else lines, progress)
        race.begin(next(filter(_is_padded, [usual, *batches]), usual))

        deadline = time.monotonic() + seconds
        differences = race.compare(usual)
        grad_accum = min(twin.args.gradient_accumulation_steps, len(batches))
        pace = race.warm_up(batches[-min(grad_accum, stopwatch.MICRO_BATCHES_TO_PEAK) :])
        affordable = int((deadline - time.monotonic()) / (stopwatch.MIN_ROUNDS * pace))
        count = max(1, min(grad_accum, affordable))
        timed = [batches[(2 * index + 1) * len(batches) // (2 * count)] for index in range(count)]
        other_work = stopwatch.OtherWork(twin.args.device)
        for done in range(MAX_ROUNDS):
            affordable = int((deadline - time.monotonic()) / (count * pace))
            if (left := min(MAX_ROUNDS - done, max(stopwatch.MIN_ROUNDS - done, affordable))) <= 0:
                break
            progress.total = progress.n + left * len(race.timings)
            race.take_samples(timed, done)
        warning, (ran, sizes) = other_work.warning(), race.finish(lines[-1])

    (stock, *fused), unskipped = race.timings[: 1 + len(lines)], race.timings[1 + len(lines) :]
    # A sample's micro-batches, and those of the job's own step.
    job = run["job"] | sizes | {"grad_accum": count, "accumulation": run["job"]["grad_accum"]}
    comparison = Comparison(
        _heading(job, run),
        stock,
        fused,
        count,
        grad_accum,
        twin.state.max_steps,
        *differences,
        ran,
        unskipped=next(iter(unskipped), None),
        warning=warning,
    )
    results = [asdict(timing) | {"fused": bool(timing.dropout)} for timing in (stock, *fused)]
    found = dict(zip(("loss_difference", "gradient_difference"), differences, strict=True))
    run |= {"job": job, "results": results, "ran": ran, "gains": comparison.gains(), **found}
    comparison.path = record.save(trainer.args.output_dir, run)
    return comparison


def _lines(job: dict[str, Any]) -> list[Options]:
    """From a bare callback to the line that we recommend, without the options that change nothing here."""
    lines = [BARE]
    if job["dropout"]:
        lines.append(replace(lines[-1], dropout="adapter"))
    if job["checkpointing"]:
        lines.append(replace(lines[-1], recompute="auto"))
    return lines


def _is_padded(batch: Any) -> bool:
    masks = (
        value for name, value in dict(batch).items() if name.endswith(MASK) and isinstance(value, Tensor)
    )
    return any(mask.ndim == 2 and not mask.all() for mask in masks)


def _size(batch: Any) -> int:
    return sum(leaf.numel() for leaf in tree_leaves(dict(batch)) if isinstance(leaf, Tensor))


def _heading(job: dict[str, Any], run: dict[str, Any]) -> str:
    facts = [f"{'DoRA' if job['is_dora'] else 'LoRA'} of rank {job['rank']}", job["precision"]]
    if job["quantization"] != "none":
        facts.append(job["quantization"])
    if "seq_len" in job:
        facts.append(f"micro-batches of {job['batch']} × {job['seq_len']} tokens")
    if job.get("padding"):
        facts.append(f"{job['padding']:.0%} padding")
    return f"{job['model']} on {run['environment']['device_name']}: {', '.join(map(str, facts))}."


class _Race:
    """The contenders share the one model. Each keeps its own modules' state, so a switch costs it nothing."""

    def __init__(self, trainer: Any, contenders: Sequence[Options], progress: Any) -> None:
        self.contenders, self.progress = contenders, progress
        self.trainer, self.model, self.device = trainer, trainer.model, trainer.args.device
        self.sizes = BatchSizes(self.device)
        self.sizes.listen_to(self.model)
        unfuse(self.model.train())
        self.timings, self.modules = [Timing(None)], [Modules(self.model)]
        for options in contenders:
            self.modules[0].restore()
            with warnings.catch_warnings(action="ignore"):  # of what the error says
                report = fuse(self.model, **asdict(options))
            if not report.fused:
                raise ValueError(f"measure cannot run, because no layer can be fused. {report}")
            self.timings.append(
                Timing(options.dropout, skip_padding=options.skip_padding, recompute=options.recompute)
            )
            self.modules.append(Modules(self.model))
        progress.reset(total=len(contenders) + 2 + (1 + stopwatch.MIN_ROUNDS) * len(self.timings))

    @contextmanager
    def _as(self, timing: Timing) -> Iterator[None]:
        """Running out of memory is a contender's result."""
        self.modules[self.timings.index(timing)].restore()
        try:
            yield
        except Exception as error:
            if not stopwatch.is_out_of_memory(error):
                raise
            timing.status, timing.samples_ms, timing.peak_mib = "oom", [], None
        self.model.zero_grad()
        self.progress.update()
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

    def begin(self, batch: Any) -> None:
        """A training's first micro-batch checks the kernels and watches the padding, which happens once."""
        for timing in self.timings[1:]:
            with self._as(timing):
                self._step(timing, [batch])()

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
        self.sizes.reset_means()
        return pace

    def take_samples(self, batches: Sequence[Any], round_index: int) -> None:
        for timing in stopwatch.in_turn(self.timings, round_index):
            if timing.status == "ok":
                with self._as(timing):
                    timing.samples_ms.append(stopwatch.elapsed_ms(self._step(timing, batches), self.device))

    def finish(self, reported: Options) -> tuple[str, dict[str, Any]]:
        """What ran under the options `reported`, and the mean size of the timed micro-batches."""
        ran = ""
        for options, timing, modules in zip(self.contenders, self.timings[1:], self.modules[1:], strict=True):
            modules.restore()
            report = replace(what_ran(self.model), dropout=None)
            timing.backend = "+".join(sorted(set(report.backends.values()))) or "peft"
            ran = str(report) if options == reported else ran
        return ran, self.sizes.means()


def _gradients(model: nn.Module) -> Tensor:
    return torch.cat(
        [each.grad.flatten().cpu().float() for each in model.parameters() if each.grad is not None]
    )
