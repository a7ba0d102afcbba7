"""A person's imported LoRA and DoRA runs side by side, and what fusing would make of them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from perf import catalog
from perf.estimate import wording
from perf.estimate.jobs import BASELINE, LORA, OURS, OURS_WITH_DROPOUT
from perf.importers.completion import ANY_DORA
from perf.ui.kit.text import listed, title_of
from perf.workload.implementations import FULL_TRAINING
from perf.workload.setting import Row, as_text
from perf.workload.settings import IMPLIED, WORKLOAD_SETTINGS, settings_labels

IMPORTED, ESTIMATED = "imported", "estimated"
RATES = ("tokens_per_s_per_gpu", "samples_per_s", "time_ms")
MAX_RUNS = 8
# The estimate is of forward and backward passes or of whole steps: an adapter's optimizer costs little.
FLAGS = {
    s.column: name for name, s in WORKLOAD_SETTINGS.items() if name not in ("model", "phase", "optimizer")
}
COMPARED = (*FLAGS, "num_gpus", "global_batch")
# A length that was worked out from a count of tokens is a mean, and varies with the order of the data.
LENGTH_TOLERANCE = 0.03


@dataclass(frozen=True)
class Job:
    """The runs of one model on one GPU, the newest first."""

    runs: Sequence[Row]

    @property
    def rate(self) -> str:
        return max(RATES, key=lambda name: sum(bool(run[name]) for run in self.runs))

    @property
    def pair(self) -> tuple[Row | None, Row | None]:
        """The DoRA run that the estimate starts from, and a LoRA run of the same workload, or only one."""
        timed = [run for run in self.runs if run["status"] == "ok" and run[self.rate]]
        doras = [run for run in timed if run["implementation"] in (BASELINE, ANY_DORA)]
        loras = [run for run in timed if run["implementation"] == LORA]
        alike = [(dora, lora) for dora in doras for lora in loras if not differences(dora, lora)]
        return alike[0] if alike else (doras[0], None) if doras else (None, next(iter(loras), None))

    @property
    def anchor(self) -> Row | None:
        dora, lora = self.pair
        return dora or lora

    def cost(self, run: Row) -> float:
        """In proportion to a step's time."""
        return float(run[self.rate] if self.rate == "time_ms" else 1 / run[self.rate])


def model_of(run: Row) -> str:
    """The catalog's name for a hub id, an -Instruct twin or a folder."""
    return catalog.find(run["model"]) or catalog.resembling(run["model"]) or str(run["model"])


def jobs(frame: pl.DataFrame) -> dict[str, Job]:
    """By their titles, the latest import's first."""
    own = frame.filter(pl.col("implementation") != FULL_TRAINING, pl.col("phase").fill_null("step") == "step")
    own = own.filter(source=IMPORTED).sort("stored_at", "created_at", descending=True, maintain_order=True)
    runs: dict[str, list[Row]] = {}
    for run in own.to_dicts():
        runs.setdefault(f"{model_of(run)} on {run['gpu']}", []).append(_with_accumulation(run))
    return {title: Job(rows[:MAX_RUNS]) for title, rows in runs.items()}


def _with_accumulation(run: dict[str, Any]) -> dict[str, Any]:
    """The Trainer's files give the whole batch, and not how many micro-batches make it."""
    if run["batch"] and run["global_batch"] and not run["grad_accum"]:
        run["grad_accum"] = run["global_batch"] // (run["batch"] * (run["num_gpus"] or 1)) or None
    return run


def differences(one: Row, other: Row, columns: Sequence[str] = COMPARED) -> list[str]:
    """Of the settings that both give. A base that is not said to be quantized is not."""

    def differ(column: str) -> bool:
        unsaid = IMPLIED[column] if column == "quantization" else None
        first, second = (unsaid if row[column] is None else row[column] for row in (one, other))
        if column == "seq_len" and first and second:
            return not math.isclose(first, second, rel_tol=LENGTH_TOLERANCE)
        return None not in (first, second) and first != second

    return list(filter(differ, columns))


def estimate_flags(run: Row) -> dict[str, Any]:
    """Of `dorabench estimate`. What the run does not give is as in the typical fine-tune."""
    known = {
        name: run[column] for column, name in FLAGS.items() if run[column] not in (None, IMPLIED.get(column))
    }
    return {"model": model_of(run), "preset": "typical", **known}


def closest(estimates: Sequence[Row], run: Row) -> dict[str, Row]:
    """The dry runs of the workload that is most like the run's, by implementation."""
    workloads: dict[str, dict[str, Row]] = {}
    for row in estimates:
        if not differences(row, run, ["quantization", "layers"]) and row["preset"] != "paper":
            workloads.setdefault(row["workload_id"], {})[row["implementation"]] = row
    whole = [rows for rows in workloads.values() if rows.keys() >= {BASELINE, LORA, OURS}]
    return min(
        whole,
        key=lambda rows: (len(differences(rows[OURS], run, list(FLAGS))), not rows[OURS]["preset"]),
        default={},
    )


def _spans_both(job: Job, estimate: Mapping[str, Row]) -> bool:
    dora, lora = job.pair
    is_slower = estimate[BASELINE]["time_ms"] > estimate[LORA]["time_ms"]
    return bool(dora and lora and is_slower and job.cost(dora) > job.cost(lora))


