"""A person's imported LoRA and DoRA runs side by side, and what fusing would make of them."""

import math
from collections.abc import Mapping, Sequence

import polars as pl
import streamlit as st

from perf import catalog
from perf.errors import InputError
from perf.estimate.wording import duration, listed
from perf.importers import gpus
from perf.ui import comparisons, job
from perf.ui.kit import link, report
from perf.ui.kit.text import described, title_of
from perf.ui.throughput import FIGURES, RATES
from perf.workload.implementations import ANY_DORA, DORA, LINEUPS, LORA
from perf.workload.setting import Row
from perf.workload.settings import IMPLIED, WORKLOAD_SETTINGS

BASELINE = LINEUPS[DORA].stock
SPEEDS = ("tokens_per_s_per_gpu", "samples_per_s", "time_ms")
SETTINGS = (s.column for name, s in WORKLOAD_SETTINGS.items() if name not in ("model", "phase", "optimizer"))
COMPARED = (*SETTINGS, "num_gpus", "global_batch")
# A length that was worked out from a count of tokens is a mean, and varies with the order of the data.
LENGTH_TOLERANCE = 0.03


def by_job(frame: pl.DataFrame) -> dict[str, list[Row]]:
    """The imported runs of each model on each GPU, the latest import's first."""
    own = frame.filter(
        pl.col("implementation").is_in([BASELINE, ANY_DORA, LORA]), source="imported", status="ok"
    )
    own = own.filter(pl.col("phase").fill_null("step") == "step", pl.any_horizontal(pl.col(SPEEDS) > 0))
    runs: dict[str, list[Row]] = {}
    for run in own.sort("stored_at", "created_at", descending=True, maintain_order=True).to_dicts():
        run["model"] = catalog.find(run["model"]) or catalog.resembling(run["model"]) or run["model"]
        # The Trainer's files give the whole batch, and not how many micro-batches make it.
        if run["batch"] and run["global_batch"] and not run["grad_accum"]:
            run["grad_accum"] = run["global_batch"] // (run["batch"] * (run["num_gpus"] or 1)) or None
        runs.setdefault(f"{run['model']} on {run['gpu']}", []).append(run)
    return runs


def differences(one: Row, other: Row) -> list[str]:
    """Of the settings that both give. A base that is not said to be quantized is not."""

    def differ(column: str) -> bool:
        unsaid = IMPLIED[column] if column == "quantization" else None
        first, second = (unsaid if row[column] is None else row[column] for row in (one, other))
        if column == "seq_len" and first and second:
            return not math.isclose(first, second, rel_tol=LENGTH_TOLERANCE)
        return None not in (first, second) and first != second

    return list(filter(differ, COMPARED))


def _estimated(run: Row, name: str) -> list[Row]:
    """Ours comes last. What the run does not give is as in the typical fine-tune."""
    linked = job.resolve(*job.of_row({**run, "implementation": name}))
    if rows := linked.comparisons(list(dict.fromkeys([linked.baseline, LORA, linked.ours]))):
        return rows
    choices = gpus.choices(run["gpu"] or "")
    raise InputError(f"The GPU may be {' or '.join(choices)}." if choices else linked.why_no_estimate())


def _sentence(own: Mapping[str, float], times: Mapping[str, float], unlike: Sequence[str]) -> str:
    if len(own) == 2:
        text = f"your DoRA run takes {own[BASELINE] / own[LORA]:.2f}× the time of your LoRA run."
        if times:
            text += f" The estimate for the same two is ≈{times[BASELINE] / times[LORA]:.1f}×."
    elif unlike:
        text = f"your LoRA and DoRA runs differ in {listed(unlike)}, so they give no ratio."
    else:
        text = f"no {'DoRA' if LORA in own else 'LoRA'} run is imported to compare with."
    if times:
        stock, *_, ours = times
        text += f" Fusing is estimated at ≈{times[stock] / times[ours]:.1f}× the speed of {title_of(stock)}."
    return text


def draw(jobs: Mapping[str, Sequence[Row]]) -> None:
    answer = st.container()
    title = link.select("tune", "Your runs of", {name: name for name in jobs}) if len(jobs) > 1 else min(jobs)
    rate = max(SPEEDS, key=lambda name: sum(bool(run[name]) for run in jobs[title]))
    loras = [run for run in jobs[title] if run[rate] and run["implementation"] == LORA]
    doras = [run for run in jobs[title] if run[rate] and run["implementation"] != LORA]
    alike = [{BASELINE: dora, LORA: lora} for dora in doras for lora in loras if not differences(dora, lora)]
    pair = alike[0] if alike else {BASELINE: doras[0]} if doras else {LORA: loras[0]}
    exponent = 1 if rate == "time_ms" else -1  # a cost is in proportion to a step's time
    own, estimates, notes = {name: run[rate] ** exponent for name, run in pair.items()}, [], []
    try:
        estimates = _estimated(*next((run, name) for name, run in pair.items()))
    except InputError as error:
        notes = [f"There is no estimate. {error} You can correct an import on the Import page."]
    # The run itself shows that the job fits.
    times = {row["implementation"]: row["estimate"].step_ms for row in estimates}
    with answer:
        unlike = differences(doras[0], loras[0]) if doras and loras else []
        report.answer(f"For {title}, {_sentence(own, times, unlike)}")

    def card(name: str) -> report.Figure:
        """An estimate is of a step, which a rate cannot be turned into without the run's own tokens."""
        estimate = f"≈{duration(times[name] / 1000)}" if name in times else ""
        if name not in own:
            return report.Figure(estimate, title_of(name), "A step, estimated", "estimated")
        source = f"{RATES[rate]}, imported.{estimate and f' A step is estimated at {estimate}.'}"
        return report.Figure(
            f"{FIGURES[rate][1]}".format(pair[name][rate]), title_of(name), source, "imported"
        )

    report.figures(list(map(card, dict.fromkeys([*own, *times]))))
    report.note(*notes)
    for row in estimates[-1:]:
        report.note(
            f"The estimate is of {described(row)}. Your DoRA is taken to be PEFT's.",
            comparisons.error_of(row),
        )
        job.draw_links(row["target"][1])
