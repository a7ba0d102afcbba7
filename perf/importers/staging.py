"""An import as a whole: previewed, stored as one file or not at all, listed and removed."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import BinaryIO

import pyarrow as pa

from perf import paths
from perf.errors import InputError, unknown_name
from perf.importers import completion, names, recognise, repeats
from perf.importers.parsed import Options
from perf.importers.repeats import NEW, PUBLISHED, STORED, Row
from perf.store.database import Store
from perf.store.files import write_run
from perf.store.schema import to_table

PREVIEWED = (
    *("run_id", "model", "gpu", "precision", "num_gpus", "seq_len", "implementation", "status", "time_ms"),
    *("tokens_per_s_per_gpu", "reported_tflops_per_gpu", "samples_per_s"),
)
FILE_PREFIX = "import-"


@dataclass(frozen=True)
class Staged:
    rows: pa.Table  # only the new ones
    preview: list[Row]  # every result in the files, and what becomes of it
    notes: list[str]

    def summary(self) -> str:
        counts = {
            outcome: sum(row["outcome"] == outcome for row in self.preview)
            for outcome in (NEW, STORED, PUBLISHED)
        }
        failed = sum(row["status"] != "ok" for row in self.preview)
        listed = ", ".join(f"{count} {outcome}" for outcome, count in counts.items() if count)
        return (
            f"{len(self.preview)} result{'s' * (len(self.preview) > 1)}: {listed}."
            + f" {failed} of them failed." * bool(failed)
        )


def parse_options(settings: Iterable[str], mapping: Iterable[str], decimal: str | None = None) -> Options:
    if decimal not in (None, ".", ","):
        raise InputError(f"--decimal is . or , and not {decimal!r}.")
    return Options(_pairs(settings, "--set"), _pairs(mapping, "--map"), decimal)


def _pairs(texts: Iterable[str], flag: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        name, _, value = (part.strip() for part in text.partition("="))
        if not name or not value:
            raise InputError(f"{flag} takes column=value, not {text!r}.")
        if pairs.setdefault(names.target(name, flag), value) != value:
            raise InputError(f"{flag} gives {name} twice.")
    return pairs


def stage(files: Iterable[tuple[str, BinaryIO]], options: Options, store: Store) -> Staged:
    """Stores nothing. One file that cannot be used fails them all."""
    now = datetime.now(UTC).replace(tzinfo=None)
    store.refresh()
    published = store.at(None).rows("FROM results WHERE source = 'published'")
    rows, outcomes, notes = [], [], []
    for name, file in files:
        try:
            parsed = recognise.read(file, options)
            whole = to_table(completion.rows_of(parsed, options.settings, now)).to_pylist(
                maps_as_pydicts="lossy"
            )
        except (InputError, pa.ArrowException, OverflowError) as error:
            raise InputError(
                f"{name} cannot be imported: {str(error).rstrip('.')}. Nothing was stored."
            ) from error
        for row in whole:
            row["tags"] = (row["tags"] or {}) | ({"file": name} if row["source"] == "imported" else {})
        rows += whole
        outcomes += repeats.match_published(whole, published)
        notes.append(" ".join([f"{name} is {parsed.format}.", *parsed.notes]))

    outcomes = repeats.match_stored(rows, outcomes, store)
    new = [row for row, outcome in zip(rows, outcomes, strict=True) if outcome == NEW]
    import_id = hashlib.sha256(repr(sorted(repeats.key(row) for row in new)).encode()).hexdigest()[:10]
    preview = [
        {"outcome": o, **{name: row[name] for name in PREVIEWED}}
        for row, o in zip(rows, outcomes, strict=True)
    ]
    return Staged(to_table(row | {"import_id": import_id} for row in new), preview, notes)


def commit(staged: Staged) -> str | None:
    """The import's id, or None if nothing was new. The same import twice at once writes one file twice."""
    if not len(staged.rows):
        return None
    import_id = str(staged.rows["import_id"][0])
    try:
        write_run(staged.rows, paths.results_dir(), FILE_PREFIX + import_id)
    except OSError as error:
        raise InputError(
            f"The import could not be stored in {paths.results_dir()}: {error.strerror}."
        ) from error
    return import_id


def imports(store: Store) -> list[Row]:
    """The newest first."""
    store.refresh()
    return store.at(None).rows(
        """SELECT import_id, max(stored_at) AS imported_at, count(*) AS results,
                  string_agg(DISTINCT tags['file'], ', ' ORDER BY tags['file']) AS files
           FROM stored WHERE import_id IS NOT NULL GROUP BY ALL ORDER BY imported_at DESC"""
    )


def remove(import_id: str) -> None:
    files = list(paths.results_dir().rglob(f"{FILE_PREFIX}*.parquet"))
    known = {path.stem.removeprefix(FILE_PREFIX) for path in files}
    if import_id not in known:
        raise (
            unknown_name("import", import_id, sorted(known))
            if known
            else InputError("Nothing has been imported.")
        )
    try:
        for path in files:
            if path.stem == FILE_PREFIX + import_id:
                path.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Import {import_id} could not be removed: {error.strerror}.") from error
