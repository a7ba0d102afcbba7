"""A speedup's 95% interval, for the library, which has no DuckDB.

perf/store/statistics.sql gives the reasons. A test holds the two equal.
"""

import math
from collections.abc import Sequence

T_975 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306)


def median_error(samples: Sequence[float]) -> float:
    ordered, n = sorted(samples), len(samples)
    outer = max(1, math.floor(n / 2 + 1 - math.sqrt(n)))
    return math.log(ordered[-outer] / ordered[outer - 1]) * math.sqrt(n) / (2 * (n + 1 - 2 * outer))


def margin(*sides: Sequence[float]) -> float:
    """The factor between a median, or a ratio of two, and either end of its interval."""
    variances = [(median_error(samples) ** 2, len(samples)) for samples in sides]
    if not (total := sum(variance for variance, _ in variances)):
        return 1.0
    df = math.floor(1e-9 + total**2 / sum(variance**2 / (n - 1) for variance, n in variances))
    t = T_975[df - 1] if df <= len(T_975) else 1.96 + 2.372 / df + 2.823 / df**2 + 2.556 / df**3
    return math.exp(t * math.sqrt(total))
