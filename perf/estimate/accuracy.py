"""How far the arithmetic is from other people's measurements on GPUs."""

import csv
import statistics
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from perf import paths
from perf.estimate.estimator import Estimate, estimate
from perf.estimate.job import Job
from perf.estimate.question import PLAN_SETTINGS, ask
from perf.workload.implementations import FULL_TRAINING
from perf.workload.setting import Row

PAPER_TIME, PAPER_MEMORY = "The paper's baseline: time", "The paper's baseline: memory"
TIME, RATIO = "Public fine-tunes: time", "Public fine-tunes: DoRA over LoRA"
MEMORY, OTHER_MEMORY = "Public fine-tunes: allocated memory", "Public fine-tunes: other figures of memory"
FULL_TIME = "Public full training: time"
OWN_MODEL_CODE = ("litgpt",)
FEWEST_LIKE_CASES = 3


class Check(NamedTuple):
    kind: str
    case: str
    measured: float
    estimated: float
    gpu: str
    host_bound: bool

    @property
    def error_percent(self) -> float:
        return 100 * (self.estimated / self.measured - 1)


@cache
def checks() -> list[Check]:
    return [*_against_the_paper(), *_against_fine_tunes()]


def _against_the_paper() -> Iterator[Check]:
    for row in _rows(paths.PUBLISHED / "dora_models.csv"):
        if (row["implementation"], row["phase"], row["status"]) == ("peft", "gradient", "ok"):
            found = _estimate(row | {"impl": "peft_paper", "preset": "paper"})
            case, kind = f"{row['model']} on {row['gpu']}, rank {row['rank']}", (row["gpu"], found.host_bound)
            yield Check(PAPER_TIME, case, float(row["mean_ms"]), found.step_ms or 0, *kind)
            yield Check(PAPER_MEMORY, case, float(row["peak_mib"]), found.peak_mib, *kind)


def _against_fine_tunes() -> Iterator[Check]:
    loras: dict[str, Check] = {}
    for row in _rows(paths.ESTIMATES / "fine_tuning.csv"):
        job = ", ".join(
            [row["source"], row["model"], row["gpu"], row["quantization"], f"{row['seq_len']} tokens"]
        )
        case, found = f"{job}, {row['impl']}", _estimate(row)
        if row["step_ms"]:
            mean = estimate(found.job.with_settings(seq_len=int(row["mean_seq_len"])), found.gpu)
            kind = FULL_TIME if row["impl"] == FULL_TRAINING else TIME
            time = Check(kind, case, float(row["step_ms"]), mean.step_ms or 0, row["gpu"], mean.host_bound)
            yield time
            if row["impl"] == "lora":
                loras[job] = time
            elif row["impl"] == "peft" and (lora := loras.get(job)):
                yield Check(
                    RATIO, job, time.measured / lora.measured, time.estimated / lora.estimated, *time[4:]
                )
        if row["peak_mib"]:
            comparable = row["peak_kind"] == "allocated" and row["source"] not in OWN_MODEL_CODE
            kind = MEMORY if comparable else OTHER_MEMORY
            yield Check(kind, case, float(row["peak_mib"]), found.peak_mib, row["gpu"], found.host_bound)


def _estimate(row: Row) -> Estimate:
    """Columns that are named like flags are flags."""
    flags = {
        name: row[name] == "true" if setting.kind is bool else setting.kind(row[name])
        for name, setting in PLAN_SETTINGS.items()
        if row.get(name)
    }
    question = ask(flags, may_read=False)
    return estimate(question.job, question.gpu)


def _rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def like(found: Estimate) -> list[Check]:
    """The timed cases of its GPU. Where those are few, all that the same side binds, the host or the GPU."""
    if found.job.implementation == FULL_TRAINING:
        return [check for check in checks() if check.kind == FULL_TIME]
    times = [check for check in checks() if check.kind in (TIME, PAPER_TIME)]
    alike = [check for check in times if check.host_bound == found.host_bound]
    on_its_gpu = [check for check in alike if check.gpu == found.gpu.name]
    return on_its_gpu if len(on_its_gpu) >= FEWEST_LIKE_CASES else alike


def memory_checks(job: Job) -> list[Check]:
    """None of them is sharded or trains every weight."""
    if job.layout.kinds() or not (job.workload.rank and job.shape.hidden):
        return []
    return [check for check in checks() if check.kind in (MEMORY, PAPER_MEMORY)]


def spread(found: Sequence[Check]) -> dict[str, float] | None:
    if not (sizes := [abs(check.error_percent) for check in found]):
        return None
    return {"count": len(sizes), "median_percent": statistics.median(sizes), "worst_percent": max(sizes)}


def error_of(found: Estimate) -> str:
    cases = like(found)
    errors, gpus = [check.error_percent for check in cases], {check.gpu for check in cases}
    if len(cases) == 1:
        return f"The one public run like this is estimated {_range(errors)} off its measured time."
    where = f" on {found.gpu.name}" if gpus == {found.gpu.name} else ""
    return (
        f"For {len(cases)} public runs like this one{where}, none of them fused, the estimated time is off by "
        f"{_range(errors)}. No GPU has run our kernels yet."
    )


def summary() -> list[dict[str, Any]]:
    rows = []
    for kind in (PAPER_TIME, PAPER_MEMORY, TIME, RATIO, MEMORY, OTHER_MEMORY, FULL_TIME):
        errors = [check.error_percent for check in checks() if check.kind == kind]
        size = f"{statistics.median(map(abs, errors)):.0f}%"
        rows.append({"Against": kind, "Cases": len(errors), "Error": _range(errors), "Median size": size})
    return rows


def _range(errors: Sequence[float]) -> str:
    ends = dict.fromkeys(f"{error:+.0f}%" for error in (min(errors), max(errors)))
    return " to ".join(ends).replace("-", "−")
