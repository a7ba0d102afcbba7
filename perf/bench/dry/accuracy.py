"""How far estimates are from others' measurements on GPUs, and from ours on a CPU."""

import csv
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from perf import catalog, paths
from perf.bench.dry import dry_runs
from perf.estimate.jobs import by_shape
from perf.estimate.record import DryRun, Job
from perf.store import estimates
from perf.store.database import Snapshot, Store
from perf.workload.implementations import FULL_TRAINING, IMPLEMENTATIONS
from perf.workload.request import Request, gpu_device, plan_for
from perf.workload.setting import Row
from perf.workload.settings import Workload, model_label, settings_labels

PAPER_TIME, PAPER_MEMORY = "The paper's baseline: time", "The paper's baseline: memory"
TIME, RATIO = "Public fine-tunes: time", "Public fine-tunes: DoRA over LoRA"
MEMORY, OTHER_MEMORY = "Public fine-tunes: allocated memory", "Public fine-tunes: other figures of memory"
CPU_MEMORY = "Our CPU runs: memory"
# In percent, for the worst case, but in time for the median.
TARGETS = {
    PAPER_TIME: 15,
    PAPER_MEMORY: 6,
    TIME: 20,
    RATIO: 20,
    MEMORY: 10,
    OTHER_MEMORY: None,
    CPU_MEMORY: 3,
}
OWN_MODEL_CODE = ("litgpt",)
SHIPPED_CHECKS = paths.ESTIMATES / "checks.csv"

PAPERS_BASELINE = (
    "FROM describable WHERE source = 'published' AND implementation = 'peft_paper' AND phase = 'gradient'"
)
EACH_MODEL_LEFT_OUT = """
    SELECT *, (SELECT median(ratio) FROM estimated_and_measured AS other
        WHERE other.gpu = own.gpu AND other.model != own.model AND other.source = 'published') AS factor
    FROM estimated_and_measured AS own
    WHERE source = 'published' AND implementation = 'peft_paper' ORDER BY gpu, model, time_ms"""
DATA_SHEET = """
    SELECT greatest(device_ms, host_ms) AS time_ms, peak_mib FROM data_sheet_estimates
    WHERE workload_id = $workload_id AND implementation = $implementation AND gpu = $gpu"""
CPU_RUNS = """
    FROM results WHERE shipped AND status = 'ok' AND dropout > 0 AND backend IN ('peft', 'torch')
        AND NOT starts_with(model, 'linear-')
    QUALIFY 1 = row_number() OVER (
        PARTITION BY model, quantization, implementation ORDER BY created_at, run_id)
    ORDER BY model, quantization, implementation"""


class Check(NamedTuple):
    kind: str
    case: str
    measured: float
    estimated: float

    @property
    def error_percent(self) -> float:
        return 100 * (self.estimated / self.measured - 1)


def checks(on_record: Callable[[int, int], object] = lambda *_: None) -> list[Check]:
    """From fresh dry runs. `on_record` hears how many are done, of how many."""
    store = Store()
    snapshot, public = store.at(None), _public_runs()
    on_cpu = snapshot.rows(CPU_RUNS)
    jobs = [_job_of(row) for row in snapshot.rows(PAPERS_BASELINE) if row["model"] in catalog.models()]
    jobs += [
        _public_job(row, length)
        for row in public
        for length in (row["mean_seq_len"], row["seq_len"])
        if length
    ]
    jobs, records = list(dict.fromkeys(jobs)), list[DryRun]()
    for as_cuda, own_jobs in ((True, jobs), (False, [_job_of(row) for row in on_cpu])):
        for record in dry_runs(own_jobs, as_cuda=as_cuda):
            records.append(record)
            on_record(len(records), len(jobs) + len(on_cpu))
    store.include_dry_runs(records[: len(jobs)])

    found = [*_against_the_paper(snapshot), *_against_public_runs(snapshot, public)]
    for row, record in zip(on_cpu, records[len(jobs) :], strict=True):
        case = ", ".join([model_label(row), row["implementation"], *settings_labels(row)])
        found.append(Check(CPU_MEMORY, case, row["peak_mib"], record.peak_mib))
    return found


def _job_of(row: Row) -> Job:
    return Job(Workload.of({**row, "model": by_shape(row["model"])}), row["implementation"])


def _public_runs() -> list[dict[str, str]]:
    """A dry run is of adapters, as `run` is."""
    with (paths.ESTIMATES / "fine_tuning.csv").open(encoding="utf-8", newline="") as file:
        return [row for row in csv.DictReader(file) if row["implementation"] != FULL_TRAINING]


