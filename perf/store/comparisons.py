"""Implementations against their baseline: a list of pairs, and the set-ups that they form across sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from perf.store.database import Snapshot, Store
from perf.store.schema import WORKLOAD
from perf.workload.settings import IMPLIED

PAIRS = Path(__file__).with_name("pairs.sql").read_text(encoding="utf-8")
UNSHOWN = "row_key, pair_key, kind_key, profile_ms, operators"
# With too many, the slowest stay as well as the fastest, so that no loss is hidden.
COMPARISONS = f"""{PAIRS},
    kept AS MATERIALIZED (
        SELECT count(*) AS matches, unnest(list_distinct(list_concat(
            max_by(pairs, speedup, $most - $most // 2),
            min_by(pairs, speedup, $most // 2),
            min_by(pairs, own_key, $most // 2) FILTER (speedup IS NULL)
        )), recursive := true)
        FROM pairs GROUP BY origin
    )
    SELECT
        own.* EXCLUDE ({UNSHOWN}),
        $baseline AS baseline,
        base.status AS baseline_status,
        base.time_ms AS baseline_time_ms,
        base.peak_mib AS baseline_peak_mib,
        base.message AS baseline_message,
        valid_ms(lora.status, lora.time_ms) AS lora_time_ms,
        speedup,
        margin(own.relative_error, own.n, base.relative_error, base.n) AS margin,
        matches
    FROM visible AS own JOIN kept ON own.row_key = own_key
    LEFT JOIN visible AS base ON base.row_key = base_key
    LEFT JOIN (FROM visible WHERE implementation = 'lora') AS lora ON lora.pair_key = own.pair_key"""

MAX_CELLS = 400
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
            max(seq_len) AS max_tokens, bool_and(shipped OR source = 'published') AS given
        FROM pairs JOIN visible ON row_key = own_key WHERE rank > 0 AND seq_len > 0 GROUP BY ALL
    ),
    named AS (SELECT *, left(md5(concat_ws('|', {IN_THE_ID}, short_loss)), 8) AS id FROM grouped)
    SELECT * EXCLUDE (id),
        concat_ws('-', id, nullif(row_number() OVER (alike ORDER BY threads DESC, {COLUMNS}), 1)) AS setup,
        count(*) OVER alike > 1 AS threads_vary,
        coalesce(backend LIKE '%widened%', false) AS widened
    FROM named WINDOW alike AS (PARTITION BY id)
    ORDER BY given AND model LIKE 'linear-%', cells DESC, widened, source = 'measured' DESC, newest DESC,
        list_position($implementations, implementation) DESC, setup"""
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
    SELECT * EXCLUDE ({UNSHOWN}, base_key, baseline) FROM paired('beside', 'base_rows')"""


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
    run_ids: Sequence[str] = ()
    published_rank: int | None = None
    dropout: float | None = None
    quantization: str | None = None
    extras: bool = True  # the shipped single layers and widened products, which say little about a real job


def pairs(store: Store | Snapshot, selection: Selection, most: int) -> pa.Table:
    """Of more than `most` speedups of one source only the two ends are kept; `matches` counts all."""
    return store.query(COMPARISONS, asdict(selection) | {"most": most, "with_baseline": False})


def setups(store: Snapshot, selection: Selection) -> pa.Table:
    """Real models with the most sizes come first. The list is the same whatever the baseline."""
    return store.query(SETUPS, asdict(selection) | {"with_baseline": True})


def cells(store: Snapshot, setup: Mapping[str, Any], baseline: str) -> pa.Table:
    """Every implementation that ran beside the set-up's own, in the newest run of each size."""
    return store.query(CELLS, {name: setup[name] for name in (*SETUP, "short_loss")} | {"baseline": baseline})
