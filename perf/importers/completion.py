"""From what a file says to whole rows: --set fills its gaps, and rates become rates per GPU."""

import re
import unicodedata
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import polars as pl

from perf.errors import InputError
from perf.importers import gpus, names, peaks, questions, values
from perf.importers.names import JOB_TOKENS, METHOD, TOKENS, UNSCOPED_TOKENS
from perf.importers.parsed import (
    ASSUMED_PREFIX,
    TAG_PREFIX,
    TRAINABLE,
    WHERE,
    Options,
    ParsedFile,
    Question,
    Unanswered,
)
from perf.store.schema import SCHEMA, SCHEMA_VERSION, WORKLOAD, workload_id
from perf.workload.implementations import ANY_DORA, FULL_TRAINING
from perf.workload.settings import NF4

NEEDED, FOR_MFU = ("model", "gpu"), ("precision", "seq_len", "num_gpus")
INTERMEDIATE = (*names.ANY_FIGURE, METHOD, names.USES_DORA, names.IN_FOUR_BITS)
IS_OK = pl.col("status") == "ok"


class Lacking(Unanswered):
    def __init__(self, lacking: Mapping[str, str]) -> None:
        """`lacking` has, for each column, where or why it is needed."""
        flags = " ".join(f"--set {name}=..." for name in lacking)
        cause = f"it does not give {' or '.join(name + detail for name, detail in lacking.items())}"
        super().__init__(cause, advice=f"Add {flags}, or use --map for a column of a table")
        self.columns = list(lacking)


