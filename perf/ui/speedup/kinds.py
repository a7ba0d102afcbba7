"""The kinds of job on the home page, and the comparisons that belong to each."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from perf import catalog
from perf.errors import InputError
from perf.store import runs
from perf.store.comparisons import WITHOUT_EXTRAS, Selection
from perf.ui import comparisons, job
from perf.ui.kit import access, filters
from perf.ui.kit.data import snapshot
from perf.workload.implementations import (
    ADAPTERS,
    DORA,
    LINEUPS,
    PAPERS_BASELINE,
    PAPERS_KERNELS,
    implementation,
)
from perf.workload.lengths import FULL_LENGTH
from perf.workload.presets import PRESETS
from perf.workload.setting import Row
from perf.workload.settings import NF4, WORKLOAD_SETTINGS

MAX_OWN_RUNS = 20
FEATURED = {"model": ["Llama-3.1-8B", "Qwen2.5-1.5B"], "gpu": ["T4", "RTX 4090", "H100"]}
# The shipped runs of this model are a grid of small sizes, for At my size. None is a job that people run.
SIZE_GRID_MODEL = "SmolLM2-135M"
ADAPTER = ("rank", "dropout", "quantization", "targets", "checkpointing", "lengths")
TIMED = "Rank 16 and dropout 0.05, on {}. Estimates add the optimizer to forward and backward passes."


@dataclass(frozen=True, eq=False)
class Kind:
    title: str
    meaning: str
    flags: Row = field(default_factory=dict)  # a preset, and what differs from it
    papers_baseline: str = ""
    # Where a run must agree with those. A CPU has no time for the usual number of tokens.
    alike_in: tuple[str, ...] = ADAPTER

    def columns(self) -> dict[str, list[Any]]:
        wanted = {**PRESETS[self.flags["preset"]].settings, **self.flags}
        settings = map(WORKLOAD_SETTINGS.__getitem__, self.alike_in)
        columns = {s.column: [wanted.get(s.name, s.default)] for s in settings}
        if columns["lengths"] == [FULL_LENGTH]:  # published and imported rows do not say so
            columns["lengths"].append(None)
        return columns | {"phase": ["gradient", "step"]}


PADDED = "padded batches of 8"
SFT = Kind("TRL's defaults", TIMED.format(PADDED), {"preset": "sft"})
SFT_4_BIT = Kind("4-bit", TIMED.format(f"{PADDED}, in 4 bits"), {"preset": "sft", "quantization": NF4})
TYPICAL = Kind("Packed", TIMED.format("batches without padding"), {"preset": "typical"})
QLORA = Kind("Packed, 4-bit", TIMED.format("batches without padding, in 4 bits"), {"preset": "qlora"})
PAPER = Kind(
    "The paper's protocol",
    "Timed as in “Scaling DoRA”: forward and backward passes over 8 × 4096 tokens, at rank 384.",
    {"preset": "paper"},
    PAPERS_BASELINE,
    (*ADAPTER, "seq_len", "batch", "grad_accum", "loss_tokens"),
)
YOURS = Kind(
    "Yours",
    "Your benchmarks, your imported fused runs and your estimates, each against its fairest baseline. "
    "Your other imports are on Throughput.",
)
KINDS = {"sft": SFT, "sft4": SFT_4_BIT, "typical": TYPICAL, "qlora": QLORA, "paper": PAPER, "yours": YOURS}


def rows(kind: Kind) -> list[Row]:
    """The user's own first, the newest first. Each of those has the estimate for its very job beside it."""
    chosen, found = filters.chosen(), []
    # The run that someone has just made shows on the opening page, whatever its settings.
    most = {YOURS: MAX_OWN_RUNS, SFT: 1}.get(kind)
    if most and (own := runs.own(snapshot(), chosen, comparisons.FUSED, most)):
        found += _filtered(Selection(ADAPTERS, where={"run_id": own}))
    if kind.flags:
        where, lineup = kind.columns() | {"source": ["measured", "imported"]}, LINEUPS[comparisons.method()]
        ours = [name for name in comparisons.FUSED if implementation(name).method == comparisons.method()]
        alike = _filtered(Selection(ours, [_baseline(kind) or lineup.stock], where, [WITHOUT_EXTRAS]))
        hidden = None if SIZE_GRID_MODEL in chosen["model"] else (SIZE_GRID_MODEL, True)
        found += [row for row in alike if (row["model"], row["shipped"]) != hidden and row["baseline_status"]]
    found = _one_for_each_job([row for row in found if row["implementation"] != row["baseline"]])
    if kind is not YOURS and comparisons.formula() == "peft":
        found = [
            r
            for r in found
            if not r["dropout"] or implementation(r["implementation"]).options.dropout == "peft"
        ]
    for row in found[:MAX_OWN_RUNS]:
        if row["gpu"] in catalog.gpus():
            estimated = _estimated(*job.of_row(row), row["implementation"], row["baseline"])
            found += [{**estimate, "of": row} for estimate in estimated]
    if kind is YOURS:
        stored = runs.own_estimates(
            snapshot(), chosen | {"gpu": chosen["gpu"] or FEATURED["gpu"]}, MAX_OWN_RUNS
        )
        return found + [estimate for row in stored for estimate in _estimated(*job.of_row(row))]
    return found + _preset_rows(kind, chosen)


