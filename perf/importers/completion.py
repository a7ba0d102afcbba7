"""From what a file says to whole rows: --set fills its gaps, and rates become rates per GPU."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from perf.errors import InputError
from perf.importers import gpus, names, values
from perf.importers.names import JOB_TOKENS, METHOD, TOKENS, UNSCOPED_TOKENS
from perf.importers.parsed import (
    ASSUMED_PREFIX,
    TAG_PREFIX,
    TYPES,
    WHERE,
    Options,
    ParsedFile,
    Question,
    Unanswered,
)
from perf.store.schema import SCHEMA, SCHEMA_VERSION, WORKLOAD
from perf.workload.implementations import FULL_TRAINING
from perf.workload.settings import IMPLIED, NF4

NEEDED, FOR_MFU = ("model", "gpu"), ("precision", "seq_len", "num_gpus")
INTERMEDIATE = (*names.ANY_FIGURE, METHOD, names.USES_DORA, names.IN_FOUR_BITS)
# A DoRA of which the file does not say whose it is. PEFT's is "peft".
ANY_DORA = "dora"
ROWS_AT_ONCE = 20_000
IS_OK = pl.col("status") == "ok"


class Lacking(Unanswered):
    def __init__(self, lacking: Mapping[str, str]) -> None:
        """`lacking` has, for each column, where or why it is needed."""
        flags = " ".join(f"--set {name}=..." for name in lacking)
        cause = f"it does not give {' or '.join(name + detail for name, detail in lacking.items())}"
        super().__init__(cause, advice=f"Add {flags}, or use --map for a column of a table")
        self.columns = list(lacking)


class Completion:
    """`rows` has all of the schema's columns but the tags, which have a column each."""

    def __init__(self, parsed: ParsedFile, settings: Mapping[str, str], now: datetime) -> None:
        if parsed.rows.is_empty():
            raise InputError(" ".join([f"it is {parsed.format} without any result.", *parsed.notes[1:]]))
        self.parsed, self.notes, self.questions = parsed, list(parsed.notes), list(parsed.questions)
        self.rows = with_every_column(parsed.rows)
        is_own = "source" in parsed.rows  # dorabench's own rows are whole already
        self._read_methods()
        self._apply(settings)
        self._fill(created_at=pl.lit(now), status=pl.lit("ok"))
        if not is_own:
            self._require()
            self._divide_totals()
            self._fill_method()
            self._fill(source=pl.lit("imported"), model=pl.lit("unknown"))
        self._derive()
        self.rows = self.rows.with_columns(schema_version=pl.lit(SCHEMA_VERSION, pl.Int64), shipped=False)
        if unknown := [name for name in FOR_MFU if self._count(IS_OK & pl.col(name).is_null())]:
            self.notes.append(f"Not given, and needed for an MFU: {', '.join(unknown)}.")

    def _count(self, condition: pl.Expr) -> int:
        return int(self.rows.select(condition.sum()).item())

    def _fill(self, **defaults: pl.Expr) -> None:
        self.rows = self.rows.with_columns(pl.coalesce(name, value) for name, value in defaults.items())

    def _read_methods(self) -> None:
        self.rows = with_methods(self.rows)
        is_adapter = pl.col("rank").is_not_null() | (pl.col("implementation") == "lora")
        by_switch = pl.when(names.USES_DORA).then(pl.lit("peft")).when(is_adapter & ~pl.col(names.USES_DORA))
        is_open = pl.col("implementation").is_null() | (pl.col("implementation") == "lora")
        self.rows = self.rows.with_columns(
            implementation=pl.coalesce(
                pl.when(is_open).then(by_switch.then(pl.lit("lora"))), "implementation"
            )
        )
        self._fill(quantization=pl.when(names.IN_FOUR_BITS).then(pl.lit(NF4)))

    def _apply(self, settings: Mapping[str, str]) -> None:
        """The file's own values come first, then --set, then what follows from the file."""
        given = typed_settings(settings)
        gpu = given.get("gpu")
        for own in self.rows["gpu"].drop_nulls().unique(maintain_order=True).head(100):
            if gpu in gpus.choices(own):
                self.rows = self.rows.with_columns(pl.col("gpu").replace(own, gpu))
        for name, value in given.items():
            if name not in self.rows:
                self.rows = self.rows.with_columns(pl.lit(None, pl.String).alias(name))
            literal = pl.lit(value, self.rows[name].dtype)
            if not name.startswith(TAG_PREFIX) and (kept := self._count(pl.col(name) != literal)):
                self.notes.append(f"--set {name} is not used for {kept:,} of the rows, which have their own.")
            self._fill(**{name: literal})
        assumed = {
            c.removeprefix(ASSUMED_PREFIX): pl.col(c)
            for c in self.rows.columns
            if c.startswith(ASSUMED_PREFIX)
        }
        self._fill(**assumed)
        self.rows = with_methods(self.rows)

        for own in self.rows["gpu"].drop_nulls().unique(maintain_order=True).head(100):
            if choices := gpus.choices(own):
                answers = {choice: Options({"gpu": choice}) for choice in choices}
                self.questions.append(
                    Question(f"Which {own} is it? Until that is said, it has no peak.", answers)
                )

    def _require(self) -> None:
        """A run that crashed may not have lived to log its configuration."""
        needed = {name: pl.lit(True) for name in NEEDED} | {"implementation": pl.col("rank").is_not_null()}
        lacking = {}
        for name, applies in needed.items():
            places = self.rows.select(
                pl.col(WHERE).filter(IS_OK & applies & pl.col(name).is_null())
            ).to_series()
            if len(places):
                lacking[name] = "" if len(places) == len(self.rows) else f" ({', '.join(places[:3])})"
        if lacking:
            raise Lacking(lacking)

    def _divide_totals(self) -> None:
        count, unscoped = pl.col("num_gpus"), pl.col(UNSCOPED_TOKENS)
        # Whichever reading agrees with the batch and the time.
        expected, tolerance = derived_rate(False), 0.25
        is_per_gpu = (count == 1) | ((unscoped / expected - 1).abs() < tolerance)
        is_total = (unscoped / count / expected - 1).abs() < tolerance
        is_alone = count.is_null() & (not self.parsed.several_gpus)
        self._fill(**{JOB_TOKENS: pl.when(is_alone | (is_total & ~is_per_gpu)).then(unscoped)})
        self._fill(**{TOKENS: pl.when(is_per_gpu).then(unscoped)})
        if self._count(unscoped.is_not_null() & pl.col(JOB_TOKENS).is_null() & pl.col(TOKENS).is_null()):
            self._ask_scope()

        totals = {TOKENS: JOB_TOKENS, names.TFLOPS: names.JOB_TFLOPS, "samples_per_s": names.GPU_SAMPLES}
        undivided = pl.any_horizontal(
            pl.col(c).is_null() & pl.col(total).is_not_null() for c, total in totals.items()
        )
        if self._count(undivided & count.is_null()):
            says_total = self.parsed.is_table and self._count(
                undivided & count.is_null() & unscoped.is_null()
            )
            if self.parsed.several_gpus or says_total:
                raise Lacking({"num_gpus": ", which a rate of the whole job is divided by"})
            self._fill(num_gpus=pl.when(undivided).then(1))
            self.notes.append(
                "It does not say how many GPUs the rate is of, so one is assumed. If more, set num_gpus."
            )
        if self._count(undivided & (count > 1)):
            self.notes.append("A rate of the whole job is divided by num_gpus.")
        # The total is kept, for when the number of GPUs is corrected.
        total = pl.when(pl.col(TOKENS).is_null()).then(pl.col(JOB_TOKENS).cast(pl.String))
        self.rows = self.rows.with_columns(total.alias(TAG_PREFIX + JOB_TOKENS))
        self._fill(
            **{TOKENS: pl.col(JOB_TOKENS) / count, names.TFLOPS: pl.col(names.JOB_TFLOPS) / count},
            samples_per_s=pl.col(names.GPU_SAMPLES) * count,
        )

    def _ask_scope(self) -> None:
        name = self.parsed.unscoped_name
        if not name:  # it follows from a count of tokens, which --map cannot name
            self.notes.append("It does not say whether its tokens are one GPU's, so it has no token rate.")
            return
        answers = {"one GPU's": TOKENS, "the whole job's": JOB_TOKENS}
        question = names.question(f"Is {name!r} one GPU's rate, or the whole job's?", name, answers)
        others = pl.any_horizontal(pl.col(c).is_not_null() for c in names.ANY_FIGURE if c != UNSCOPED_TOKENS)
        if self._count(IS_OK & ~others):
            raise Unanswered("it ran on several GPUs, and does not say what its token rate is of", [question])
        self.notes.append(f"{name} is not used where there are several GPUs.")
        self.questions.append(question)

    def _fill_method(self) -> None:
        is_unnamed = pl.col("implementation").is_null()
        if self._count(is_unnamed):
            self.notes.append(
                "Rows that name no method or implementation are stored as steps of full training. If they "
                "are not, set method to lora, dora or qlora."
            )
        self._fill(phase=pl.when(is_unnamed | pl.col(METHOD).is_not_null()).then(pl.lit("step")))
        self._fill(implementation=pl.lit(FULL_TRAINING))

    def _derive(self) -> None:
        self.rows = with_global_batch(self.rows)
        self._fill(**{TOKENS: derived_rate(False)})
        if self.parsed.is_table and self._count(pl.col(TOKENS).is_null() & derived_rate(True).is_not_null()):
            self.notes.append(
                "Tokens/s is batch × seq_len over the time, for one micro-batch unless grad_accum is set."
            )
            self._fill(**{TOKENS: derived_rate(True)})
        self.rows = self.rows.with_columns(workload_id=workload_ids(self.rows))


