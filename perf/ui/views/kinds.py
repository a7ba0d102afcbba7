"""The kinds of job on the home page, and the comparisons that belong to each."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from perf.store import estimated, runs
from perf.store.comparisons import Selection
from perf.store.database import Snapshot
from perf.ui.kit.filters import passing
from perf.ui.views.comparisons import comparisons
from perf.workload.presets import PRESETS
from perf.workload.settings import WORKLOAD_SETTINGS, model_label, settings_labels

MAX_ROWS, MAX_OWN_RUNS = 60, 20
# What `FuseCallback` gives under each dropout formula. Without dropout the two are the same code.
FORMULAS = {"adapter": ("fused_adapter_dropout", "fused_reuse", "fused"), "peft": ("fused_reuse", "fused")}
PAPERS_KERNELS = "paper_fused"
BASELINES = ("peft_cached", "peft", "peft_paper")  # the fairest first
# Of the hundreds of estimates, these show until a filter names a model or a GPU.
FEATURED = {"model": ["Llama-3.1-8B", "Qwen2.5-1.5B"], "gpu": ["T4", "RTX 4090", "A100 80GB", "H100"]}
# The shipped runs of this model are a grid of small sizes, for At my size. None is a job that people run.
SIZE_GRID_MODEL = "SmolLM2-135M"
ESTIMATE_ID = pl.format("{}@{}", "workload_id", "gpu")  # as links name one


@dataclass(frozen=True)
class Kind:
    title: str
    meaning: str
    preset: str | None = None
    # Where a run must agree with the preset. A CPU has no time for the usual number of tokens.
    alike_in: tuple[str, ...] = ()
    baselines: tuple[str, ...] = BASELINES

    def setting(self, name: str) -> Any:
        return PRESETS[self.preset or ""].settings.get(name, WORKLOAD_SETTINGS[name].default)


ADAPTER = ("rank", "dropout", "quantization", "targets", "checkpointing")
KINDS = {
    "typical": Kind(
        "Typical fine-tune",
        "The usual job: rank 16 and dropout 0.05, on every linear layer.",
        "typical",
        ADAPTER,
        ("peft",),
    ),
    "qlora": Kind(
        "4-bit",
        "The usual job on a 4-bit base, as in QLoRA: rank 16, dropout 0.05.",
        "qlora",
        ADAPTER,
        ("peft",),
    ),
    "paper": Kind(
        "The paper's protocol",
        "As in “Scaling DoRA” (arXiv:2603.22276): rank 384, 8 micro-batches of 4096 tokens, no dropout.",
        "paper",
        (*ADAPTER, "seq_len", "batch", "grad_accum", "loss_tokens"),
        ("peft_paper",),
    ),
    "yours": Kind("Yours", "What you have run, imported and estimated, newest first."),
}
PAPER = KINDS["paper"]


def stored(store: Snapshot, kind: Kind, formula: str, filters: runs.Filters) -> pl.DataFrame:
    """What was measured or imported, one row for each job."""
    ours = [*FORMULAS[formula], PAPERS_KERNELS]
    if kind.preset is None:
        frame = _own(store, ours, filters)
    else:
        frame = _like(store, kind, kind.baselines[0], ours, filters).filter(pl.col("source") != "published")
        if SIZE_GRID_MODEL not in filters["model"]:
            frame = frame.filter((pl.col("model") != SIZE_GRID_MODEL) | ~pl.col("shipped"))
    first = frame.sort(pl.col("implementation").replace_strict(ours, range(len(ours)), default=None))
    jobs = first.unique(["workload_id", "gpu", "machine_id", "threads", "origin", "widened"], keep="first")
    newest_own_first = pl.when(~pl.col("shipped")).then("created_at")
    return jobs.sort(newest_own_first, "speedup", "workload_id", descending=True, nulls_last=True)


def published(store: Snapshot, filters: runs.Filters) -> pl.DataFrame:
    """The paper's leaderboard."""
    return _like(store, PAPER, "peft", [PAPERS_KERNELS], filters, source="published")


def _like(
    store: Snapshot,
    kind: Kind,
    baseline: str,
    ours: list[str],
    filters: runs.Filters,
    source: str | None = None,
) -> pl.DataFrame:
    selection = Selection(source, "gradient", baseline, ours, extras=False)
    selection = replace(
        selection, **{name: kind.setting(name) for name in ("rank", "dropout", "quantization")}
    )
    alike = {WORKLOAD_SETTINGS[name].column: kind.setting(name) for name in kind.alike_in}
    # The store remembers the answer without filters, which serves every click while it is complete.
    frame = comparisons(store, selection, MAX_ROWS)
    if len(frame) < frame.unique("source")["matches"].sum():
        frame = comparisons(store, replace(selection, **filters), MAX_ROWS)  # type: ignore[arg-type]
    return passing(frame, filters).filter(~pl.col("model").str.starts_with("linear-"), **alike)


def _own(store: Snapshot, ours: list[str], filters: runs.Filters) -> pl.DataFrame:
    """Each run against the fairest baseline that it has."""
    groups = defaultdict(list)
    for run in runs.own(store, filters, ours, MAX_OWN_RUNS):
        baseline = next((name for name in BASELINES if name in run["implementations"]), "peft")
        groups[run["phase"], baseline].append(run["run_id"])
    # With no run, an id that none has gives the frame its columns.
    selections = [
        Selection(None, phase, baseline, ours, run_ids=ids, **filters)  # type: ignore[arg-type]
        for (phase, baseline), ids in (groups or {("gradient", "peft"): [""]}).items()
    ]
    return pl.concat(comparisons(store, selection, MAX_ROWS) for selection in selections)


def estimates(store: Snapshot, kind: Kind, formula: str) -> pl.DataFrame:
    frame = pl.DataFrame(estimated.pairs(store, FORMULAS[formula], kind.baselines))
    return frame.filter(preset=kind.preset) if kind.preset else frame.filter(~pl.col("shipped"))


def featured(frame: pl.DataFrame, leaderboard: pl.DataFrame | None) -> pl.DataFrame:
    """Beside the paper's leaderboard, its own models and GPUs."""
    if leaderboard is not None:
        return frame.join(leaderboard, on=["model", "gpu"], how="semi", maintain_order="left")
    return frame.filter(pl.col(column).is_in(values) for column, values in FEATURED.items())


def as_comparisons(frame: pl.DataFrame, measured: pl.DataFrame) -> pl.DataFrame:
    """Estimates in the form of `comparisons`, but for those that `measured` replaces."""
    frame = frame.join(
        measured.drop_nulls("speedup"), on=["workload_id", "gpu"], how="anti", maintain_order="left"
    )
    rows = (frame := frame.head(MAX_ROWS)).to_dicts()
    unknown = dict.fromkeys(("speedup_low", "speedup_high"), pl.Float64)
    unknown |= dict.fromkeys(("run_id", "message", "baseline_message"), pl.String)  # type: ignore[arg-type]
    return frame.with_columns(
        *(pl.lit(None, kind).alias(name) for name, kind in unknown.items()),
        *(
            pl.when(f"{side}fits").then(pl.lit("ok")).otherwise(pl.lit("oom")).alias(f"{side}status")
            for side in ("", "baseline_")
        ),
        name=pl.Series([model_label(row) for row in rows], dtype=pl.String),
        facts=pl.Series([settings_labels(row) for row in rows], dtype=pl.List(pl.String)),
        estimate=ESTIMATE_ID,
        source=pl.lit("estimated"),
        origin=pl.lit("estimated"),
        widened=False,
    )
