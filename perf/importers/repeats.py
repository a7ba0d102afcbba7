"""Which run each row belongs to, and whether it is here already, published or stored."""

from collections.abc import Collection
from dataclasses import dataclass

import polars as pl

from perf.errors import InputError
from perf.importers import completion, gpus, names
from perf.importers.formats import trainer_totals
from perf.importers.parsed import Unanswered
from perf.store.schema import WORKLOAD
from perf.workload.implementations import FULL_TRAINING

NEW, STORED, PUBLISHED, REPLACES = "new", "already stored", "already published", "replaces a stored one"
KEY = ["run_id", "workload_id", "implementation", "gpu"]
# The columns of the frames here: the schema's, and tags under their own names.
COMPARED = [*KEY, *WORKLOAD, "status", "n", *names.FIGURES, names.MEMORY]
TAGS = ("file", "name", "source_run_id", trainer_totals.TAG)
ID_PREFIX = "imported-"
# The first release's ids have 16 digits. Formats that it read in another way, or not at all, now have 20.
RELEASED_DIGITS, DIGITS = 16, 20
FIRST_FIGURE = pl.coalesce(names.TIME, names.TFLOPS, "samples_per_s", names.TOKENS, 0.0).round_sig_figs(9)


class Conflict(Unanswered):
    """A run is stored with other settings or steps. --replace settles it."""


@dataclass
class Verdict:
    rows: pl.DataFrame  # with their run_id and outcome
    differences: list[str]  # from stored results, which stay unless they are replaced
    replaced: list[str]  # the ids of stored runs that give way


def judge(rows: pl.DataFrame, here: pl.DataFrame, given: Collection[str], replace: bool) -> Verdict:
    """`rows` have an `own_id` from their content, and a `group` if they share a run_id in their table.

    `given` are the columns of --set.
    """
    published, stored = here.filter(source="published"), here.filter(pl.col("source") != "published")
    rows = rows.with_row_index("row").with_columns(outcome=pl.lit(NEW), twin_run=pl.lit(None, pl.String))
    rows = _name_runs(rows, stored)
    rows = _match_published(rows, published)
    rows = _match_released(rows, stored)
    rows = _match_other_files_of_a_run(rows, stored)
    _refuse_two_results_under_one_key(rows)
    rows = _mark(rows, ~pl.struct(KEY).is_first_distinct(), STORED)
    return _match_stored(rows, stored, given, replace)


def _mark(rows: pl.DataFrame, which: pl.Expr, outcome: str) -> pl.DataFrame:
    return rows.with_columns(outcome=pl.when(which, outcome=NEW).then(pl.lit(outcome)).otherwise("outcome"))


def _among(column: str, others: pl.Series) -> pl.Expr:
    return pl.col(column).is_in(others.implode())


def _name_runs(rows: pl.DataFrame, stored: pl.DataFrame) -> pl.DataFrame:
    """A run of several rows is named after one of them, so it keeps its id when rows are added or sorted."""
    grouped = rows.drop_nulls("group").sort(
        _among("own_id", stored["run_id"]), descending=True, maintain_order=True
    )
    firsts = grouped.unique("group", keep="first")
    shared = pl.col("group").replace_strict(
        firsts["group"], firsts["own_id"], default=None, return_dtype=pl.String
    )
    return rows.with_columns(run_id=pl.coalesce(shared, "own_id", "run_id"))


def _join_runs_of_twins(rows: pl.DataFrame, twins: pl.DataFrame) -> pl.DataFrame:
    """The rest of a run joins the run that is here, for its baseline."""
    runs = twins.unique("run_id", keep="first")
    return rows.with_columns(pl.col("run_id").replace(runs["run_id"], runs["run_id_twin"]))


