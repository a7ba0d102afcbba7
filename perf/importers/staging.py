"""An import as a whole: previewed, stored as one file or not at all, corrected and removed."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import polars as pl
import pyarrow as pa

from perf import locks
from perf.errors import InputError
from perf.importers import completion, dates, names, peaks, repeats, sources
from perf.importers.completion import Completion
from perf.importers.formats import own
from perf.importers.parsed import IDENTITY, TAG_PREFIX, NoFigure, Options, ParsedFile, Question
from perf.importers.repeats import NEW, PUBLISHED, REPLACES, STORED
from perf.store import imports
from perf.store.database import Store
from perf.workload.implementations import FULL_TRAINING

PREVIEWED = (
    *("run_id", "model", "gpu", "precision", "num_gpus", "seq_len", "implementation", "status", "time_ms"),
    *("tokens_per_s_per_gpu", "reported_tflops_per_gpu", "samples_per_s", "peak_mib", "rank", "quantization"),
)
LOCK = ["imports"]
TO_STORE = pl.col("outcome").is_in([NEW, REPLACES])


@dataclass(frozen=True)
class Prepared:
    """One source's rows, whole, before they are held against the store."""

    rows: pl.DataFrame
    notes: list[str]
    questions: list[Question] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    given: Sequence[str] = ()


@dataclass(frozen=True)
class Staged:
    prepared: Sequence[Prepared]
    replace: bool
    verdict: repeats.Verdict
    imports_then: list[dict[str, Any]]

    @property
    def preview(self) -> pl.DataFrame:
        """Every result in the files, and what becomes of it."""
        return self.verdict.rows.select("outcome", *PREVIEWED)

    @property
    def count(self) -> int:
        return int(self.verdict.rows.select(TO_STORE.sum()).item())

    def summary(self) -> str:
        rows = self.verdict.rows
        counts = {
            outcome: (rows["outcome"] == outcome).sum() for outcome in (NEW, REPLACES, STORED, PUBLISHED)
        }
        listed = ", ".join(f"{count} {outcome}" for outcome, count in counts.items() if count)
        failed = (rows["status"] != "ok").sum()
        return f"{len(rows)} result{'s' * (len(rows) > 1)}: {listed}." + f" {failed} of them failed." * bool(
            failed
        )


def parse_options(
    settings: Iterable[str], mapping: Iterable[str], decimal: str | None = None, order: str | None = None
) -> Options:
    if decimal not in (None, ".", ","):
        raise InputError(f"--decimal is . or , and not {decimal!r}.")
    if order not in (None, *dates.ORDERS):
        raise InputError(f"--dates is {' or '.join(dates.ORDERS)}, and not {order!r}.")
    return Options(_pairs(settings, "--set"), _pairs(mapping, "--map"), decimal, order)


def _pairs(texts: Iterable[str], flag: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        name, _, value = (part.strip() for part in text.partition("="))
        if not name or not value:
            raise InputError(f"{flag} takes column=value, not {text!r}.")
        if pairs.setdefault(names.target(name, flag), value) != value:
            raise InputError(f"{flag} gives {name} twice.")
    return pairs


def prepare_all(files: Iterable[sources.File], options: Options) -> tuple[list[Prepared], list[str]]:
    """With notes on what a folder holds besides. One file that cannot be used fails them all."""
    prepared, skipped = [], []
    for source in sources.gather(files):
        try:
            prepared.append(prepare(source.name, sources.read(source, options), options.settings))
        except InputError as error:
            if not (source.optional and isinstance(error, NoFigure)):
                cause = str(error).rstrip(".")
                raise InputError(f"{source.name} cannot be imported: {cause}. Nothing was stored.") from error
            skipped.append(f"{source.name} is left out: {error.cause}.")
    if not prepared:
        raise InputError(" ".join(["No file holds a result.", *skipped[:5], "Nothing was stored."]))
    return prepared, skipped


def prepare(name: str, parsed: ParsedFile, settings: Mapping[str, str]) -> Prepared:
    whole = Completion(parsed, settings, _now())
    rows, doubts = peaks.questioned(whole.rows)
    no_text = pl.lit(None, pl.String)
    if IDENTITY not in rows:  # dorabench's own runs keep their ids
        earlier = pl.col(f"{TAG_PREFIX}file") if f"{TAG_PREFIX}file" in rows else no_text
        file = pl.when(source="imported").then(pl.lit(name)).otherwise(earlier)
        rows = rows.with_columns(file.alias(f"{TAG_PREFIX}file"), own_id=no_text, group=no_text)
    else:
        if parsed.released_ids:
            ids = completion.digests(
                (repr([identity]) for identity in rows[IDENTITY]), repeats.RELEASED_DIGITS
            )
        else:
            ids = completion.digests(rows[IDENTITY].fill_null(""), repeats.DIGITS)
        rows = rows.with_columns(
            pl.lit(name).alias(f"{TAG_PREFIX}file"),
            pl.col("run_id").alias(f"{TAG_PREFIX}source_run_id"),
            own_id=pl.when(pl.col(IDENTITY).is_not_null()).then(repeats.ID_PREFIX + ids),
            # A run is on one kind of GPU, whatever its table says.
            group=pl.concat_str("run_id", pl.col("gpu").fill_null(""), separator="|"),
        ).drop(IDENTITY)
    notes = [f"{name} is {parsed.format}.", *whole.notes]
    return Prepared(rows, notes, whole.questions, doubts, list(completion.typed_settings(settings)))


def _now() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None)


