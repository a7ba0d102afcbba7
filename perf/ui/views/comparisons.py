"""The frame behind a chart and its table: one implementation against its baseline, on one configuration."""

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from perf.store.comparisons import Selection, pairs
from perf.store.database import Snapshot, Store
from perf.store.schema import WORKLOAD
from perf.workload.implementations import implementation
from perf.workload.settings import model_label, settings_labels

MAX_KEPT = 100_000
LABELLED = (*WORKLOAD, "implementation", "backend", "machine_id", "threads", "tags")


def comparisons(store: Store | Snapshot, selection: Selection, most: int = MAX_KEPT) -> pl.DataFrame:
    """Fastest first, but widened products last. `name` and `facts` together tell the rows apart.

    `origin` is the source, but "yours" for what was measured here.
    """
    frame = with_interval(pl.DataFrame(pairs(store, selection, most)))
    frame = frame.sort(-pl.col("speedup"), "model", "gpu", "workload_id", "implementation", nulls_last=True)
    rows = frame.select(LABELLED).to_dicts()
    varying = [name for name in ("machine_id", "threads") if _varies_on_one_gpu(frame, name)]
    own = (pl.col("source") == "measured") & ~pl.col("shipped")
    frame = frame.with_columns(
        name=pl.Series([model_label(row) for row in rows], dtype=pl.String),
        facts=pl.Series([_facts(row, varying) for row in rows], dtype=pl.List(pl.String)),
        widened=pl.col("backend").str.contains("widened").fill_null(False),
        origin=pl.when(own).then(pl.lit("yours")).otherwise("source"),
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
    # Only a hub id or a folder can have real ones.
    if (weights := (row["tags"] or {}).get("weights")) and (weights != "random" or "/" in row["model"]):
        facts.append(f"{weights} weights")
    if "threads" in varying and row["threads"]:
        facts.append(threads_label(row["threads"]))
    if "machine_id" in varying and row["machine_id"]:
        facts.append(f"machine {row['machine_id'][:6]}")
    return facts