def _match_published(rows: pl.DataFrame, published: pl.DataFrame) -> pl.DataFrame:
    """By their figures, to the published two decimals, since ids differ. A published time is a mean."""
    settings = ["model", "gpu", "seq_len", "rank", "phase", "implementation", "status"]
    figures = ["mean_ms", names.TFLOPS]
    alike = rows.select("row", "run_id", *settings, *figures).join(
        published.select("run_id", *settings, names.TFLOPS, mean_ms=names.TIME),
        on=settings,
        nulls_equal=True,
        suffix="_twin",
    )
    agree = [
        (pl.col(name) - pl.col(f"{name}_twin")).abs()
        <= pl.min_horizontal(0.0051, 1e-3 * pl.col(f"{name}_twin"))
        for name in figures
    ]
    twins = alike.filter(pl.any_horizontal(agree), *(same.fill_null(True) for same in agree))
    # A row without a figure can only be known by the company it keeps.
    blank = alike.filter(pl.all_horizontal(pl.col(*figures, *(f"{name}_twin" for name in figures)).is_null()))
    rows = _mark(
        rows, _among("row", twins["row"]) | (_among("row", blank["row"]) & (len(twins) > 0)), PUBLISHED
    )
    return _join_runs_of_twins(rows, twins)


def _match_released(rows: pl.DataFrame, stored: pl.DataFrame) -> pl.DataFrame:
    """A table's rows that the first release stored are known by their figures: it read fewer of the columns.

    It also misread some figures by a unit, a decimal mark or the number of GPUs. A file of the same name that
    differs by just that is the same file.
    """
    old = stored.filter(pl.col("run_id").str.contains(f"^{ID_PREFIX}[0-9a-f]{{{RELEASED_DIGITS}}}$"))
    new = rows.filter(
        pl.col("own_id").str.len_bytes() == len(ID_PREFIX) + DIGITS, ~_among("run_id", stored["run_id"])
    )
    if old.is_empty() or new.is_empty():
        return rows
    renamed = {gpu: gpus.name(gpu) for gpu in old["gpu"].drop_nulls().unique()}
    old = completion.with_methods(
        old.with_columns(pl.col("gpu").replace(renamed), method=pl.lit(None, pl.String))
    )
    old = old.with_columns(
        pl.col("implementation").replace(FULL_TRAINING, None), phase=None, figure=FIRST_FIGURE
    )

    keys = [pl.col(name).str.to_lowercase() for name in ("model", "name", "source_run_id", "status")]
    figures = [pl.col(name) for name in names.FIGURES]
    misread = [pl.col(names.TIME) * 1000, pl.col(names.TIME) / 1000]
    misread += [pl.col(name) * pl.col("num_gpus") for name in (names.TFLOPS, names.TOKENS)]
    readings = [
        new.with_columns(figure=figure.round_sig_figs(9), is_exact=place <= len(figures)).drop_nulls("figure")
        for place, figure in enumerate([FIRST_FIGURE, *figures, *misread])
    ]
    compared = [column for column in (*WORKLOAD, "implementation") if column not in ("model", "phase")]
    twins = (
        pl.concat(readings)
        .join(old, on=[*keys, pl.col("figure")], nulls_equal=True, suffix="_twin", maintain_order="left")
        .filter(
            pl.col("is_exact") | (pl.col("file") == pl.col("file_twin")),
            pl.col("gpu").str.starts_with(pl.col("gpu_twin")).fill_null(True),  # "A100" may have become exact
            *((pl.col(column) == pl.col(f"{column}_twin")).fill_null(True) for column in compared),
        )
    )
    firsts = twins.unique("row", keep="first")
    twin_run = pl.col("row").replace_strict(
        firsts["row"], firsts["run_id_twin"], default=None, return_dtype=pl.String
    )
    rows = _mark(rows.with_columns(twin_run=twin_run), pl.col("twin_run").is_not_null(), STORED)
    return _join_runs_of_twins(rows, twins.drop_nulls("group"))


def _match_other_files_of_a_run(rows: pl.DataFrame, stored: pl.DataFrame) -> pl.DataFrame:
    """The Trainer's state, results and output end in the same summary."""
    run = pl.concat_str(trainer_totals.TAG, "model", "gpu", "implementation", separator="|").alias("run")
    rows = rows.with_columns(run)
    is_repeat = (
        _among("run", stored.select(run).to_series().drop_nulls()) | ~pl.col("run").is_first_distinct()
    )
    return _mark(rows, pl.col("run").is_not_null() & is_repeat & ~_among("run_id", stored["run_id"]), STORED)


