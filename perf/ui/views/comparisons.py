"""The frame behind a chart and its table: one implementation against its baseline, on one configuration."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import polars as pl

from perf.spec.implementations import implementation
from perf.spec.workload import model_label, settings_labels
from perf.store.database import Snapshot, Store
from perf.store.schema import WORKLOAD

PAIRS = Path(__file__).with_name("comparisons.sql").read_text(encoding="utf-8")
# With too many, the slowest stay as well as the fastest, so that no loss is hidden.
SQL = f"""{PAIRS},
    kept AS MATERIALIZED (
        SELECT count(*) AS matches, unnest(list_distinct(list_concat(
            max_by(pairs, speedup, $most - $most // 2),
            min_by(pairs, speedup, $most // 2),
            min_by(pairs, own_key, $most // 2) FILTER (speedup IS NULL)
        )), recursive := true)
        FROM pairs GROUP BY origin
    )
    SELECT
        own.* EXCLUDE (row_key, pair_key, kind_key, profile_ms, operators),
        base.status AS baseline_status,
        base.time_ms AS baseline_time_ms,
        base.peak_mib AS baseline_peak_mib,
        base.message AS baseline_message,
        speedup,
        margin(own.relative_error, own.n, base.relative_error, base.n) AS margin,
        matches
    FROM visible AS own JOIN kept ON own.row_key = own_key LEFT
    JOIN visible AS base ON base.row_key = base_key"""
MAX_KEPT = 100_000
LABELLED = (*WORKLOAD, "implementation", "backend", "source", "shipped", "machine_id", "threads", "tags")


@dataclass(frozen=True)
class Selection:
    """An empty filter, and None, match everything."""

    source: str | None
    phase: str
    baseline: str
    implementations: Sequence[str]
    model: Sequence[str] = ()
    gpu: Sequence[str] = ()
    precision: Sequence[str] = ()
    rank: int | None = None
    run_id: str | None = None
    published_rank: int | None = None


def comparisons(store: Store | Snapshot, selection: Selection, most: int = MAX_KEPT) -> pl.DataFrame:
    """Fastest first, but widened products last. `name` and `facts` together tell the rows apart.

    Of more than `most` speedups of one source only the two ends are kept; `matches` counts all.
    """
    frame = with_interval(pl.DataFrame(store.query(SQL, asdict(selection) | {"most": most})))
    frame = frame.sort(-pl.col("speedup"), "model", "gpu", "workload_id", "implementation", nulls_last=True)
    rows = frame.select(LABELLED).to_dicts()
    varying = [name for name in ("machine_id", "threads") if _varies_on_one_gpu(frame, name)]
    frame = frame.with_columns(
        name=pl.Series([model_label(row) for row in rows], dtype=pl.String),
        facts=pl.Series([_facts(row, varying) for row in rows], dtype=pl.List(pl.String)),
        widened=pl.col("backend").str.contains("widened").fill_null(False),
    )
    return frame.sort(pl.col("speedup").is_null(), "widened", maintain_order=True)


def with_interval(frame: pl.DataFrame) -> pl.DataFrame:
    speedup, margin = pl.col("speedup"), pl.col("margin")
    return frame.with_columns(speedup_low=speedup / margin, speedup_high=speedup * margin).drop("margin")


def threads_label(threads: int) -> str:
    return "1 thread" if threads == 1 else f"{threads} threads"


def shared_facts(frame: pl.DataFrame) -> list[str]:
    """What holds for every row, and can be said once."""
    first, *others = frame["facts"].to_list()
    return [fact for fact in first if all(fact in facts for facts in others)]


def _varies_on_one_gpu(frame: pl.DataFrame, column: str) -> bool:
    known = frame.drop_nulls(column)
    return known.n_unique(["gpu", column]) > known["gpu"].n_unique()


def _facts(row: Mapping[str, Any], varying: Sequence[str]) -> list[str]:
    facts = settings_labels(row)
    if implementation(row["implementation"]).own_backend and row["backend"]:
        facts.append(f"{row['backend']} back end")
    if row["source"] == "measured" and not row["shipped"]:
        facts.append("local run")
    # Only a hub id or a folder can have real ones.
    if (weights := (row["tags"] or {}).get("weights")) and (weights != "random" or "/" in row["model"]):
        facts.append(f"{weights} weights")
    if "threads" in varying and row["threads"]:
        facts.append(threads_label(row["threads"]))
    if "machine_id" in varying and row["machine_id"]:
        facts.append(f"machine {row['machine_id'][:6]}")
    return facts
