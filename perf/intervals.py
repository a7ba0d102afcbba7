"""95% intervals, as docs/benchmarks.md describes them. The store's SQL calls these same functions.

They work on the last axis of their arrays, so one call serves one result or a million.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

T_975 = np.array([12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306])
MAX_LOG_MARGIN = 100


class Speedup(NamedTuple):
    value: float
    low: float | None  # one sample has no interval
    high: float | None

    def __str__(self) -> str:
        return f"{self.value:.2f}×" + (f" ({self.low:.2f}–{self.high:.2f})" if self.low and self.high else "")

    def is_within(self, share: float) -> bool:
        """Whether its interval reaches no further than that, on average, to either side."""
        return bool(self.low and self.high and self.high / self.low <= (1 + share) ** 2)


def median_error(samples: ArrayLike) -> Any:
    """The standard error of the median's logarithm, read off two order statistics (Price and Bonett, 2001).

    That assumes no shape of the noise and, from nine samples on, is blind to one that stalled.
    """
    ordered = np.sort(samples)
    n = ordered.shape[-1]
    outer = max(1, math.floor(n / 2 + 1 - math.sqrt(n)))
    return np.log(ordered[..., -outer] / ordered[..., outer - 1]) * math.sqrt(n) / (2 * (n + 1 - 2 * outer))


def margin(error: Any, degrees: Any) -> Any:
    """The factor between an estimate and either end of its interval.

    Student's t is tabulated, and then a series that is within 0.1%.
    """
    df = np.maximum(1, np.floor(np.nan_to_num(degrees) + 1e-9))
    tabulated = T_975[np.minimum(df, len(T_975)).astype(int) - 1]
    t = np.where(df <= len(T_975), tabulated, 1.96 + 2.372 / df + 2.823 / df**2 + 2.556 / df**3)
    return np.exp(np.minimum(t * error, MAX_LOG_MARGIN))


def unpaired_margin(error_a: Any, n_a: Any, error_b: Any, n_b: Any) -> Any:
    """Of the ratio of two times that were not taken in the same rounds, at Welch's degrees of freedom."""
    variance = error_a**2 + error_b**2
    with np.errstate(all="ignore"):
        return margin(np.sqrt(variance), variance**2 / (error_a**4 / (n_a - 1) + error_b**4 / (n_b - 1)))


def paired_ends(baseline: Any, own: Any) -> Any:
    """Of a speedup, from the ratio in each round, out of which a machine's drift cancels.

    The speedup itself is the ratio of the two medians, so the ends are moved out to it where they must be.
    """
    ratios = np.divide(baseline, own)
    middle, factor = np.median(ratios, -1), margin(median_error(ratios), ratios.shape[-1] - 1)
    value = np.median(baseline, -1) / np.median(own, -1)
    return np.stack([np.minimum(middle / factor, value), np.maximum(middle * factor, value)], -1)


def ratio(a: Speedup, b: Speedup) -> Speedup:
    """Of two runs' speedups. Their margins add as independent errors do (Zou and Donner, 2008)."""
    value = a.value / b.value
    if not (a.low and a.high and b.low and b.high):
        return Speedup(value, None, None)
    below = math.hypot(math.log(a.value / a.low), math.log(b.high / b.value))
    above = math.hypot(math.log(a.high / a.value), math.log(b.value / b.low))
    return Speedup(value, value / math.exp(below), value * math.exp(above))


def speedup(baseline: Sequence[float], own: Sequence[float]) -> Speedup:
    """Of two contenders that took turns."""
    value = float(np.median(baseline) / np.median(own))
    return (
        Speedup(value, *paired_ends(baseline, own).tolist()) if len(own) > 1 else Speedup(value, None, None)
    )
