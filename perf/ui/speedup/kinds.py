"""The kinds of job on the home page, and the comparisons that belong to each."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from perf import catalog
from perf.errors import InputError
from perf.store import runs
from perf.store.comparisons import WITHOUT_EXTRAS, Selection
from perf.ui import comparisons, job
from perf.ui.kit import access, filters
from perf.ui.kit.data import snapshot
from perf.workload.implementations import ADAPTERS, implementation
from perf.workload.presets import PRESETS
from perf.workload.setting import Row
from perf.workload.settings import WORKLOAD_SETTINGS

MAX_OWN_RUNS = 20
FEATURED = {"model": ["Llama-3.1-8B", "Qwen2.5-1.5B"], "gpu": ["T4", "RTX 4090", "H100"]}
# The shipped runs of this model are a grid of small sizes, for At my size. None is a job that people run.
SIZE_GRID_MODEL = "SmolLM2-135M"
ADAPTER = ("rank", "dropout", "quantization", "targets", "checkpointing")
OURS = sorted({name for names in comparisons.FUSED.values() for name in names})
BOTH_FORMULAS = ("fused_adapter_dropout", "fused_reuse")
TIMED = (
    "Timed: a model's forward and backward passes at rank 16, dropout 0.05{}. Estimates add the optimizer."
)


@dataclass(frozen=True)
class Kind:
    title: str
    meaning: str
    preset: str = ""
    baseline: str = "peft"
    # Where a run must agree with the preset. A CPU has no time for the usual number of tokens.
    alike_in: tuple[str, ...] = ADAPTER

    def columns(self) -> dict[str, list[Any]]:
        preset, settings = PRESETS[self.preset].settings, map(WORKLOAD_SETTINGS.__getitem__, self.alike_in)
        return {s.column: [preset.get(s.name, s.default)] for s in settings} | {"phase": ["gradient", "step"]}


TYPICAL = Kind("Typical fine-tune", TIMED.format(""), "typical")
QLORA = Kind("4-bit", TIMED.format(", on a 4-bit base"), "qlora")
PAPER = Kind(
    "The paper's protocol",
    "Timed as in “Scaling DoRA”: forward and backward passes over 8 × 4096 tokens, at rank 384.",
    "paper",
    "peft_paper",
    (*ADAPTER, "seq_len", "batch", "grad_accum", "loss_tokens"),
)
YOURS = Kind(
    "Yours",
    "Your benchmarks, your imported fused runs and your estimates, each against its fairest baseline. "
    "Your other imports are on Throughput.",
)
KINDS = {"typical": TYPICAL, "qlora": QLORA, "paper": PAPER, "yours": YOURS}


def rows(kind: Kind) -> list[Row]:
    """The user's own first, the newest first. Each of those has the estimate for its very job beside it."""
    chosen, found = filters.chosen(), []
    # The run that someone has just made shows on the opening page, whatever its settings.
    most = {YOURS: MAX_OWN_RUNS, TYPICAL: 1}.get(kind)
    if most and (own := runs.own(snapshot(), chosen, OURS, most)):
        found += _filtered(Selection(ADAPTERS, where={"run_id": own}))
    if kind.preset:
        where = kind.columns() | {"source": ["measured", "imported"]}
        alike = _filtered(Selection(OURS, [kind.baseline], where, [WITHOUT_EXTRAS]))
        hidden = None if SIZE_GRID_MODEL in chosen["model"] else (SIZE_GRID_MODEL, True)
        found += [row for row in alike if (row["model"], row["shipped"]) != hidden and not _lacks_a_side(row)]
    found = _one_for_each_job([row for row in found if row["implementation"] != row["baseline"]])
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
    return _filtered(Selection(["paper_fused"], ["peft"], PAPER.columns() | {"source": ["published"]}))


def _lacks_a_side(row: Row) -> bool:
    """Some shipped runs time only the recommended line, or leave out PEFT's DoRA."""
    method = implementation(row["implementation"])
    has_other_formula = method.recompute == "auto" and comparisons.formula() != method.dropout
    return bool(row["shipped"] and (has_other_formula or not row["baseline_status"]))


def _filtered(selection: Selection) -> list[Row]:
    """The store remembers the answer without filters, which serves every click while it is complete."""
    found, chosen = comparisons.stored(selection), filters.chosen()
    if comparisons.is_cut(found):
        return comparisons.stored(replace(selection, where={**selection.where, **chosen}))
    return [row for row in found if filters.passes(row, chosen)]


def _one_for_each_job(found: Sequence[Row]) -> list[Row]:
    """Of its newest run, the implementation that stands for fusing."""
    jobs = defaultdict(list)
    for row in sorted(found, key=lambda row: (not row["shipped"], row["created_at"]), reverse=True):
        jobs[tuple(row[name] for name in ("workload_id", "gpu", "machine_id", "threads", "origin"))].append(
            row
        )
    newest = [
        _with_other_formula([r for r in each if r["run_id"] == each[0]["run_id"]]) for each in jobs.values()
    ]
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
        is_open = not ours and linked.question.job.workload.dropout and linked.ours in BOTH_FORMULAS
        if found := linked.comparisons([*(BOTH_FORMULAS if is_open else [linked.ours]), "lora"]):
            return [_with_other_formula(found)]
    return []


def _preset_rows(kind: Kind, chosen: runs.Filters) -> list[Row]:
    """A few estimates, until a filter names a model or a GPU. The paper's points have one each."""

    def estimated(model: str, gpu: str, precision: str | None = None) -> list[Row]:
        if model not in catalog.configs():  # any other name would be looked up on the hub
            return []
        flags = {"model": model, "gpu": gpu, "preset": kind.preset}
        return _estimated(flags | {"precision": precision} if precision else flags, None, "", kind.baseline)

    if kind is PAPER and (published := leaderboard()):
        timed = [row for row in published if row["speedup"]]
        return published + [
            {**each, "of": row} for row in timed for each in estimated(row["model"], row["gpu"])
        ]
    models = chosen["model"] or (job.POPULAR_MODELS if chosen["gpu"] else FEATURED["model"])
    gpus = chosen["gpu"] or (job.POPULAR_GPUS if chosen["model"] else FEATURED["gpu"])
    return [row for each in product(models, gpus, chosen["precision"] or [""]) for row in estimated(*each)]