def _refuse_two_results_under_one_key(rows: pl.DataFrame) -> None:
    shared = rows.filter(pl.col("run_id").is_duplicated(), outcome=NEW).unique(
        [*KEY, *names.FIGURES], maintain_order=True
    )
    for row in shared.filter(pl.struct(KEY).is_duplicated()).head(1).to_dicts():
        raise InputError(
            f"{row['file']} has two times or rates for {row['implementation']} on one workload in one run. "
            "Give each run its own run_id. Nothing was stored."
        )


def _match_stored(rows: pl.DataFrame, stored: pl.DataFrame, given: Collection[str], replace: bool) -> Verdict:
    rows = rows.with_columns(stored_run=pl.coalesce("twin_run", "run_id"))
    known = rows.filter(_among("stored_run", stored["run_id"]), pl.col("outcome") != PUBLISHED)
    exact = known.join(stored, on=KEY, nulls_equal=True, suffix="_twin")
    # Without a twin of the same workload, a row that its run is named after has been read in another way.
    is_namesake = (pl.col("own_id") == pl.col("run_id")) | pl.col("twin_run").is_not_null()
    others = stored.filter(_among("run_id", known["stored_run"])).with_columns(stored_run="run_id")
    others = others.join(exact, on=KEY, how="anti", nulls_equal=True).unique("stored_run", keep="first")
    changed = known.filter(is_namesake, ~_among("row", exact["row"])).join(
        others, on="stored_run", suffix="_twin"
    )

    pairs = pl.concat([exact.with_columns(pl.col(KEY).name.suffix("_twin")), changed], how="diagonal_relaxed")
    pairs = pairs.filter(pl.col("stored_run").str.starts_with(ID_PREFIX), pl.col("own_id").is_not_null())
    columns = [column for column in COMPARED if column not in ("run_id", "workload_id")]
    differs = {
        c: _rounded(pl.col(c), pairs[c]).ne_missing(_rounded(pl.col(f"{c}_twin"), pairs[c])) for c in columns
    }
    pairs = pairs.filter(pl.any_horizontal(differs.values()))
    differing = [column for column, is_other in differs.items() if pairs.select(is_other.any()).item()]

    rows = _mark(rows, _among("row", exact["row"]), STORED)
    is_affected = _among("stored_run", pairs["stored_run"]) & (pl.col("outcome") != PUBLISHED)
    if pairs.is_empty() or replace:
        outcome = (
            pl.when(is_affected & pl.struct(KEY).is_first_distinct())
            .then(pl.lit(REPLACES))
            .otherwise("outcome")
        )
        return Verdict(rows.with_columns(outcome=outcome), [], pairs["stored_run"].unique().to_list())

    # Other settings, more steps or an edited figure need a decision. A better reading of a file does not.
    is_edit = differs[names.TIME] & (pl.col("own_id") != pl.col("run_id")) & pl.col("twin_run").is_null()
    is_new_rate = pl.any_horizontal(differs[c] for c in names.FIGURES) & (
        pl.col("own_id") != pl.col("run_id")
    )
    decisive = [differs[c] for c in columns if c in given and c != "phase"]
    is_own = pl.col("twin_run").is_null()
    for row in (
        pairs.filter(is_own & pl.any_horizontal(differs["n"], is_edit, is_new_rate, *decisive))
        .head(1)
        .to_dicts()
    ):
        raise Conflict(
            f"{row['file']} holds a run that is already imported, with other settings or steps: it differs "
            f"in {', '.join(differing)}",
            advice=f"Give --replace, or first remove import {row['import_id']}. Nothing was stored.",
        )
    note = f"{len(pairs):,} of the stored results differ from this reading in {', '.join(differing)}."
    rows = _mark(rows, _among("stored_run", pairs.filter(is_own)["stored_run"]), STORED)
    return Verdict(rows, [note], [])


def _rounded(column: pl.Expr, like: pl.Series) -> pl.Expr:
    return column.round_sig_figs(9) if like.dtype.is_float() else column
