"""The frame behind a chart and its table: one implementation against its baseline, on one configuration."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import polars as pl

from perf.bench.workload import model_label, settings_labels
from perf.store.database import Store

SQL = Path(__file__).with_name("comparisons.sql").read_text(encoding="utf-8")


@dataclass(frozen=True)
class Selection:
    """An empty filter, and None, match everything."""

    source: str
    phase: str
    baseline: str
    implementations: Sequence[str]
    model: Sequence[str] = ()
    gpu: Sequence[str] = ()
    precision: Sequence[str] = ()
    rank: int | None = None
    run_id: str | None = None


def comparisons(store: Store, selection: Selection) -> pl.DataFrame:
    """Fastest first, but widened products last. `name` and `facts` together tell the rows apart."""
    table = store.query(SQL, asdict(selection)).drop_columns(["tags"])
    rows = table.to_pylist()
    several_machines = len({(row["gpu"], row["machine_id"]) for row in rows}) > len({r["gpu"] for r in rows})
    frame = pl.DataFrame(table).with_columns(
        name=pl.Series([model_label(row) for row in rows], dtype=pl.String),
        facts=pl.Series([_facts(row, several_machines) for row in rows], dtype=pl.List(pl.String)),
        widened=pl.col("backend").str.contains("widened").fill_null(False),
    )
    return frame.sort(pl.col("speedup").is_null(), "widened", maintain_order=True)


def shared_facts(frame: pl.DataFrame) -> list[str]:
    """What holds for every row, and can be said once."""
    first, *others = frame["facts"].to_list()
    return [fact for fact in first if all(fact in facts for facts in others)]


def _facts(row: Mapping[str, Any], several_machines: bool) -> list[str]:
    facts = settings_labels(row)
    if row["implementation"].startswith(("fused", "matmuls")) and row["backend"]:
        facts.append(f"{row['backend']} back end")
    if row["source"] == "measured" and not row["shipped"]:
        facts.append("local run")
    if several_machines and row["machine_id"]:
        facts.append(f"machine {row['machine_id'][:6]}")
    return facts
