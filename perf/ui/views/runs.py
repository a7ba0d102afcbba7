"""Choosing a run and a workload within it, or an estimate."""

from collections.abc import Sequence

import polars as pl

from perf.store import estimated, runs
from perf.ui.kit import filters, link
from perf.ui.kit.data import snapshot
from perf.ui.kit.text import described
from perf.ui.views import kinds
from perf.workload.setting import Row
from perf.workload.settings import model_label

PARAMETERS = ("run", "workload", "hardware")
MAX_ESTIMATES = 200


def options(timed: bool = False) -> dict[str, str]:
    """Labels for the newest runs that pass the filters, and for the link's."""
    rows = runs.newest(snapshot(), filters.chosen(), link.values("run"), timed)
    return {row["run_id"]: _label(row) for row in rows}


def _label(row: Row) -> str:
    what = f"{row['size']} results on {row['gpu']}" if row["mixed"] else described(row)
    whose = "yours" if row["source"] == "measured" and not row["shipped"] else row["source"]
    return f"{what} · {whose} · {row['run_id']}"


def choose_workload(rows: Sequence[Row]) -> str:
    """Of those that pass the filters, and the link's. There is a control only where there is a choice."""
    named = link.values("workload")
    offered = [row for row in rows if filters.passes(row) or row["workload_id"] in named] or rows
    labels = {row["workload_id"]: f"{described(row)} · {row['workload_id'][:6]}" for row in offered}
    return link.select("workload", "Workload", labels) if len(labels) > 1 else str(next(iter(labels)))


def choose_result(rows: Sequence[Row]) -> list[Row]:
    """Those of a run's `rows` that belong side by side. An imported run may have one workload on two GPUs."""
    workload = choose_workload(rows)
    rows = [row for row in rows if row["workload_id"] == workload]
    named = link.values("hardware")
    offered = [row for row in rows if filters.passes(row) or row["gpu"] in named] or rows
    gpus = {row["gpu"] or "unknown": row["gpu"] for row in offered}
    name = (
        link.select("hardware", "Hardware", {gpu: gpu for gpu in gpus}) if len(gpus) > 1 else next(iter(gpus))
    )
    return [row for row in rows if row["gpu"] == gpus[name]]


def estimate_options() -> dict[str, str]:
    """Labels for the estimates that pass the filters, and for the link's. The usual job comes first."""
    jobs = pl.DataFrame(estimated.jobs(snapshot())).with_columns(estimate=kinds.ESTIMATE_ID)
    usual = pl.all_horizontal(pl.col(column).is_in(values) for column, values in kinds.FEATURED.items())
    passing = filters.passing(jobs).sort(
        pl.col("preset").is_null(), "fits", usual, descending=True, maintain_order=True
    )
    named = jobs.filter(pl.col("estimate").is_in(link.values("estimate")))
    return {
        row["estimate"]: f"{model_label(row)} on {row['gpu']} · {kinds.KINDS[row['preset']].title}"
        if row["preset"]
        else f"{described(row)} · yours · {row['workload_id'][:6]}"
        for row in pl.concat([passing.head(MAX_ESTIMATES), named]).to_dicts()
    }
