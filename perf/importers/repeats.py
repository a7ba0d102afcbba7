"""Which run each row belongs to, and whether it is here already, published or stored."""

import hashlib
from collections.abc import Iterable, Sequence

import polars as pl

from perf.errors import InputError
from perf.importers import names
from perf.importers.completion import Prepared
from perf.importers.formats import trainer_totals
from perf.importers.parsed import IDENTITY, TAG_PREFIX, Unanswered
from perf.store import imports
from perf.store.database import Store
from perf.store.schema import WORKLOAD

NEW, STORED, PUBLISHED, REPLACES = "new", "already stored", "already published", "replaces a stored one"
KEY = ["run_id", "workload_id", "implementation", "gpu"]
MEASURED = ["n", "status", names.TIME, names.TFLOPS, "samples_per_s", names.MEMORY]
COMPARED = ["run_id", *WORKLOAD, "implementation", "gpu", names.TOKENS, *MEASURED]
SUMMARY = trainer_totals.TAG
ID_PREFIX = "imported-"
# The first figure, to the two decimals that are published. A published time is a mean.
FIGURE = pl.coalesce("mean_ms", names.TFLOPS, "samples_per_s", names.TOKENS)


class Conflict(Unanswered):
    """A run is stored with other settings or steps. --replace settles it."""


def judge(prepared: Sequence[Prepared], store: Store, replace: bool) -> pl.DataFrame:
    """The rows with their ids and their outcome."""
    rows = pl.concat([_identified(place, one) for place, one in enumerate(prepared)]).with_row_index("row")
    here = pl.DataFrame(imports.comparable_rows(store, [*COMPARED, "workload_id"], SUMMARY))
    here = here.with_row_index("twin")
    twins = pl.concat([_by_content(rows, here), _by_figures(rows, here), _by_steps(rows, here)])
    twins = twins.unique("row", keep="first")
    rows = _by_key(_name_runs(_joined(rows, twins, "row"), here), here)
    rows = _joined(rows, here, "twin")

    # The Trainer's state, results and output end in the same summary.
    run = pl.struct(SUMMARY, "model", "gpu", "implementation")
    is_repeat = pl.col(SUMMARY).is_not_null() & ~run.is_first_distinct()
    is_repeat |= ~pl.struct(*KEY, "content_id").is_first_distinct()
    shorter_copies = pl.concat([_by_steps(rows, here), _by_steps(rows, rows.with_columns(twin="row"))])
    is_repeat |= pl.col("row").is_in(shorter_copies["row"].to_list())
    differs = {c: pl.col(c).ne_missing(pl.col(f"{c}_twin")) for c in (*COMPARED, "content_id")}
    is_changed = (
        pl.col("source").eq_missing("imported") & ~is_repeat & pl.any_horizontal(map(differs.get, COMPARED))
    )
    if not replace:
        # Other settings, more steps or an edited figure need a decision. Another reading of a run does not.
        given = [differs[column] for one in prepared for column in one.given if column in differs]
        given.append(differs["rank"] & pl.col("rank").is_not_null() & pl.col("corrections").is_null())
        is_edited = pl.col("is_alike").ne_missing(True) & pl.any_horizontal(
            map(differs.get, (*MEASURED, "content_id"))
        )
        for row in rows.filter(is_changed & pl.any_horizontal(is_edited, *given)).head(1).to_dicts():
            listed = ", ".join(column for column in COMPARED if row[column] != row[f"{column}_twin"])
            cause = f"{row['file']} holds a run that is already imported, with other settings or steps"
            advice = f"Give --replace, or first remove import {row['import_id']}. Nothing was stored."
            raise Conflict(f"{cause}: it differs in {listed}", advice=advice)
    rows = rows.with_columns(
        outcome=pl.coalesce(
            pl.when(source="published").then(pl.lit(PUBLISHED)),
            pl.when(is_changed & replace).then(pl.lit(REPLACES)),
            pl.when(pl.col("twin").is_not_null() | is_repeat).then(pl.lit(STORED)).otherwise(pl.lit(NEW)),
        )
    )
    return rows.with_columns(
        replaces=pl.when(outcome=REPLACES).then("lineage"),
        corrections=pl.when(outcome=REPLACES).then("corrections"),
    )


def _digests(contents: Iterable[bytes]) -> pl.Series:
    return pl.Series([hashlib.sha256(content).hexdigest()[:20] for content in contents], dtype=pl.String)


def _joined(rows: pl.DataFrame, others: pl.DataFrame, *on: str) -> pl.DataFrame:
    return rows.join(others, on, "left", suffix="_twin", nulls_equal=True, maintain_order="left")


