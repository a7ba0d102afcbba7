"""How figures, counts and lists read, in the terminal and on the pages."""

from collections.abc import Iterable

from perf.estimate.estimator import Estimate
from perf.options import Options

NOTABLE_RANGE = 1.1
HOST_BOUND = "Launching its operations takes the host longer than the GPU needs, so a larger batch is cheap."


def duration(seconds: float) -> str:
    """In about as many digits as an estimate deserves."""
    units = (("hours", 3600), ("minutes", 60), ("s", 1))
    unit, size = next((entry for entry in units if seconds >= 1.05 * entry[1]), ("ms", 0.001))
    return f"{seconds / size:,.{int(seconds < 9.95 * size)}f} {unit}"


def step_time(step_ms: float, range_ms: tuple[float, float] | None) -> str:
    """With the range between a fast host and a slow one, where that matters."""
    if range_ms and is_wide(range_ms):
        return f"{duration(step_ms / 1000)} ({' to '.join(duration(ms / 1000) for ms in range_ms)})"
    return duration(step_ms / 1000)


def needs(needed_mib: float, capacity_mib: float) -> str:
    return f"It needs {needed_mib / 1024:,.1f} of {capacity_mib / 1024:,.1f} GiB."


def is_wide(range_ms: tuple[float, float] | None) -> bool:
    return bool(range_ms and range_ms[1] > NOTABLE_RANGE * range_ms[0])


def count(number: float) -> str:
    unit, size = next(
        (entry for entry in (("T", 1e12), ("B", 1e9), ("M", 1e6)) if number >= entry[1]), ("", 1)
    )
    return f"{number / size:.15g}{unit}"


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def listed(words: Iterable[str]) -> str:
    """Each once, as in "a, b and c"."""
    *first, last = list(dict.fromkeys(words)) or [""]
    return f"{', '.join(first)} and {last}" if first else last


def switch_line(options: Options) -> str:
    return f"from perf.dora import FuseCallback\nSFTTrainer(..., callbacks=[{options.callback}])"


def why_no_time(found: Estimate) -> str:
    job, gpu = found.job, found.gpu
    if job.workload.precision not in gpu.peak_tflops:
        return f"No dense {job.workload.precision} peak is known for {gpu.name}, so it has no time."
    what = job.contender.title if job.shape.blocks else "a model of unknown shape"
    return f"The time of {what} is not modelled. Give --mfu, or measure it."
