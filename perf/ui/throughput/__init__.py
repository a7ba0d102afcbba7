"""The frames of the Throughput page."""

import re
from collections.abc import Sequence
from typing import Any

import polars as pl

from perf.estimate.wording import counted
from perf.importers.parsed import TAG_PREFIX
from perf.store import throughput as queries
from perf.store.database import Snapshot
from perf.store.runs import Filters
from perf.ui.kit import filters, link, report
from perf.ui.kit.text import column_title, span, title_of
from perf.workload.setting import Row, as_text
from perf.workload.settings import IMPLIED, model_label, tokens_label

PARAMETERS = ("training", "origin", "rate", "group", "label", "curve", "tune")
# The changes to a link after which nothing hides the latest import.
SHOWING_IMPORTS: dict[str, Any] = dict.fromkeys((link.CUT_OFF, *filters.LABELS, *PARAMETERS)) | {
    "origin": "imported"
}
RATES = {
    "tflops_per_gpu": "TFLOP/s per GPU",
    "tokens_per_s_per_gpu": "Tokens/s per GPU",
    "reported_tflops_per_gpu": "Reported TFLOP/s per GPU",
    "samples_per_s": "Samples/s of all GPUs",
    "time_ms": "Step time (ms)",
}
STAND_INS = ("samples_per_s", "time_ms")
NAMING_TAGS = ("tag:name", "tag:file")
CURVES = {"seq_len": "Sequence length", "num_gpus": "GPUs"}
TRAININGS = {"full": "Full training", "adapters": "LoRA and DoRA", "all": "All"}
SIZES = ("num_gpus", "seq_len", "batch", "global_batch", "grad_accum", "checkpointing")
# The results on one curve agree in these.
SERIES = ["model", "layers", "gpu", "precision", "implementation", "backend", "phase", "rank", "source"]
SERIES += ["dropout", "threads", *IMPLIED]
COLUMNS = (*SERIES, *SIZES, "run_id")
KEY = ["run_id", "workload_id", "implementation", "gpu"]
FIGURES = {
    "time_ms": ("Step (ms)", "{:,.1f}"),
    "samples_per_s": ("Samples/s", "{:,.2f}"),
    "tokens_per_s_per_gpu": ("Tokens/s", "{:,.0f}"),
    "reported_tflops_per_gpu": ("Reported TFLOP/s", "{:,.1f}"),
    "flops_convention": ("Counted as", None),
    "tflops_per_gpu": ("Recomputed TFLOP/s", "{:,.4g}"),
    "peak_tflops": ("Peak TFLOP/s", "{:,.4g}"),
    "mfu": ("MFU", "{:.1%}"),
    "hfu": ("HFU", "{:.1%}"),
}
CONVENTIONS = {
    "megatron": "Counted as megatron: the causal half of attention, and no recomputation.",
    "deepspeed": "Counted as deepspeed: all of attention, and recomputation too.",
    "unknown": "Counted as unknown: the source does not say how it counts.",
}
WARM_UP = re.compile(r"The first \d+ of \d+ logged steps .*?warm-up\.( Of the others, .*?kept\.)?")
MAX_NOTES = 20


def results(store: Snapshot, training: str, origin: str, chosen: Filters) -> pl.DataFrame:
    """With a column for each tag."""
    picked = pl.DataFrame(queries.picked(store, training, origin, chosen))
    wide = pl.DataFrame(queries.of_runs(store, picked["run_id"].unique().to_list()))
    frame = wide.join(picked, on=KEY, nulls_equal=True)
    frame = frame.sort("source", "model", "gpu", "seq_len", "num_gpus", *KEY[:-1])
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
    known = frame.with_columns(pl.col(name).fill_null(value) for name, value in IMPLIED.items())
    labels = [name for name in usual if name != group and known[name].n_unique() > 1]
    # Imported runs often differ in nothing that is known but their names.
    own = frame.filter(source="imported")
    if own.select(group, *labels).is_duplicated().any():
        labels += [name for name in NAMING_TAGS if name in own and own[name].n_unique() > 1][:1]
    return list(dict.fromkeys(labels)) or ["model"]


def fullest_rate(frame: pl.DataFrame) -> str:
    """The figure that most of the latest import has. Without imports, the first that any row has."""
    own = frame.filter(source="imported", status="ok")
    own = own.filter(pl.col("stored_at").eq_missing(pl.col("stored_at").max()))
    return max(RATES, key=lambda name: (own[name].count(), frame[name].count() > 0))


def in_natural_order(frame: pl.DataFrame, group: str) -> pl.DataFrame:
    """The user's imports first. A tag of 8 comes before one of 16, and GPT25B before GPT145B."""

    def key(value: Any) -> list[Any]:
        parts = re.split(r"(\d+(?:\.\d+)?(?:e[-+]?\d+)?)", str(value).lower())
        return [value is None, *(float(part) if place % 2 else part for place, part in enumerate(parts))]

    keys = list(zip(frame["source"] != "imported", map(key, frame[group]), strict=True))
    return frame[sorted(range(len(frame)), key=keys.__getitem__)] if keys else frame


def sentence(frame: pl.DataFrame, rate: str) -> str:
    if frame.is_empty():
        return "No stored result matches this selection."
    rated = frame.filter(status="ok").drop_nulls("mfu").sort("mfu")
    if rated.is_empty():
        return _without_mfu(frame, rate)
    best = rated.row(-1, named=True)
    return (
        f"By one count of FLOPs, MFU runs from {rated['mfu'][0]:.1%} to {best['mfu']:.1%} over the "
        f"{len(rated)} of {len(frame)} results where it is known. The best is {model_label(best)} on "
        f"{best['gpu']} ({best['source']}), at {best['tflops_per_gpu']:,.0f} TFLOP/s per GPU, of its "
        f"{best['precision']} peak of {best['peak_tflops']:,.0f}."
    )