def gaps(parsed: ParsedFile, columns: Iterable[str], settings: Mapping[str, str]) -> list[str]:
    """Those of `columns` that neither the file nor `settings` give for some finished run."""
    if "source" in parsed.rows:
        return []
    rows = with_methods(with_every_column(parsed.rows)).filter(IS_OK.fill_null(True))
    rows = rows.with_columns(
        pl.coalesce(name.removeprefix(ASSUMED_PREFIX), name)
        for name in rows.columns
        if name.startswith(ASSUMED_PREFIX)
    )
    by_switch = pl.when(pl.col(names.USES_DORA).is_not_null()).then(pl.lit("lora"))
    rows = rows.with_columns(pl.coalesce("implementation", by_switch))
    return [name for name in columns if rows[name].null_count() and name not in typed_settings(settings)]


def with_every_column(rows: pl.DataFrame) -> pl.DataFrame:
    lacking = [name for name in dict.fromkeys((*TYPES, *INTERMEDIATE)) if name not in rows and name != "tags"]
    return rows.with_columns(pl.lit(None, values.kind_of(name)).alias(name) for name in lacking)


def typed_settings(settings: Mapping[str, str]) -> dict[str, Any]:
    given = {n: text if n.startswith(TAG_PREFIX) else values.setting(n, text) for n, text in settings.items()}
    implied = {"num_gpus": gpus.count(settings.get("gpu", ""))}
    if text := given.get(METHOD):
        implied |= _method(text) or {TAG_PREFIX + METHOD: text}
    if given.get("implementation") in ("qlora", "qdora"):
        implied |= _method(given.pop("implementation"))
    return {name: value for name, value in (implied | given).items() if value is not None}