def projected(job: Job, estimate: Mapping[str, Row]) -> dict[str, float]:
    """A cost for each implementation that has not been run: the dry run's proportions, on the user's figures.

    With both runs, only the gap between them is scaled, so that what they share, such as loading data, stays.
    """
    (dora, lora), anchor = job.pair, job.anchor
    if not (estimate and anchor):
        return {}
    times = {name: row["time_ms"] for name, row in estimate.items()}
    ran = {
        run["implementation"] for run in job.runs if run["status"] == "ok" and not differences(run, anchor)
    }
    wanted = [
        name for name in (*[BASELINE] * (not dora), OURS, OURS_WITH_DROPOUT) if name in times.keys() - ran
    ]
    if anchor["dropout"] == 0:  # both formulas are then the same code
        wanted = [name for name in wanted if name != OURS_WITH_DROPOUT]
    if dora and lora and _spans_both(job, estimate):
        gap = (job.cost(dora) - job.cost(lora)) / (times[BASELINE] - times[LORA])
        # Never a larger lead over LoRA than the dry run's own, however wide the user's gap.
        floors = {name: job.cost(lora) * min(1, times[name] / times[LORA]) for name in wanted}
        return {
            name: max(floors[name], job.cost(lora) + gap * (times[name] - times[LORA])) for name in wanted
        }
    return {name: job.cost(anchor) * times[name] / times[BASELINE if dora else LORA] for name in wanted}


def _method(run: Row) -> str:
    return "DoRA" if run["implementation"] == ANY_DORA else title_of(run["implementation"])


def lines(job: Job, estimate: Mapping[str, Row]) -> pl.DataFrame:
    """A row for each run and each estimate."""
    reference, lora = job.anchor or job.runs[0], job.pair[1]
    varying = {column for run in job.runs for column in differences(run, reference)}
    named = len({(_method(run), *(run[c] for c in sorted(varying))) for run in job.runs}) < len(job.runs)
    rows: list[dict[str, Any]] = []
    for run in sorted(
        job.runs, key=lambda run: (bool(differences(run, reference)), run["implementation"] != LORA)
    ):
        facts = settings_labels({column: run[column] if column in varying else None for column in run})
        own_name = [run.get("tag:name") or run.get("tag:file")] * named
        value = run[job.rate] if run["status"] == "ok" else None
        rows.append(
            {
                "text": ", ".join(filter(None, [_method(run), *facts, *own_name])),
                "implementation": run["implementation"],
                "kind": {"ok": IMPORTED, "oom": "out of memory"}.get(run["status"], "failed"),
                "value": value,
                "time_ms": run["time_ms"],
                "vs_lora": job.cost(run) / job.cost(lora)
                if lora and value and not differences(run, lora)
                else None,
                "peak_gib": run["peak_mib"] and run["peak_mib"] / 1024,
            }
        )
    for name, cost in projected(job, estimate).items():
        rows.append(
            {
                "text": f"{title_of(name)} (estimate)",
                "implementation": name,
                "kind": ESTIMATED,
                "value": cost if job.rate == "time_ms" else 1 / cost,
                "time_ms": reference["time_ms"] and reference["time_ms"] * cost / job.cost(reference),
                "vs_lora": lora and cost / job.cost(lora),
            }
        )
    texts, numbers = ("text", "implementation", "kind"), ("value", "time_ms", "vs_lora", "peak_gib")
    return pl.DataFrame(rows, dict.fromkeys(texts, pl.String) | dict.fromkeys(numbers, pl.Float64))


def sentence(title: str, job: Job, estimate: Mapping[str, Row]) -> str:
    (dora, lora), costs = job.pair, projected(job, estimate)
    others = [run for run in job.runs if run["implementation"] == LORA and run["status"] == "ok"]
    if dora and lora:
        ratio = job.cost(dora) / job.cost(lora)
        text = f"For {title}, your DoRA run takes {ratio:.2f}× the time of your LoRA run."
    elif dora and others and (differing := differences(dora, others[0])):
        text = f"For {title}, your LoRA and DoRA runs differ in {listed(differing)}, so they give no ratio."
    else:
        missing = "LoRA" if dora else "DoRA"
        text = (
            f"For {title}, no {missing} run is imported to compare with."
            if job.anchor
            else f"Your runs of {title}."
        )
    if OURS not in costs or not job.anchor:
        return text

    def gain(name: str) -> str:
        speed = [f"{job.cost(dora) / costs[name]:.2f}× as fast"] if dora else []
        return ", at ".join([*speed, *([f"{costs[name] / job.cost(lora):.2f}× LoRA's time"] if lora else [])])

    text += f" Fused, DoRA would {'be' if dora else 'take'} an estimated {gain(OURS)}"
    return text + (
        f"; with adapter-only dropout, {gain(OURS_WITH_DROPOUT)}." if OURS_WITH_DROPOUT in costs else "."
    )


def notes(job: Job, estimate: Mapping[str, Row]) -> list[str]:
    """How the estimate came about."""
    run, row = job.anchor, estimate[OURS]
    assert run
    ratios = [
        f"{title_of(name)} {estimate[name]['time_ms'] / estimate[LORA]['time_ms']:.2f}×"
        for name in (BASELINE, OURS, OURS_WITH_DROPOUT)
        if name in estimate
    ]
    applied = "the gap between your two runs" if _spans_both(job, estimate) else f"your {_method(run)} run"
    said = [
        f"The estimate is of {row['model']} on one {row['gpu']}: {', '.join(settings_labels(row))}.",
        row["basis"],
        f"Its times, against LoRA's: {'; '.join(ratios)}. These proportions are applied to {applied}.",
    ]
    if differing := differences(run, row, list(FLAGS)):
        said.append(f"Your run differs from it in {listed(f'{c} ({as_text(run[c])})' for c in differing)}.")
    else:
        said += wording.memory_saved({name: one["peak_mib"] for name, one in estimate.items()}, row)
    said += ["Your DoRA is taken to be PEFT's."] * (run["implementation"] == ANY_DORA)
    said += ["Communication between GPUs is not modelled."] * ((run["num_gpus"] or 1) > 1)
    return [*said, wording.checked_error(row)]
