"""What `measure` found, and how it reads."""

import math
import statistics
from dataclasses import dataclass, field
from pathlib import Path

from perf.intervals import margin


@dataclass
class Timing:
    """Stock PEFT, or fused under one dropout formula."""

    dropout: str | None  # None is stock PEFT
    status: str = "ok"  # or "oom"
    samples_ms: list[float] = field(default_factory=list)
    peak_mib: float | None = None
    backend: str = "peft"

    @property
    def time_ms(self) -> float:
        return statistics.median(self.samples_ms)

    @property
    def line(self) -> str:
        return 'FuseCallback(dropout="adapter")' if self.dropout == "adapter" else "FuseCallback()"


@dataclass
class Comparison:
    job: str
    stock: Timing
    fused: list[Timing]
    micro_batches: int  # in a sample
    grad_accum: int
    steps: int  # of the whole run
    # Relative, between stock and fused with dropout off. None if one of them ran out of memory.
    loss_difference: float | None = None
    gradient_difference: float | None = None
    ran: str = ""
    path: Path | None = None

    def speedup(self, timing: Timing) -> tuple[float, float, float]:
        """Over stock PEFT, with the ends of its 95% interval."""
        ratio, factor = self.stock.time_ms / timing.time_ms, margin(self.stock.samples_ms, timing.samples_ms)
        return ratio, ratio / factor, ratio * factor

    def step_seconds(self, timing: Timing) -> float:
        return timing.time_ms / 1000 * self.grad_accum / self.micro_batches

    def __str__(self) -> str:
        lines = [self.job, *map(self._row, [self.stock, *self.fused])]
        lines.append("Forward and backward passes, without the optimizer; 95% intervals in brackets.")
        if self.micro_batches < self.grad_accum:
            lines.append(f"Times are scaled up from {self.micro_batches} of {self.grad_accum} micro-batches.")
        if self.loss_difference is not None and self.gradient_difference is not None:
            lines.append(
                f"With dropout off, fused and stock differ by {self.loss_difference:.1e} of the loss "
                f"and {self.gradient_difference:.1e} of the gradients."
            )
        lines += [self.ran, self._verdict(), f"Saved in {self.path}." if self.path else ""]
        return "\n".join(filter(None, lines))

    def _row(self, timing: Timing) -> str:
        name = f"  {timing.line if timing.dropout else 'stock PEFT':33}"
        if timing.status != "ok":
            return f"{name}out of memory"
        seconds, factor = self.step_seconds(timing), margin(timing.samples_ms)
        row = f"{name}{seconds:.3g} s a step ({seconds / factor:.3g}–{seconds * factor:.3g}), "
        row += f"peak {timing.peak_mib:,.0f} MiB"
        if timing.dropout and self.stock.status == "ok":
            row += ", {:.2f}× the speed ({:.2f}–{:.2f})".format(*self.speedup(timing))
        return row

    def _verdict(self) -> str:
        if not (fitting := [timing for timing in self.fused if timing.status == "ok"]):
            return "Fused, this job runs out of memory. " + (
                "Leave it as it is." if self.stock.status == "ok" else "So it does on stock PEFT."
            )
        best = min(fitting, key=lambda timing: timing.time_ms)
        advice = f"Add callbacks=[{best.line}]."
        if not math.isfinite(self.loss_difference or 0.0):
            return "The loss is not finite, so these times say little."
        if self.stock.status != "ok":
            return f"Stock PEFT runs out of memory, and fused does not. {advice}"
        saved = self.steps * (self.step_seconds(self.stock) - self.step_seconds(best))
        _, low, high = self.speedup(best)
        over = f"about {_duration(abs(saved))} over this run's {self.steps:,} steps"
        if low > 1:
            return f"Fusing saves {over}. {advice}"
        if high < 1:
            return f"Fusing is slower here, and would cost {over}. Leave it off."
        return "The difference is within the noise. Measure again on an idle device, or with more seconds."


def _duration(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:.1f} hours"
    return f"{seconds / 60:.0f} minutes" if seconds >= 120 else f"{seconds:.0f} s"