class Prepared:
    """One source's whole rows, with all of the schema's columns, and a column for each tag."""

    def __init__(self, name: str, parsed: ParsedFile, settings: Mapping[str, str]) -> None:
        if parsed.rows.is_empty():
            raise InputError(" ".join([f"it is {parsed.format} without any result.", *parsed.notes[1:]]))
        self.name, self.parsed, self.given = name, parsed, typed_settings(settings)
        self.notes, self.questions = [f"{name} is {parsed.format}.", *parsed.notes], list(parsed.questions)
        self.rows = with_settings(parsed.rows, self.given)
        self._fill(created_at=pl.lit(now()), schema_version=pl.lit(SCHEMA_VERSION), shipped=pl.lit(False))
        self._remark_on_settings()
        if "source" not in parsed.rows:  # dorabench's own rows are whole already
            self._require()
            self._divide_totals()
            self._fill_method()
            self._fill(source=pl.lit("imported"), model=pl.lit("unknown"))
        self.rows = with_derived(self.rows)
        if parsed.is_table and self._count(pl.col(TOKENS).is_null() & rate_from_batch().is_not_null()):
            self.notes.append("Tokens/s is batch × seq_len over the time, times any grad_accum.")
            self._fill(**{TOKENS: rate_from_batch()})
        if unknown := [column for column in FOR_MFU if self._count(IS_OK & pl.col(column).is_null())]:
            self.notes.append(f"Not given, and needed for an MFU: {', '.join(unknown)}.")
        self.doubts = peaks.doubts(self.rows)

    def _count(self, condition: pl.Expr) -> int:
        return int(self.rows.select(condition.sum()).item())

    def _fill(self, **defaults: pl.Expr) -> None:
        self.rows = self.rows.with_columns(pl.coalesce(name, value) for name, value in defaults.items())

    def _remark_on_settings(self) -> None:
        for name, value in self.given.items():
            if kept := self._count(pl.col(name) != pl.lit(value, self.rows[name].dtype)):
                self.notes.append(f"--set {name} is not used for {kept:,} of the rows, which have their own.")
        for gpu in filter(gpus.choices, self.rows["gpu"].drop_nulls().unique(maintain_order=True).head(100)):
            answers = {choice: Options({"gpu": choice}) for choice in gpus.choices(gpu)}
            self.questions.append(Question(f"Which {gpu} is it? Until then it has no peak.", answers))

    def _require(self) -> None:
        """A run that crashed may not have lived to log its configuration."""
        has_adapter = pl.coalesce("rank", f"^{TRAINABLE}$").is_not_null()
        needed = dict.fromkeys(NEEDED, IS_OK) | {"implementation": IS_OK & has_adapter}
        lacking = {}
        for name, applies in needed.items():
            places = self.rows.filter(applies, pl.col(name).is_null())[WHERE].to_list()
            if places:
                lacking[name] = "" if len(places) == len(self.rows) else f" ({names.listed(places, 3)})"
        if lacking:
            raise Lacking(lacking)

    def _divide_totals(self) -> None:
        count, unscoped = pl.col("num_gpus"), pl.col(UNSCOPED_TOKENS)
        # Whichever reading agrees with the batch and the time.
        is_per_gpu = (count == 1) | unscoped.is_close(rate_from_global_batch(), rel_tol=0.25)
        is_total = ~is_per_gpu & (unscoped / count).is_close(rate_from_global_batch(), rel_tol=0.25)
        is_alone = count.is_null() & (not self.parsed.several_gpus)
        self._fill(**{JOB_TOKENS: pl.when(is_alone | is_total).then(unscoped)})
        self._fill(**{TOKENS: pl.when(is_per_gpu).then(unscoped)})
        if self._count(unscoped.is_not_null() & pl.col(JOB_TOKENS).is_null() & pl.col(TOKENS).is_null()):
            self._ask_scope()

        totals = {TOKENS: JOB_TOKENS, names.TFLOPS: names.JOB_TFLOPS, "samples_per_s": names.GPU_SAMPLES}
        undivided = pl.any_horizontal(pl.col(c).is_null() & pl.col(totals[c]).is_not_null() for c in totals)
        if self._count(uncounted := undivided & count.is_null()):
            says_total = self.parsed.is_table and self._count(uncounted & unscoped.is_null())
            if self.parsed.several_gpus or says_total:
                raise Lacking({"num_gpus": ", which a rate of the whole job is divided by"})
            self._fill(num_gpus=pl.when(undivided).then(1))
            self.notes.append("It gives no number of GPUs, so one is assumed. If more, set num_gpus.")
        if self._count(undivided & (count > 1)):
            self.notes.append("A rate of the whole job is divided by num_gpus.")
        # The total is kept, for when the number of GPUs is corrected.
        total = pl.when(pl.col(TOKENS).is_null()).then(pl.col(JOB_TOKENS).cast(pl.String))
        self.rows = self.rows.with_columns(total.alias(TAG_PREFIX + JOB_TOKENS))
        self._fill(**{TOKENS: pl.col(JOB_TOKENS) / count, names.TFLOPS: pl.col(names.JOB_TFLOPS) / count})
        self._fill(samples_per_s=pl.col(names.GPU_SAMPLES) * count)

    def _ask_scope(self) -> None:
        if not (name := self.parsed.unscoped_name):  # it follows from a count, which --map cannot name
            self.notes.append("It does not say whether its tokens are one GPU's, so it has no token rate.")
            return
        answers = {"one GPU's": TOKENS, "the whole job's": JOB_TOKENS}
        question = questions.about(name, f"Is {name!r} one GPU's rate, or the whole job's?", answers)
        if self._count(IS_OK & pl.coalesce(c for c in names.ANY_FIGURE if c != UNSCOPED_TOKENS).is_null()):
            raise Unanswered("it ran on several GPUs, and does not say what its token rate is of", [question])
        self.notes.append(f"{name} is not used where there are several GPUs.")
        self.questions.append(question)

    def _fill_method(self) -> None:
        is_unnamed = pl.col("implementation").is_null()
        if self._count(is_unnamed):
            self.notes.append("Without a method, it is stored as full training. If it is not, set method.")
        self._fill(phase=pl.when(is_unnamed | pl.col(METHOD).is_not_null()).then(pl.lit("step")))
        self._fill(implementation=pl.lit(FULL_TRAINING))


def now() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None)


def with_settings(rows: pl.DataFrame, given: Mapping[str, Any]) -> pl.DataFrame:
    """The file's own values come first, then those of --set, then what follows from the file."""
    kinds = {name: values.kind_of(name) for name in (*SCHEMA.names, *INTERMEDIATE) if name != "tags"}
    kinds |= {name: pl.String for name in given if name.startswith(TAG_PREFIX)}
    rows = _with_methods(rows.with_columns(pl.lit(None, kinds[c]).alias(c) for c in kinds if c not in rows))
    vague = [own for own in rows["gpu"].drop_nulls().unique() if given.get("gpu") in gpus.choices(own)]
    rows = rows.with_columns(pl.when(~pl.col("gpu").is_in(vague)).then("gpu"))
    rows = rows.with_columns(pl.coalesce(name, pl.lit(value, kinds[name])) for name, value in given.items())
    assumed = [name for name in rows.columns if name.startswith(ASSUMED_PREFIX)]
    rows = rows.with_columns(pl.coalesce(name.removeprefix(ASSUMED_PREFIX), name) for name in assumed)
    return rows.with_columns(pl.col("status").fill_null("ok"))