def _public_job(row: Row, length: str) -> Job:
    request = Request(
        **{name: row[name] for name in ("model", "quantization", "precision")},
        **{name: int(row[name]) for name in ("rank", "batch", "grad_accum")},
        **{name: row[name] == "true" for name in ("checkpointing", "autocast")},
        **dict.fromkeys(("seq_len", "loss_tokens"), int(length)),
        # The one source that does not say pins a PEFT from before adapters were fp32 by default.
        adapter_precision=row["adapter_precision"] or row["precision"],
        targets=row["target_modules"],
        dropout=float(row["dropout"]),
        phase="step",
    )
    return Job(plan_for(request, gpu_device(catalog.gpus()[row["gpu"]])).workload, row["implementation"])


def _against_the_paper(store: Snapshot) -> Iterable[Check]:
    for row in store.rows(EACH_MODEL_LEFT_OUT):
        if row["model"] in catalog.models():
            case = f"{row['model']} on {row['gpu']}"
            yield Check(PAPER_TIME, case, row["time_ms"], row["time_ms"] / row["ratio"] * row["factor"])
            yield Check(PAPER_MEMORY, case, row["peak_mib"], row["estimated_mib"])


def _against_public_runs(store: Snapshot, rows: Sequence[Row]) -> Iterable[Check]:
    """The time goes with the mean length, and the peak with the longest."""

    def estimate(row: Row, length: str) -> Row:
        workload, name = _public_job(row, row[length])
        workload_id = estimates.identified(workload)["workload_id"]
        return store.rows(DATA_SHEET, workload_id=workload_id, implementation=name, gpu=row["gpu"])[0]

    times: dict[tuple[str, ...], dict[bool, Check]] = {}
    for row in rows:
        job = row["source"], row["model"], row["gpu"], row["quantization"], f"{row['seq_len']} tokens"
        case = ", ".join([*job, row["implementation"]])
        if row["step_ms"]:
            yield (
                check := Check(TIME, case, float(row["step_ms"]), estimate(row, "mean_seq_len")["time_ms"])
            )
            times.setdefault(job, {})[IMPLEMENTATIONS[row["implementation"]].is_dora] = check
        comparable = row["peak_kind"] == "allocated" and row["source"] not in OWN_MODEL_CODE
        peak = estimate(row, "seq_len")["peak_mib"]
        yield Check(MEMORY if comparable else OTHER_MEMORY, case, float(row["peak_mib"]), peak)
    for names, pair in times.items():
        if len(pair) == 2:
            dora, lora = pair[True], pair[False]
            yield Check(
                RATIO, ", ".join(names), dora.measured / lora.measured, dora.estimated / lora.estimated
            )


def write(found: Sequence[Check]) -> None:
    with SHIPPED_CHECKS.open("w", encoding="utf-8", newline="") as file:
        rows = [(*check[:2], *(round(figure, 3) for figure in check[2:])) for check in found]
        csv.writer(file, lineterminator="\n").writerows([Check._fields, *rows])


def shipped() -> list[Check]:
    """As they came out when the shipped dry runs were made."""
    with SHIPPED_CHECKS.open(encoding="utf-8", newline="") as file:
        _header, *rows = csv.reader(file)
    return [Check(kind, case, *map(float, figures)) for kind, case, *figures in rows]


def summary(found: Sequence[Check]) -> list[dict[str, Any]]:
    rows = []
    for kind, target in TARGETS.items():
        errors = [check.error_percent for check in found if check.kind == kind]
        sizes = list(map(abs, errors))
        verdict = "none"
        if target and kind == TIME:
            verdict = f"median under {target}%: {'met' if statistics.median(sizes) < target else 'missed'}"
        elif target:
            misses = sum(size > target for size in sizes)
            verdict = f"within {target}%: {f'missed in {misses}' if misses else 'met'}"
        spread = f"{min(errors):+.1f}% to {max(errors):+.1f}%".replace("-", "−")
        rows.append(
            {"Against": kind, "Cases": len(errors), "Error": spread}
            | {"Median size": f"{statistics.median(sizes):.1f}%", "Target": verdict}
        )
    return rows


def stated_errors(found: Sequence[Check]) -> dict[str, float]:
    """What goes with every estimate. Times are judged by the fine-tunes, which nothing was calibrated on."""
    times = [abs(check.error_percent) for check in found if check.kind == TIME]
    peaks = [abs(check.error_percent) for check in found if check.kind in (MEMORY, PAPER_MEMORY)]
    return {
        "time_error_percent": round(statistics.median(times), 1),
        "worst_time_error_percent": round(max(times), 1),
        "memory_error_percent": round(max(peaks), 1),
    }
