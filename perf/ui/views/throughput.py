"""The frames of the Throughput page."""

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from perf.importers.parsed import TAG_PREFIX
from perf.spec.workload import IMPLIED, model_label
from perf.store.database import Snapshot
from perf.ui.kit import filters

PARAMETERS = ("training", "origin", "rate", "group", "label", "curve")
MAX_ROWS = 300
RATES = {
    "tflops_per_gpu": "TFLOP/s per GPU",
    "tokens_per_s_per_gpu": "Tokens/s per GPU",
    "reported_tflops_per_gpu": "Reported TFLOP/s per GPU",
}
UNITS = {"num_gpus": "{} GPUs", "seq_len": "{} tokens"}
CURVES = {"seq_len": "Sequence length", "num_gpus": "GPUs"}
TRAININGS = {"full": "Full training", "adapters": "LoRA and DoRA", "all": "All"}
COLUMNS = (
    *("model", "gpu", "precision", "implementation", "backend", "phase", "num_gpus", "seq_len", "batch"),
    *("global_batch", "grad_accum", "rank", "checkpointing", "source", "run_id"),
    *("dropout", "threads", *IMPLIED),
)
SERIES: tuple[str, ...] = (
    "model",
    "layers",
    "gpu",
    "precision",
    "implementation",
    "backend",
    "phase",
    "rank",
    "source",
)
SERIES += ("dropout", "threads", *IMPLIED)
MATCH = f"""{filters.MATCH} AND $origin IN ('all', source)
    AND $training IN ('all', if(implementation = 'full', 'full', 'adapters'))"""
# The user's own come first, in case there are too many.
PICKED = f"""
    SELECT run_id, workload_id, implementation, (SELECT count(*) FROM results WHERE {MATCH}) AS matches
    FROM results WHERE {MATCH}
    ORDER BY source = 'imported' DESC, source = 'measured' DESC, created_at DESC, run_id, workload_id,
        implementation
    LIMIT {MAX_ROWS}"""
WIDE = "SELECT * EXCLUDE (profile_ms) FROM throughput WHERE run_id IN $runs"
KEY = ["run_id", "workload_id", "implementation"]


def results(store: Snapshot, training: str, origin: str, chosen: Mapping[str, Sequence[str]]) -> pl.DataFrame:
    """With a column for each tag."""
    picked = pl.DataFrame(store.query(PICKED, {"training": training, "origin": origin, **chosen}))
    wide = pl.DataFrame(store.query(WIDE, {"runs": picked["run_id"].unique().to_list()}))
    frame = wide.join(picked, on=KEY).sort("source", "model", "gpu", "seq_len", "num_gpus", *KEY)
    tags = [entries or {} for entries in frame["tags"].to_list()]
    names = sorted({name for entries in tags for name in entries})
    return frame.with_columns(
        pl.Series(TAG_PREFIX + name, [entries.get(name) for entries in tags], pl.String) for name in names
    )


def groupable(frame: pl.DataFrame) -> list[str]:
    return [*COLUMNS, *(name for name in frame.columns if name.startswith(TAG_PREFIX))]


def telling_labels(frame: pl.DataFrame, group: str) -> list[str]:
    """The usual columns, of those that differ between rows."""
    usual = ("model", "gpu", "precision", "implementation", "phase", "num_gpus", "seq_len", "rank", *IMPLIED)
    return [name for name in usual if name != group and frame[name].n_unique() > 1] or ["model"]


def sentence(frame: pl.DataFrame) -> str:
    if frame.is_empty():
        return "No stored result matches this selection."
    rated = frame.filter(status="ok").drop_nulls("mfu").sort("mfu")
    if rated.is_empty():
        return f"None of these {len(frame)} results has an MFU. The table says why."
    best = rated.row(-1, named=True)
    return (
        f"By one count of FLOPs, MFU runs from {rated['mfu'][0]:.1%} to {best['mfu']:.1%} over the "
        f"{len(rated)} of {len(frame)} results where it is known. The best is {model_label(best)} on "
        f"{best['gpu']} ({best['source']}), at {best['tflops_per_gpu']:,.0f} TFLOP/s per GPU."
    )


def plotted(frame: pl.DataFrame, rate: str, group: str, labels: Sequence[str]) -> pl.DataFrame:
    """Under plain names: a tag's own may hold dots and brackets, which are syntax to a chart."""
    named = list(dict.fromkeys([group, *labels]))
    needed = dict.fromkeys([*named, *SERIES, *CURVES, *RATES, "mfu"])
    rows = frame.filter(status="ok").sort(pl.col(group), nulls_last=True, maintain_order=True)
    lines = [
        {
            "text": f"{', '.join(_fact(row, name) for name in named if row[name] is not None)} "
            f"({row['source']})",
            "group": _fact(row, group),
            "series": str([row[name] for name in SERIES]),
            "value": row[rate],
            "reported": row["reported_tflops_per_gpu"] if rate == "tflops_per_gpu" else None,
            **{name: row[name] for name in (*CURVES, "mfu")},
        }
        for row in rows[list(needed)].to_dicts()
    ]
    schema = dict.fromkeys(("text", "group", "series"), pl.String)
    numbers = dict.fromkeys(("value", "reported", *CURVES, "mfu"), pl.Float64)
    return pl.DataFrame(lines, schema | numbers).filter(
        pl.any_horizontal(pl.col("value", "reported").is_not_null())
    )


def _fact(row: Mapping[str, Any], name: str) -> str:
    if name == "model":
        return model_label(row)
    value, short = row[name], name.removeprefix(TAG_PREFIX)
    if value is None:
        return f"no {short}"
    return (
        str(value)
        if name in COLUMNS and isinstance(value, str)
        else UNITS.get(name, "{1} {0}").format(value, short)
    )


def table(frame: pl.DataFrame, extra: Sequence[str]) -> pl.DataFrame:
    always = ("model", "gpu", "precision", "source")
    return frame.select(
        pl.Series(
            "Model", [model_label(row) for row in frame.select("model", "layers").to_dicts()], pl.String
        ),
        pl.col("gpu").alias("GPU"),
        pl.col("precision", "source").name.map(str.capitalize),
        *(frame[name] for name in dict.fromkeys(extra) if name not in always),
        pl.col("tokens_per_s_per_gpu").alias("Tokens/s"),
        pl.col("reported_tflops_per_gpu").alias("Reported TFLOP/s"),
        pl.col("tflops_per_gpu").alias("Recomputed"),
        (100 * pl.col("mfu")).alias("MFU"),
        (100 * pl.col("hfu")).alias("HFU"),
        pl.col("why_blank").alias("Why a cell is blank"),
        pl.col("message").alias("Note"),
    )