def stage(prepared: Sequence[Prepared], store: Store, replace: bool = False) -> Staged:
    """Stores nothing."""

    def compared(place: int, rows: pl.DataFrame) -> pl.DataFrame:
        tags = {
            t: pl.col(TAG_PREFIX + t) if TAG_PREFIX + t in rows else pl.lit(None, pl.String)
            for t in repeats.TAGS
        }
        return rows.select(
            *dict.fromkeys([*repeats.COMPARED, "own_id"]),
            group=f"{place}|" + pl.col("group"),
            mean_ms=pl.coalesce(pl.col("samples_ms").list.mean(), "time_ms"),
            **tags,
        )

    listing = imports.listing(store)
    rows = pl.concat(compared(place, one.rows) for place, one in enumerate(prepared))
    here = pl.DataFrame(imports.comparable_rows(store, repeats.COMPARED, repeats.TAGS))
    given = {column for one in prepared for column in one.given}
    return Staged(prepared, replace, repeats.judge(rows, here, given, replace), listing)


def commit(staged: Staged, store: Store) -> tuple[Staged, str | None]:
    """What was stored, and the import's id: None if nothing was new. Imports at once take turns."""
    with locks.holding(LOCK):
        if imports.listing(store) != staged.imports_then:
            staged = stage(staged.prepared, store, staged.replace)
        if not staged.count:
            return staged, None
        verdicts = staged.verdict.rows.select(*repeats.KEY, "outcome")
        keys = verdicts.filter(TO_STORE).select(
            pl.concat_str(repeats.KEY, ignore_nulls=True).sort().str.join()
        )
        import_id = completion.digests(keys.to_series(), 10)[0]
        # A preview may be hours old, and a link's cut-off goes by when rows were stored.
        origin = {"import_id": pl.lit(import_id), "stored_at": pl.lit(_now())}
        tables, start = [], 0
        for one in staged.prepared:
            own_verdicts = verdicts.slice(start, len(one.rows)).select("run_id", "outcome")
            rows = one.rows.with_columns(*own_verdicts, **origin).filter(TO_STORE)
            tables.append(completion.to_table(rows))
            start += len(one.rows)
        imports.write(import_id, pa.concat_tables(tables))
        imports.drop_runs(store, staged.verdict.replaced, but_from=import_id)
        return staged, import_id


def remove(import_id: str) -> None:
    with locks.holding(LOCK):
        imports.remove(import_id)


def correct(import_id: str, settings: Mapping[str, str], file: str | None = None) -> list[str]:
    """Overrides columns of a stored import, or of its rows from one file. Returns notes."""
    given = completion.typed_settings(settings)
    given.pop(names.METHOD, None)
    if given.get("implementation") == FULL_TRAINING:  # a rank would have its FLOPs counted as an adapter's
        given |= dict.fromkeys(("rank", "dropout", "target_modules"))
    if fixed := [name for name in given if name in (*names.FIGURES, "run_id", "samples_ms")]:
        raise InputError(f"{fixed[0]} cannot be corrected. Import the file again, with --replace.")
    with locks.holding(LOCK):
        rows = completion.with_every_column(own.frame_of_stored(imports.read(import_id)))
        chosen = rows["source"] == "imported"
        chosen &= rows[f"{TAG_PREFIX}file"].eq_missing(file) if file and chosen.any() else True
        if not given or not chosen.any():
            raise InputError(
                "There is nothing to correct: give a value with --set. Measured runs stay as they are."
            )
        changed, doubts = peaks.questioned(_corrected(rows.filter(chosen), given))
        rows = pl.concat([changed, rows.filter(~chosen)], how="diagonal_relaxed")
        if rows.select(repeats.KEY).is_duplicated().any():
            raise InputError("That would make two results of one run alike. Nothing was changed.")
        imports.write(import_id, completion.to_table(rows))
    return doubts


def _corrected(rows: pl.DataFrame, given: Mapping[str, Any]) -> pl.DataFrame:
    """What was worked out from the old values is worked out again."""
    rate, total = pl.col(names.TOKENS), TAG_PREFIX + names.JOB_TOKENS
    derived = [completion.derived_rate(from_batch) for from_batch in (False, True)]
    was_derived = pl.any_horizontal(rate.is_close(one) for one in derived).fill_null(False)
    product = pl.col("batch") * pl.col("grad_accum") * pl.col("num_gpus")
    from_total = pl.col(total).cast(pl.Float64, strict=False) if total in rows else pl.lit(None, pl.Float64)
    has_steps = pl.col("n").is_not_null() & rate.is_not_null()  # a log's own rate may agree with the batch
    rows = rows.with_columns(
        pl.when(~was_derived | (has_steps & ("seq_len" not in given))).then(rate).alias(names.TOKENS),
        pl.when(pl.col("global_batch").ne_missing(product) | pl.col("rank").is_null()).then("global_batch"),
        pl.col("message").str.replace(rf" ?{re.escape(peaks.MESSAGE)}", "").replace("", None),
        from_batch=rate.is_close(derived[1]),
    )
    rows = rows.with_columns(
        pl.lit(value, rows.schema.get(name)).alias(name) for name, value in given.items()
    )
    rows = completion.with_global_batch(rows).with_columns(
        pl.coalesce(
            from_total / pl.col("num_gpus"), rate, derived[0], pl.when("from_batch").then(derived[1])
        ).alias(names.TOKENS)
    )
    return rows.with_columns(workload_id=completion.workload_ids(rows))