def typed_settings(settings: Mapping[str, str]) -> dict[str, Any]:
    given = {n: text if n.startswith(TAG_PREFIX) else values.setting(n, text) for n, text in settings.items()}
    implied = {"num_gpus": gpus.count(settings.get("gpu", ""))}
    if given.get("implementation") in ("qlora", "qdora"):
        given[METHOD] = given.pop("implementation")
    if text := given.get(METHOD):
        implied |= _method(text)
    return {name: value for name, value in (implied | given).items() if value is not None}


def _method(written: str) -> dict[str, Any]:
    """The columns that a method's name gives. A method that is not known keeps its name."""
    text = unicodedata.normalize("NFKC", written).lower().strip()
    if re.fullmatch(r"fft|full([\W_]*(fine[\W_]*tun\w+|ft|sft|training|param\w*))?", text):
        return {"implementation": FULL_TRAINING}
    found = re.search(r"(?<![a-z])(q-?)?[ld]ora(?![a-z])", text)
    if not found or re.search(r"\b(no|without|w/o) ", text):
        return {"implementation": text}
    rank = re.search(r"\b(?:r|rank) ?[=:-]? ?(\d{1,4})\b", text)
    return {
        "implementation": ANY_DORA if "dora" in text else "lora",
        "quantization": NF4 if found[1] or re.search(r"4[ -]?bit|nf4", text) else None,
        "rank": rank and int(rank[1]),
    }


def _with_methods(rows: pl.DataFrame) -> pl.DataFrame:
    """A method's name, and PEFT's switches, as an implementation and a quantization."""
    own, is_quantized = pl.col("implementation"), pl.col("implementation").is_in(["qlora", "qdora"])
    method = pl.when(is_quantized).then(own).otherwise(METHOD)
    rows = rows.with_columns(method.alias(METHOD), implementation=pl.when(~is_quantized).then(own))
    said = {text: _method(text) for text in rows[METHOD].drop_nulls().unique()}
    for column in ("implementation", "quantization", "rank"):
        if known := {text: columns[column] for text, columns in said.items() if columns.get(column)}:
            by_name = pl.col(METHOD).replace_strict(known, default=None, return_dtype=rows[column].dtype)
            rows = rows.with_columns(pl.coalesce(column, by_name))
    peft = pl.when(names.USES_DORA, own.fill_null("lora") == "lora").then(pl.lit("peft"))
    lora = pl.when(~pl.col(names.USES_DORA), pl.col("rank").is_not_null()).then(pl.lit("lora"))
    quantization = pl.coalesce("quantization", pl.when(names.IN_FOUR_BITS).then(pl.lit(NF4)))
    return rows.with_columns(quantization, implementation=pl.coalesce(peft, own, lora))


def with_derived(rows: pl.DataFrame) -> pl.DataFrame:
    """The rules of `schema.to_table`, for whole columns at once."""
    product = pl.col("batch") * pl.col("grad_accum") * pl.col("num_gpus")
    rows = rows.with_columns(pl.coalesce("global_batch", pl.when(pl.col("rank").is_not_null()).then(product)))
    workloads = rows.select(*WORKLOAD).unique()
    ids = workloads.with_columns(workload_id=pl.Series(map(workload_id, workloads.iter_rows(named=True))))
    rows = rows.drop("workload_id").join(ids, list(WORKLOAD), nulls_equal=True, maintain_order="left")
    return rows.with_columns(pl.coalesce(TOKENS, rate_from_global_batch()))


def rate_from_global_batch() -> pl.Expr:
    samples_per_s = pl.coalesce(1000 * pl.col("global_batch") / pl.col("time_ms"), "samples_per_s")
    return samples_per_s * pl.col("seq_len") * (1 - pl.col("padding").fill_null(0)) / pl.col("num_gpus")


def rate_from_batch() -> pl.Expr:
    """Tokens/s per GPU, of data-parallel runs that give only one GPU's batch."""
    is_data_parallel = (pl.col("implementation") != FULL_TRAINING) | (pl.col("num_gpus") == 1)
    tokens = pl.col("batch") * pl.col("grad_accum").fill_null(1) * pl.col("seq_len")
    return pl.when(is_data_parallel, pl.col("global_batch").is_null()).then(1000 * tokens / pl.col("time_ms"))