def _method(text: str) -> dict[str, Any]:
    """The columns that a method's name gives. "ZeRO-3" or "SFT" gives none."""
    text = text.lower()
    if re.fullmatch(r"fft|full([\W_]*(fine[\W_]*tun\w+|ft|sft|training|param\w*))?", text):
        return {"implementation": FULL_TRAINING}
    if not (found := re.search(r"(q-?)?([ld]ora)", text)) or re.search(r"\b(no|without|w/o) ", text):
        return {}
    rank = re.search(r"\b(?:r|rank) ?[=:-]? ?(\d{1,4})\b", text)
    return {
        "implementation": ANY_DORA if "dora" in text else "lora",
        "quantization": NF4 if found[1] or re.search(r"4[ -]?bit|nf4", text) else None,
        "rank": rank and int(rank[1]),
    }


def with_methods(rows: pl.DataFrame) -> pl.DataFrame:
    """LoRA, DoRA and QLoRA as an implementation and a quantization."""
    is_quantized = pl.col("implementation").is_in(["qlora", "qdora"])
    rows = rows.with_columns(
        pl.when(is_quantized).then("implementation").otherwise(METHOD).alias(METHOD),
        implementation=pl.when(~is_quantized).then("implementation"),
    )
    said = {text: _method(text) for text in rows[METHOD].drop_nulls().unique()}
    return rows.with_columns(
        pl.coalesce(c, pl.col(METHOD).replace_strict(known, default=None, return_dtype=TYPES[c]))
        for c in ("implementation", "quantization", "rank")
        if (known := {text: columns[c] for text, columns in said.items() if columns.get(c)})
    )