def _without_mfu(frame: pl.DataFrame, rate: str) -> str:
    known = frame.filter(status="ok")[rate].drop_nulls()
    figures = f"{RATES[rate]}: {span(known, FIGURES[rate][1] or '{}')}. " if len(known) else ""
    which = f"None of these {len(frame)} results has an" if len(frame) > 1 else "This result has no"
    return f"{figures}{which} MFU. The notes under the table say why."


def plotted(frame: pl.DataFrame, rate: str, group: str, labels: Sequence[str]) -> pl.DataFrame:
    """Under plain names: a tag's own may hold dots and brackets, which are syntax to a chart."""
    named = list(dict.fromkeys([group, *labels]))
    needed = dict.fromkeys([*named, *SERIES, *CURVES, *RATES, "mfu", "peak_tflops"])
    rows = frame.filter(status="ok")
    source = " ({source})" if rows["source"].n_unique() > 1 or "published" in rows["source"] else ""

    def is_telling(row: Row, name: str) -> bool:
        return row[name] is not None and (name == group or row[name] != IMPLIED.get(name))

    lines = [
        {
            "text": ", ".join(_fact(row, name) for name in named if is_telling(row, name))
            + source.format(**row),
            "group": _fact(row, group),
            "series": str([row[name] for name in SERIES]),
            "value": row[rate],
            "reported": row["reported_tflops_per_gpu"] if rate == "tflops_per_gpu" else None,
            **{name: row[name] for name in (*CURVES, "mfu", "peak_tflops")},
        }
        for row in rows[list(needed)].to_dicts()
    ]
    schema = dict.fromkeys(("text", "group", "series"), pl.String)
    numbers = dict.fromkeys(("value", "reported", *CURVES, "mfu", "peak_tflops"), pl.Float64)
    return pl.DataFrame(lines, schema | numbers).filter(
        pl.any_horizontal(pl.col("value", "reported").is_not_null())
    )


def _fact(row: Row, name: str) -> str:
    if name == "model":
        return model_label(row)
    if name == "implementation":
        return title_of(row[name])
    value, short = row[name], name.removeprefix(TAG_PREFIX)
    if value is None:
        return f"no {short}"
    if name == "num_gpus":
        return counted(value, "GPU")
    if name == "seq_len":
        return tokens_label(value)
    is_a_word = name in (*COLUMNS, *NAMING_TAGS) and isinstance(value, str)
    return str(value) if is_a_word else f"{short} {as_text(value)}"


def draw_table(frame: pl.DataFrame, named: Sequence[str], rate: str) -> None:
    """What all rows share stands once, in the notes, and so do the reasons for blank cells."""
    rows = frame.with_columns(
        model=pl.Series([model_label(row) for row in frame.select("model", "layers").to_dicts()]),
        implementation=pl.Series(list(map(title_of, frame["implementation"]))),
        flops_convention=pl.when(pl.col("reported_tflops_per_gpu").is_not_null()).then(
            pl.col("flops_convention").fill_null("unknown")
        ),
    )
    settings = list(dict.fromkeys(["model", "gpu", "precision", *named, "source"]))
    shared = [name for name in settings if name != named[0] and rows[name].n_unique() == 1]
    # A step's time and samples/s compare only within one workload, so they stand in for a token rate.
    lacks_tokens = rows.filter(status="ok")["tokens_per_s_per_gpu"].null_count()
    figures = [name for name in FIGURES if name == rate or lacks_tokens or name not in STAND_INS]
    remarks = [_remark(row) for row in rows.select("why_blank", "message", "source", "status").to_dicts()]
    numbers = {text: place for place, text in enumerate(dict.fromkeys(filter(None, remarks)), 1)}

    columns = {column_title(name): rows[name] for name in settings if name not in shared}
    columns |= {FIGURES[name][0]: rows[name] for name in figures if rows[name].count()}
    columns |= {"Note": pl.Series(list(map(numbers.get, remarks)), dtype=pl.Int64)} if numbers else {}
    urls = link.urls(("result", link.of_result(row)) for row in frame[KEY].to_dicts())
    report.table(pl.DataFrame(columns), {title: form for title, form in FIGURES.values() if form}, urls)

    facts = ", ".join(_fact(frame.row(0, named=True), name) for name in shared if rows[name].count())
    report.note(facts and f"Every row: {facts}.", "Token rates and TFLOP/s are per GPU.")
    if frame["matches"][0] > len(frame):
        report.note(f"These are the newest {len(frame)} of {frame['matches'][0]:,}.")
    report.note(*(text for name, text in CONVENTIONS.items() if name in rows["flops_convention"]))
    for text, number in list(numbers.items())[:MAX_NOTES]:
        report.note(f"Note {number}: {text}")
    if len(numbers) > MAX_NOTES:
        report.note("Open a result for its own note.")


def _remark(row: Row) -> str:
    blank = f"Blank, as {row['why_blank']}." if row["why_blank"] else ""
    is_telling = row["source"] == "imported" or row["status"] != "ok"
    return f"{blank} {WARM_UP.sub('', row['message'] or '').strip() if is_telling else ''}".strip()
