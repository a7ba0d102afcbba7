"""What is said beside an estimate, wherever it shows."""

from collections.abc import Mapping

from perf.estimate.jobs import BASELINE, OURS
from perf.spec.setting import Row
from perf.spec.workload import PLAIN_LOSS

# A smaller saving decides no choice of GPU.
NOTABLE_SAVING = 0.02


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
