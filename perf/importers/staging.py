"""An import as a whole: previewed, stored as one file or not at all, corrected and removed."""

import json
import secrets
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from perf import locks
from perf.errors import InputError
from perf.estimate.wording import counted
from perf.importers import completion, dates, names, peaks, repeats, sources
from perf.importers.completion import Prepared
from perf.importers.formats import own
from perf.importers.parsed import IDENTITY, TAG_PREFIX, NoFigure, Options
from perf.importers.repeats import NEW, REPLACES
from perf.store import imports
from perf.store.database import Store
from perf.store.schema import WORKLOAD
from perf.workload.implementations import FULL_TRAINING

PREVIEWED = (
    *("run_id", "model", "gpu", "precision", "num_gpus", "seq_len", "implementation", "status", "time_ms"),
    *("tokens_per_s_per_gpu", "reported_tflops_per_gpu", "samples_per_s", "peak_mib", "rank", "quantization"),
)
LOCK, FILE = ["imports"], f"{TAG_PREFIX}file"
JUDGED = ("row", "outcome", "run_id", "content_id", "step_checksums", "replaces", "corrections")
TO_STORE = pl.col("outcome").is_in([NEW, REPLACES])


@dataclass(frozen=True)
class Staged:
    prepared: Sequence[Prepared]
    replace: bool
    imports_then: list[dict[str, Any]]
    to_store: pl.DataFrame
    rows: pl.DataFrame  # every result in the files as the store will have it, and what becomes of it

    @property
    def preview(self) -> pl.DataFrame:
        return self.rows.select("outcome", *PREVIEWED)

    @property
    def count(self) -> int:
        return len(self.to_store)

    def summary(self) -> str:
        counts = ", ".join(f"{count} {outcome}" for outcome, count in Counter(self.rows["outcome"]).items())
        text = f"{counted(len(self.rows), 'result')}: {counts}."
        if failed := (self.rows["status"] != "ok").sum():
            text += f" {failed} of them failed."
        unpaired = [column for column in (*WORKLOAD, "gpu") if self.rows[column].n_unique() > 1]
        if unpaired and len(self.prepared) > 1 and self.rows["run_id"].n_unique() == 1:
            text += (
                f" Only results with the same settings give a speedup. These differ in {', '.join(unpaired)}."
            )
        return text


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
            prepared.append(Prepared(source.name, sources.read(source, options), options.settings))
        except InputError as error:
            if not (source.optional and isinstance(error, NoFigure)):
                cause = str(error).rstrip(".")
                raise InputError(f"{source.name} cannot be imported: {cause}. Nothing was stored.") from error
            skipped.append(f"{source.name} is left out: {error.cause}.")
    if not prepared:
        raise InputError(" ".join(["No file holds a result.", *skipped[:5], "Nothing was stored."]))
    return prepared, skipped


def stage(prepared: Sequence[Prepared], store: Store, replace: bool = False) -> Staged:
    """Stores nothing."""
    listing, judged = imports.listing(store), repeats.judge(prepared, store, replace)
    rows = pl.concat([_with_origin(one) for one in prepared], how="diagonal_relaxed")
    rows = rows.with_columns(*judged.select(JUDGED)).filter(TO_STORE)
    # What the user has corrected holds for the result that replaces it, unless --set now says otherwise.
    given = {name for one in prepared for name in one.given}
    for text in rows["corrections"].drop_nulls().unique():
        is_meant = pl.col("corrections").eq_missing(text)
        kept = {name: value for name, value in json.loads(text).items() if name not in given}
        changed = _corrected(rows.filter(is_meant).with_columns(corrections=pl.lit("{}")), kept)
        rows = pl.concat([changed, rows.filter(~is_meant)], how="diagonal_relaxed").sort("row")
    is_here = pl.col("twin").is_not_null()
    shown = judged.with_columns(
        pl.when(is_here).then(f"{name}_twin").otherwise(name).alias(name) for name in repeats.COMPARED
    )
    shown = shown.update(rows.select("row", *repeats.COMPARED), on="row", include_nulls=True)
    return Staged(prepared, replace, listing, rows, shown)


def commit(staged: Staged, store: Store) -> tuple[Staged, str | None]:
    """What was stored, and the import's id: None if nothing was new. Imports at once take turns."""
    with locks.holding(LOCK):
        if imports.listing(store) != staged.imports_then:
            staged = stage(staged.prepared, store, staged.replace)
        if not staged.count:
            return staged, None
        import_id = secrets.token_hex(5)
        # A preview may be hours old, and a link's cut-off goes by when rows were stored.
        rows = staged.to_store.with_columns(import_id=pl.lit(import_id), stored_at=pl.lit(completion.now()))
        imports.write(import_id, own.stored_form(rows))
        return staged, import_id


def _with_origin(one: Prepared) -> pl.DataFrame:
    file = pl.when(source="imported").then(pl.lit(one.name)).alias(FILE)
    names_run = [pl.col("run_id").alias(f"{TAG_PREFIX}source_run_id")] if IDENTITY in one.rows else []
    return one.rows.with_columns(file, *names_run)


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
        rows = own.frame_of_stored(imports.read(import_id))
        chosen = rows["source"] == "imported"
        chosen &= rows[FILE].eq_missing(file) if file and chosen.any() else True
        if not given or not chosen.any():
            raise InputError("Nothing is corrected: give a value with --set. Measured runs stay as they are.")
        changed = _corrected(rows.filter(chosen), given)
        rows = pl.concat([changed, rows.filter(~chosen)], how="diagonal_relaxed")
        if rows.select(repeats.KEY).is_duplicated().any():
            raise InputError("That would make two results of one run alike. Nothing was changed.")
        imports.write(import_id, own.stored_form(rows))
    return peaks.doubts(changed)


def _corrected(rows: pl.DataFrame, given: Mapping[str, Any]) -> pl.DataFrame:
    """What was worked out from the old values is worked out again."""
    rate, by_batch = pl.col(names.TOKENS), completion.rate_from_batch()
    was_derived = rate.is_close(pl.coalesce(completion.rate_from_global_batch(), by_batch)).fill_null(False)
    is_logged = pl.col("n").is_not_null() & ("seq_len" not in given)  # its own rate may agree with the batch
    product = pl.col("batch") * pl.col("grad_accum") * pl.col("num_gpus")
    rows = rows.with_columns(
        pl.when(~was_derived | is_logged).then(rate),
        pl.when(pl.col("global_batch").ne_missing(product) | pl.col("rank").is_null()).then("global_batch"),
        was_by_batch=rate.is_close(by_batch),
    )
    rows = rows.with_columns(
        pl.lit(value, rows.schema.get(name)).alias(name) for name, value in given.items()
    )
    texts = rows["corrections"].fill_null("{}")
    merged = {text: json.dumps(json.loads(text) | dict(given), default=str) for text in texts.unique()}
    rows = rows.with_columns(texts.replace_strict(merged))
    total = pl.col(f"^{TAG_PREFIX}{names.JOB_TOKENS}$").cast(pl.Float64, strict=False) / pl.col("num_gpus")
    rows = completion.with_derived(rows.with_columns(pl.coalesce(total, rate).alias(names.TOKENS)))
    return rows.with_columns(pl.coalesce(rate, pl.when("was_by_batch").then(by_batch)))
