"""The frames of the size page: one set-up across ranks and tokens, and all set-ups by model and GPU."""

import statistics
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import polars as pl

from perf.spec.implementations import implementation
from perf.spec.workload import IMPLIED, model_label, settings_labels, tokens_label
from perf.store.database import Snapshot
from perf.store.schema import WORKLOAD
from perf.ui.views.comparisons import PAIRS, Selection, threads_label, with_interval

MAX_SETUPS, MAX_CELLS = 100, 400
# A set-up is all that is left of a comparison without its rank and its tokens.
SETUP = (
    *(name for name in WORKLOAD if name not in ("rank", "seq_len", "loss_tokens")),
    *("source", "gpu", "machine_id", "implementation", "backend", "threads"),
)
COLUMNS = ", ".join(f'"{name}"' for name in SETUP)
# Links hold a set-up's id, so what was added later leaves the ids of older set-ups as they were.
IN_THE_ID = ", ".join(
    f"nullif({name}, '{IMPLIED[name]}')" if name in IMPLIED else f'"{name}"'
    for name in SETUP
    if name != "threads"
)
SHORT_LOSS = "nullif(loss_tokens, seq_len)"
SETUPS = f"""{PAIRS},
    grouped AS (
        SELECT {COLUMNS}, {SHORT_LOSS} AS short_loss, count(*) AS cells, count(speedup) AS matched,
            sum(ln(speedup)) AS log_sum, max(created_at) AS newest, max(rank) AS max_rank,
            max(seq_len) AS max_tokens
        FROM pairs JOIN visible ON row_key = own_key WHERE rank > 0 AND seq_len > 0 GROUP BY ALL
    ),
    named AS (SELECT *, left(md5(concat_ws('|', {IN_THE_ID}, short_loss)), 8) AS id FROM grouped)
    SELECT * EXCLUDE (id),
        concat_ws('-', id, nullif(row_number() OVER (alike ORDER BY threads DESC, {COLUMNS}), 1)) AS setup,
        count(*) OVER alike > 1 AS threads_vary,
        coalesce(backend LIKE '%widened%', false) AS widened
    FROM named WINDOW alike AS (PARTITION BY id)
    ORDER BY cells DESC, widened, source = 'measured' DESC, newest DESC, setup"""
SAME_SETUP = " AND ".join(f'"{name}" IS NOT DISTINCT FROM ${name}' for name in SETUP)
CELLS = f"""
    WITH own_rows AS (
        FROM visible
        WHERE {SAME_SETUP} AND {SHORT_LOSS} IS NOT DISTINCT FROM $short_loss AND rank > 0 AND seq_len > 0
    ),
    base_rows AS (FROM visible WHERE implementation = $baseline AND model = $model),
    cells AS (
        SELECT arg_max(pair_key, (base_key IS NOT NULL, created_at)) AS pair_key
        FROM paired('own_rows', 'base_rows') GROUP BY rank, seq_len
        ORDER BY max(created_at) DESC, rank, seq_len LIMIT {MAX_CELLS}
    ),
    beside AS (FROM visible SEMI JOIN cells USING (pair_key))
    SELECT * EXCLUDE (row_key, pair_key, kind_key, profile_ms, operators, base_key, baseline)
    FROM paired('beside', 'base_rows')"""
MAP_KEYS = ("source", "implementation", "model", "layers", "gpu")


def setups(store: Snapshot, selection: Selection) -> pl.DataFrame:
    """Those with the most sizes first."""
    return pl.DataFrame(store.query(SETUPS, asdict(selection)))


def listed_setups(found: pl.DataFrame, wanted: list[str]) -> dict[str, dict[str, Any]]:
    """As many as a select box can take, with those `wanted`. Each reads as a workload without a size."""
    listed = found.filter((pl.int_range(pl.len()) < MAX_SETUPS) | pl.col("setup").is_in(wanted))
    sizeless = listed.with_columns(loss_tokens="short_loss", rank=None, seq_len=None)
    return {row["setup"]: row for row in sizeless.to_dicts()}