def _identified(place: int, one: Prepared) -> pl.DataFrame:
    """With ids from their content, and a `group` of the rows that form a run. dorabench's own keep theirs."""
    rows = one.rows.with_columns(
        pl.coalesce(pl.col(f"^{TAG_PREFIX}{SUMMARY}$"), pl.lit(None, pl.String)).alias(SUMMARY),
        mean_ms=pl.coalesce(pl.col("samples_ms").list.mean(), names.TIME),
        file=pl.lit(one.name),
        group=pl.lit(None, pl.String),
        log=pl.col("content_id").cast(pl.Binary),
    )
    name = one.given.get("run_id", "")
    is_named = rows["run_id"].eq_missing(name)
    if IDENTITY in rows:
        is_log = not one.parsed.is_table and "run_id" not in one.parsed.rows
        digest, content = _digests(rows[IDENTITY]), pl.col(IDENTITY)
        # A run is on one kind of GPU, whatever its table says.
        group = pl.format("{}|{}|{}", place, pl.coalesce("run_id", digest), pl.col("gpu").fill_null(""))
        rows = rows.with_columns(
            # A failure has too little content to be known by. It is known by its run and its settings.
            content_id=pl.when(FIGURE.is_not_null()).then(pl.format("{}-{}", content.bin.size(), digest)),
            run_id=ID_PREFIX + digest,
            group=pl.when(~is_named).then(group),
            log=content if is_log else "log",
            step_checksums=pl.when(is_log, FIGURE.is_not_null()).then(content.bin.encode("hex")),
        )
    rows = rows.with_columns(rows["run_id"].set(is_named, ID_PREFIX + _digests([name.encode()])[0]))
    named = ("workload_id", "content_id", SUMMARY, "mean_ms", "file", "group", "log")
    return rows.select(*COMPARED, *named, "step_checksums")


def _by_content(rows: pl.DataFrame, here: pl.DataFrame) -> pl.DataFrame:
    """A log also has the content of each of its earlier states. An id begins with that content's length."""
    stored = pl.concat([here.select("twin", content_id=column) for column in ("content_id", "lineage")])
    lengths = here["content_id"].str.extract(r"^(\d+)-").cast(pl.Int64, strict=False).drop_nulls().unique()
    contents = [rows.select("row", "content_id")]
    for row, log in rows.select("row", "log").drop_nulls().rows():
        shorter = lengths.filter(lengths < len(log)).sort(descending=True)
        ids = shorter.cast(pl.String) + "-" + _digests(log[:length] for length in shorter)
        contents.append(ids.to_frame("content_id").select(pl.lit(row, pl.UInt32).alias("row"), "content_id"))
    pairs = pl.concat(contents).join(stored, on="content_id", maintain_order="left")
    return pairs.select("row", "twin", is_alike=False)


def _by_steps(rows: pl.DataFrame, others: pl.DataFrame) -> pl.DataFrame:
    """The logs that are the start of a longer one."""
    own, longer = pl.col("step_checksums"), pl.col("longer")
    logs = rows.select("row", own, first=own.str.head(8)).filter(own != "")
    pairs = logs.join(others.select("twin", longer=own, first=own.str.head(8)), on="first")
    return pairs.filter(longer.str.starts_with(own), longer != own).select("row", "twin", is_alike=True)


def _by_figures(rows: pl.DataFrame, here: pl.DataFrame) -> pl.DataFrame:
    """For results without a content id, as published ones are, and for another file of a Trainer's run."""
    on = ["gpu", "model", "implementation", "status", "figure"]
    unknown = here.filter(pl.col("content_id").is_null(), pl.col("source") != "measured")
    rounded = FIGURE.round(2).fill_null(0).cast(pl.String)
    alike = pl.concat(
        rows.with_columns(figure=figure).join(others.with_columns(figure=figure), on, suffix="_twin")
        for figure, others in ((rounded, unknown), (pl.col(SUMMARY), here))
    )
    agree = [(pl.col(c) == pl.col(f"{c}_twin")).fill_null(True) for c in WORKLOAD if c not in on]
    alike = alike.filter(pl.col("run_id").str.starts_with(ID_PREFIX), *agree)
    # A row without a figure can only be known by the company it keeps.
    return alike.filter(FIGURE.is_not_null().any()).select("row", "twin", is_alike=True)


def _name_runs(rows: pl.DataFrame, here: pl.DataFrame) -> pl.DataFrame:
    """A row joins the run that another of its group is stored in, and so finds its baseline."""
    run = pl.coalesce(pl.lit(here["run_id"]).gather(pl.col("twin")), "run_id")
    runs = rows.drop_nulls("group").sort(pl.col("twin", "content_id").is_null(), maintain_order=True)
    runs = runs.unique("group", keep="first").select("group", run=run)
    return _joined(rows, runs, "group").with_columns(run_id=pl.coalesce("run", "run_id"))


def _by_key(rows: pl.DataFrame, here: pl.DataFrame) -> pl.DataFrame:
    """A table's row may have been edited. Two logs with other times are two runs, whatever their run_id."""
    rows, namesake = _joined(rows, here.select(*KEY, namesake="twin"), *KEY), pl.col("namesake")
    twin = pl.coalesce(
        "twin", pl.when(pl.any_horizontal(pl.col("log", "content_id").is_null())).then(namesake)
    )
    is_twice = pl.struct(*KEY, "content_id").is_first_distinct() & ~pl.struct(KEY).is_first_distinct()
    is_taken = namesake.is_not_null() & twin.ne_missing(namesake)
    for row in rows.filter(is_taken | is_twice, pl.col("is_alike").ne_missing(True)).head(1).to_dicts():
        raise InputError(
            f"With {row['file']}, one run would have two times or rates for {row['implementation']} on one "
            "workload. Give each run its own run_id. Nothing was stored."
        )
    return rows.with_columns(twin=twin)