def with_global_batch(rows: pl.DataFrame) -> pl.DataFrame:
    """This and the next two are `schema.to_table`'s rules, for whole columns at once."""
    product = pl.col("batch") * pl.col("grad_accum") * pl.col("num_gpus")
    return rows.with_columns(pl.coalesce("global_batch", pl.when(pl.col("rank").is_not_null()).then(product)))


def derived_rate(from_batch: bool) -> pl.Expr:
    """Tokens/s per GPU. `from_batch` is for data-parallel runs that give only one GPU's batch."""
    length, time_ms = pl.col("seq_len"), pl.col("time_ms")
    if from_batch:
        is_data_parallel = (pl.col("implementation") != FULL_TRAINING) | (pl.col("num_gpus") == 1)
        own_batch = pl.when(pl.col("global_batch").is_null()).then(
            pl.col("batch") * pl.col("grad_accum").fill_null(1)
        )
        return pl.when(is_data_parallel).then(1000 * own_batch * length / time_ms)
    return pl.coalesce(1000 * pl.col("global_batch") / time_ms, "samples_per_s") * length / pl.col("num_gpus")


def workload_ids(rows: pl.DataFrame) -> pl.Series:
    entries = []
    for column in sorted(WORKLOAD):
        known = [value for value in rows[column].drop_nulls().unique() if value != IMPLIED.get(column)]
        if known:
            texts = [f'"{column}": {json.dumps(value)}' for value in known]
            entries.append(pl.col(column).replace_strict(known, texts, default=None, return_dtype=pl.String))
    documents = rows.select("{" + pl.concat_str(entries, separator=", ", ignore_nulls=True) + "}").to_series()
    distinct = documents.unique()
    return documents.replace_strict(distinct, digests(distinct, 16))


def digests(texts: Iterable[str], digits: int) -> pl.Series:
    return pl.Series([hashlib.sha256(text.encode()).hexdigest()[:digits] for text in texts], dtype=pl.String)


def to_table(rows: pl.DataFrame) -> pa.Table:
    """In the store's schema."""
    columns = [
        _tags(rows.select(pl.selectors.starts_with(TAG_PREFIX)), len(rows))
        if field.name == "tags"
        else pa.nulls(len(rows), field.type)
        if not rows[field.name].count()
        else rows[field.name].to_arrow(compat_level=pl.CompatLevel.oldest()).cast(field.type)
        for field in SCHEMA
    ]
    return pa.Table.from_arrays(columns, schema=SCHEMA)


def _tags(tags: pl.DataFrame, count: int) -> pa.ChunkedArray:
    kind = SCHEMA.field("tags").type
    if not tags.width:
        return pa.chunked_array([pa.array([{}] * count, kind)])
    keys, chunks = pa.array([name.removeprefix(TAG_PREFIX) for name in tags.columns]), []
    for part in tags.iter_slices(ROWS_AT_ONCE):
        row, column = np.nonzero(part.select(pl.all().is_not_null()).to_numpy())
        cells = pl.concat(part.get_columns()).gather(column * len(part) + row)
        offsets = np.searchsorted(row, np.arange(len(part) + 1)).astype(np.int32)
        texts = cells.to_arrow(compat_level=pl.CompatLevel.oldest()).cast(pa.string())
        chunks.append(pa.MapArray.from_arrays(offsets, keys.take(column), texts, kind))
    return pa.chunked_array(chunks, kind)