def leaderboard() -> list[Row]:
    return _filtered(Selection([PAPERS_KERNELS], ["peft"], PAPER.columns() | {"source": ["published"]}))


def _baseline(kind: Kind) -> str:
    return kind.papers_baseline if comparisons.method() == DORA else ""


def _filtered(selection: Selection) -> list[Row]:
    """The store remembers the answer without filters, which serves every click while it is complete."""
    found, chosen = comparisons.stored(selection), filters.chosen()
    if comparisons.is_cut(found):
        return comparisons.stored(replace(selection, where={**selection.where, **chosen}))
    return [row for row in found if filters.passes(row, chosen)]


def _one_for_each_job(found: Sequence[Row]) -> list[Row]:
    """Of its newest run, the implementation that stands for fusing each method."""
    jobs = defaultdict(list)
    with_fusing = {row["run_id"] for row in found if implementation(row["implementation"]).fused}
    for row in sorted(found, key=lambda row: (not row["shipped"], row["created_at"]), reverse=True):
        own = implementation(row["implementation"])
        if own.fused or row["run_id"] not in with_fusing:
            place = (row[name] for name in ("workload_id", "gpu", "machine_id", "threads", "origin"))
            jobs[*place, own.fused and own.method].append(row)
    newest = [
        _with_other_formula([r for r in each if r["run_id"] == each[0]["run_id"]]) for each in jobs.values()
    ]
    if any(row["shipped"] and not comparisons.is_on_a_cpu(row) for row in newest):  # a filter shows the rest
        newest = [row for row in newest if not (row["shipped"] and comparisons.is_on_a_cpu(row))]
    return sorted(newest, key=lambda row: (row["shipped"], row["shipped"] and -(row["speedup"] or 0)))


def _with_other_formula(of_one_job: Sequence[Row]) -> Row:
    by_formula = {
        formula: min(of_one_job, key=lambda row: comparisons.preference(row["implementation"], formula))
        for formula in comparisons.FORMULAS
    }
    return {**by_formula.pop(comparisons.formula()), "other_formula": by_formula.popitem()[1]}


def _estimated(flags: Row, pasted: str | None, ours: str = "", baseline: str = "") -> list[Row]:
    with suppress(InputError):  # a model that is not known here has none
        # A stored estimate keeps its model's name alone, and a stored result its shape too.
        linked = job.resolve(flags, pasted, ours, baseline, may_read=not ours and access.can_change())
        work, lineup = linked.question.job.workload, LINEUPS.get(linked.question.job.contender.method)
        both = [lineup.ours(work, each) for each in comparisons.FORMULAS] if lineup and work.dropout else []
        if found := linked.comparisons(both if both and not ours else [linked.ours]):
            return [_with_other_formula(found)]
    return []


def _preset_rows(kind: Kind, chosen: runs.Filters) -> list[Row]:
    """A few estimates, until a filter names a model or a GPU. The paper's points have one each."""

    def estimated(model: str, gpu: str, precision: str | None = None) -> list[Row]:
        if model not in catalog.configs():  # any other name would be looked up on the hub
            return []
        flags = {"model": model, "gpu": gpu, "method": comparisons.method(), **kind.flags}
        return _estimated(flags | {"precision": precision} if precision else flags, None, "", _baseline(kind))

    if _baseline(kind) and (published := leaderboard()):
        timed = [row for row in published if row["speedup"]]
        return published + [
            {**each, "of": row} for row in timed for each in estimated(row["model"], row["gpu"])
        ]
    models = chosen["model"] or (job.POPULAR_MODELS if chosen["gpu"] else FEATURED["model"])
    gpus = chosen["gpu"] or (job.POPULAR_GPUS if chosen["model"] else FEATURED["gpu"])
    return [row for each in product(models, gpus, chosen["precision"] or [""]) for row in estimated(*each)]
