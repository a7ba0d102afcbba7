"""What `measure` found, and how it reads."""

import math
import statistics
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

from perf import intervals
from perf.options import BARE, Formula, Recompute


@dataclass
class Timing:
    """Stock PEFT, or fused with these options."""

    dropout: Formula | None  # None is stock PEFT
    status: str = "ok"  # or "oom"
    samples_ms: list[float] = field(default_factory=list)
    peak_mib: float | None = None
    backend: str = "peft"
    skip_padding: bool = False
    recompute: Recompute = "always"

    @property
    def time_ms(self) -> float:
        return statistics.median(self.samples_ms)

    @property
    def line(self) -> str:
        return replace(BARE, dropout=self.dropout or "peft", recompute=self.recompute).callback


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
    # If the batches have padding, the fastest formula with every position computed.
    unskipped: Timing | None = None
    warning: str = ""

    def speedup(self, timing: Timing) -> tuple[float, float, float]:
        """Over stock PEFT, with the ends of its 95% interval."""
        value, low, high = intervals.speedup(self.stock.samples_ms, timing.samples_ms)
        assert low and high
        return value, low, high

    def gains(self) -> dict[str, float]:
        """The factors of the last contender's speedup, each on top of those before it."""
        *_, always = (each for each in self.fused if each.recompute == "always")
        steps = {"fusing": self.unskipped or always}
        if self.unskipped:
            steps["skipping padding"] = always
        if self.fused[-1] is not always:
            steps["recomputing less"] = self.fused[-1]
        timings = [self.stock, *steps.values()]
        if any(each.status != "ok" for each in timings):
            return {}
        return {
            name: before.time_ms / after.time_ms
            for name, (before, after) in zip(steps, pairwise(timings), strict=True)
        }

    def step_seconds(self, timing: Timing) -> float:
        return timing.time_ms / 1000 * self.grad_accum / self.micro_batches

    def __str__(self) -> str:
        lines = [self.job, *map(self._row, [self.stock, *self.fused])]
        if len(gains := self.gains()) > 1:
            factors = ", ".join(f"{gain:.2f}× from {name}" for name, gain in gains.items())
            lines.append(f"The last row's gain: {factors}.")
        lines.append("Forward and backward passes, without the optimizer; 95% intervals in brackets.")
        if self.micro_batches < self.grad_accum:
            lines.append(f"Times are scaled up from {self.micro_batches} of {self.grad_accum} micro-batches.")
        if self.loss_difference is not None and self.gradient_difference is not None:
            lines.append(
                f"With dropout off, fused and stock differ by {self.loss_difference:.1e} of the loss "
                f"and {self.gradient_difference:.1e} of the gradients."
            )
        lines += [self.ran, self.warning, self._verdict(), f"Saved in {self.path}." if self.path else ""]
        return "\n".join(filter(None, lines))

    def _row(self, timing: Timing) -> str:
        width = max(len(each.line) for each in self.fused)
        name = f"  {timing.line if timing.dropout else 'stock PEFT':{width}}  "
        if timing.status != "ok":
            return f"{name}out of memory"
        seconds, error = self.step_seconds(timing), intervals.median_error(timing.samples_ms)
        factor = intervals.margin(error, len(timing.samples_ms) - 1)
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
