"""How an estimate reads, and what is said beside it, wherever it shows."""

from collections.abc import Mapping

from perf.estimate.jobs import BASELINE, OURS
from perf.workload.setting import Row
from perf.workload.settings import PLAIN_LOSS

# A smaller saving decides no choice of GPU.
NOTABLE_SAVING = 0.02
HOST_BOUND = "Launching its operations takes the host longer than the GPU needs, so a larger batch is cheap."


def checked_error(estimate: Row) -> str:
    """`estimate` is a row of the view `estimates`."""
    return (
        "Against public fine-tunes with PEFT, a dry run's time is off by "
        f"{estimate['time_error_percent']:.0f}% in the median and "
        f"{estimate['worst_time_error_percent']:.0f}% at worst, and its memory by up to "
        f"{estimate['memory_error_percent']:.0f}%. No GPU measurement of our kernels is among them."
    )


def memory_saved(peaks_mib: Mapping[str, float], workload: Row) -> list[str]:
    if not {BASELINE, OURS} <= peaks_mib.keys():
        return []
    if (saved := peaks_mib[BASELINE] - peaks_mib[OURS]) > NOTABLE_SAVING * peaks_mib[BASELINE]:
        return [f"Fusing saves an estimated {saved / 1024:,.1f} GiB."]
    if workload["loss"] == PLAIN_LOSS and workload["loss_tokens"] and workload["phase"] != "inference":
        return [
            "Fusing saves no memory here, because the logits set the peak. A chunked or fused loss lowers it."
        ]
    return ["Fusing saves no memory here."]


def off_by(error: Mapping[str, float]) -> str:
    return (
        f"is off by {error['median_percent']:+.1f}% in the median and {error['worst_percent']:+.1f}% at "
        f"worst, over {error['count']} results"
    )


def duration(seconds: float) -> str:
    """In about as many digits as an estimate deserves."""
    units = (("hours", 3600), ("minutes", 60), ("s", 1))
    unit, size = next((entry for entry in units if seconds >= 1.05 * entry[1]), ("ms", 0.001))
    return f"{seconds / size:,.{int(seconds < 9.95 * size)}f} {unit}"


def count(number: float) -> str:
    unit, size = next(
        (entry for entry in (("T", 1e12), ("B", 1e9), ("M", 1e6)) if number >= entry[1]), ("", 1)
    )
    return f"{number / size:.15g}{unit}"


def switch_line(adapter_dropout: bool) -> str:
    argument = 'dropout="adapter"' * adapter_dropout
    return f"from perf.dora import FuseCallback\nSFTTrainer(..., callbacks=[FuseCallback({argument})])"