def setup_label(setup: Mapping[str, Any]) -> str:
    facts = [*settings_labels(setup), *([f"{setup['backend']} back end"] if setup["backend"] else [])]
    facts += [threads_label(setup["threads"])] if setup["threads_vary"] and setup["threads"] else []
    return (
        f"{setup['implementation']}: {model_label(setup)} on {setup['gpu']}, {', '.join(facts)} "
        f"({setup['source']}, {setup['cells']} {'size' if setup['cells'] == 1 else 'sizes'}, "
        f"{setup['setup']})"
    )


def cells(store: Snapshot, setup: Mapping[str, Any], baseline: str) -> pl.DataFrame:
    """Every implementation that ran beside the set-up's own, in the newest run of each size."""
    parameters = {name: setup[name] for name in (*SETUP, "short_loss")} | {"baseline": baseline}
    frame = with_interval(pl.DataFrame(store.query(CELLS, parameters)))
    return frame.sort("rank", "seq_len", "implementation")


def by_model_and_gpu(found: pl.DataFrame) -> pl.DataFrame:
    """Geometric means over `setups`, each with the settings of the largest as an example."""
    settings = [name for name in SETUP if name in WORKLOAD and name not in MAP_KEYS]
    means = found.group_by(*MAP_KEYS, "widened", maintain_order=True).agg(
        pl.col(settings).first(),
        rank=pl.col("max_rank").first(),
        seq_len=pl.col("max_tokens").first(),
        loss_tokens=pl.col("short_loss").first(),
        speedup=(pl.col("log_sum").sum() / pl.col("matched").sum()).exp().fill_nan(None),
        matched=pl.col("matched").sum(),
        total=pl.col("cells").sum(),
    )
    # Widened products gain from the CPU, not from fusion, so they count only where nothing else does.
    best = means.sort(pl.col("matched") == 0, "widened").unique(MAP_KEYS, keep="first")
    return best.sort(pl.col("source") != "measured", *MAP_KEYS)


def sentence(own: pl.DataFrame, setup: Mapping[str, Any], baseline: str) -> str:
    """`own` has the rows of the set-up's implementation."""
    place = f"{setup['source'].capitalize()} on {setup['gpu']} for {model_label(setup)}"
    timed = own.drop_nulls("speedup").sort("speedup").select("speedup", "rank", "seq_len").to_dicts()
    if not timed:
        return f"{place}: no size has times for both {baseline} and {setup['implementation']}."

    def at(row: Mapping[str, Any]) -> str:
        return f"{row['speedup']:.2f}× at rank {row['rank']} and {tokens_label(row['seq_len'])}"

    mean = statistics.geometric_mean(row["speedup"] for row in timed)
    spread = f", from {at(timed[0])} to {at(timed[-1])}" if len(timed) > 1 else ""
    losses = sum(row["speedup"] < 1 for row in timed)
    caveat = " Part of that is from widening emulated products, not from fusion." if setup["widened"] else ""
    return (
        f"{place}: {setup['implementation']} has {mean:.2f}× the speed of {baseline}, as a geometric mean "
        f"over {len(timed)} of {len(own)} sizes{spread}. It is slower at {losses or 'none'} of them.{caveat}"
    )


def with_pareto_front(cell: pl.DataFrame) -> pl.DataFrame:
    """A DoRA is on the front if no other is as good in both time and memory, and better in one."""
    points = cell.filter(status="ok").drop_nulls(["time_ms", "peak_mib"])
    rows = points.select("implementation", "time_ms", "peak_mib").rows()
    costs = [(time, peak) for name, time, peak in rows if implementation(name).is_dora]

    def beaten(time: float, peak: float) -> bool:
        return any(t <= time and p <= peak and (t, p) != (time, peak) for t, p in costs)

    front = [implementation(name).is_dora and not beaten(time, peak) for name, time, peak in rows]
    return points.with_columns(on_front=pl.Series(front, dtype=pl.Boolean))
