"""How far the arithmetic is from other people's measurements on GPUs."""

import statistics
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from perf import catalog, paths
from perf.estimate.estimator import Estimate, estimate
from perf.estimate.job import Job
from perf.estimate.question import PLAN_SETTINGS, ask
from perf.workload.implementations import FULL_TRAINING, PAPERS_BASELINE
from perf.workload.setting import Row

PAPER_TIME, PAPER_MEMORY = "The paper's baseline: time", "The paper's baseline: memory"
TIME, RATIO = "Public fine-tunes: time", "Public fine-tunes: DoRA over LoRA"
MEMORY, OTHER_MEMORY = "Public fine-tunes: allocated memory", "Public fine-tunes: other figures of memory"
FULL_TIME = "Public full training: time"
OWN_MODEL_CODE = ("litgpt",)
FEWEST_LIKE_CASES, HIGH_RANK = 3, 128


class Traits(NamedTuple):
    """What makes two cases alike, the most telling first."""

    host_bound: bool
    high_rank: bool
    old_gpu: bool
    gpu: str

    @staticmethod
    def of(found: Estimate) -> "Traits":
        high_rank = found.job.workload.rank > HIGH_RANK
        return Traits(found.host_bound, high_rank, found.gpu.is_before_ampere, found.gpu.name)


class Check(NamedTuple):
    kind: str
    case: str
    measured: float
    estimated: float
    traits: Traits

    @property
    def error_percent(self) -> float:
        return 100 * (self.estimated / self.measured - 1)


@cache
def checks() -> list[Check]:
    return [*_against_the_paper(), *_against_fine_tunes()]


def _against_the_paper() -> Iterator[Check]:
    for row in catalog.csv_rows(paths.PUBLISHED / "dora_models.csv"):
        if (row["implementation"], row["phase"], row["status"]) == ("peft", "gradient", "ok"):
            found = _estimate(row | {"impl": PAPERS_BASELINE, "preset": "paper"})
            case = f"{row['model']} on {row['gpu']}, rank {row['rank']}"
            yield Check(PAPER_TIME, case, float(row["mean_ms"]), found.step_ms or 0, Traits.of(found))
            yield Check(PAPER_MEMORY, case, float(row["peak_mib"]), found.peak_mib, Traits.of(found))


def _against_fine_tunes() -> Iterator[Check]:
    loras: dict[str, Check] = {}
    for row in catalog.csv_rows(paths.ESTIMATES / "fine_tuning.csv"):
        found = _estimate(row)
        job = "{source}, {model}, {gpu}, {0}, {seq_len} tokens".format(found.job.workload.quantization, **row)
        case = f"{job}, {row['impl']}"
        if row["step_ms"]:
            kind = FULL_TIME if row["impl"] == FULL_TRAINING else TIME
            yield (time := Check(kind, case, float(row["step_ms"]), found.step_ms or 0, Traits.of(found)))
            if row["impl"] == "lora":
                loras[job] = time
            elif row["impl"] == "peft" and (lora := loras.get(job)):
                ratios = time.measured / lora.measured, time.estimated / lora.estimated
                yield Check(RATIO, job, *ratios, time.traits)
        if row["peak_mib"]:
            comparable = row["peak_kind"] == "allocated" and row["source"] not in OWN_MODEL_CODE
            kind = MEMORY if comparable else OTHER_MEMORY
            yield Check(kind, case, float(row["peak_mib"]), found.peak_mib, Traits.of(found))


def _estimate(row: Row) -> Estimate:
    """Columns that are named like flags are flags."""
    flags = {
        name: row[name] == "true" if setting.kind is bool else setting.kind(row[name])
        for name, setting in PLAN_SETTINGS.items()
        if row.get(name)
    }
    question = ask(flags, may_read=False)
    return estimate(question.job, question.gpu)


def like(found: Estimate) -> list[Check]:
    """The timed cases, narrowed by each trait for as long as enough of them are left."""
    kinds = (FULL_TIME,) if found.job.implementation == FULL_TRAINING else (TIME, PAPER_TIME)
    cases = [check for check in checks() if check.kind in kinds]
    for place, trait in enumerate(Traits.of(found)):
        if len(fewer := [check for check in cases if check.traits[place] == trait]) >= FEWEST_LIKE_CASES:
            cases = fewer
    return cases


def peaks() -> list[Check]:
    """Those of allocated memory, which is what an estimate counts."""
    return [check for check in checks() if check.kind in (MEMORY, PAPER_MEMORY)]


def memory_checks(job: Job) -> list[Check]:
    """None of them is sharded or trains every weight."""
    if job.layout.kinds() or not (job.workload.rank and job.shape.hidden):
        return []
    return peaks()


def spread(found: Sequence[Check]) -> dict[str, float] | None:
    if not (sizes := [abs(check.error_percent) for check in found]):
        return None
    return {"count": len(sizes), "median_percent": statistics.median(sizes), "worst_percent": max(sizes)}


def error_of(found: Estimate) -> str:
    cases = like(found)
    errors, gpus = [check.error_percent for check in cases], {check.traits.gpu for check in cases}
    if len(cases) == 1:
        return f"The one public run like this is estimated {_range(errors)} off its measured time."
    where = f" on {found.gpu.name}" if gpus == {found.gpu.name} else ""
    return (
        f"For {len(cases)} public runs like this one{where}, none of them fused, the estimated time is off "
        f"by {_range(errors)}."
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
