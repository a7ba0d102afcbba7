"""The kinds of job on the home page, and the comparisons that belong to each."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from perf import catalog
from perf.errors import InputError
from perf.estimate import pricing
from perf.store import runs
from perf.store.comparisons import WITHOUT_EXTRAS, Selection
from perf.ui import comparisons, job
from perf.ui.comparisons import FUSED
from perf.ui.kit import filters
from perf.ui.kit.data import snapshot
from perf.workload.implementations import ADAPTERS
from perf.workload.presets import PRESETS
from perf.workload.setting import Row
from perf.workload.settings import WORKLOAD_SETTINGS

MAX_ROWS, MAX_OWN_RUNS = 60, 20
FEATURED = {"model": ["Llama-3.1-8B", "Qwen2.5-1.5B"], "gpu": ["T4", "RTX 4090", "H100"]}
# The shipped runs of this model are a grid of small sizes, for At my size. None is a job that people run.
SIZE_GRID_MODEL = "SmolLM2-135M"
ADAPTER = ("rank", "dropout", "quantization", "targets", "checkpointing")


@dataclass(frozen=True)
class Kind:
    title: str
    meaning: str
    preset: str = ""
    baseline: str = "peft"
    # Where a run must agree with the preset. A CPU has no time for the usual number of tokens.
    alike_in: tuple[str, ...] = ADAPTER

    def columns(self) -> dict[str, list[object]]:
        settings = {name: WORKLOAD_SETTINGS[name] for name in self.alike_in}
        values = {
            s.column: [PRESETS[self.preset].settings.get(name, s.default)] for name, s in settings.items()
        }
        return values | {"phase": ["gradient", "step"]}


KINDS = {
    "typical": Kind(
        "Typical fine-tune",
        "Timed: the whole model's forward and backward passes, at rank 16 with dropout 0.05.",
        "typical",
    ),
    "qlora": Kind(
        "4-bit",
        "Timed: the whole model's forward and backward passes on a 4-bit base, at rank 16 with dropout 0.05.",
        "qlora",
    ),
    "paper": Kind(
        "The paper's protocol",
        "Timed as in “Scaling DoRA”: forward and backward passes over 8 × 4096 tokens, at rank 384, no dropout.",
        "paper",
        "peft_paper",
        (*ADAPTER, "seq_len", "batch", "grad_accum", "loss_tokens"),
    ),
    "yours": Kind("Yours", "What you have run, imported and estimated, each against its fairest baseline."),
}
TYPICAL, PAPER, YOURS = KINDS["typical"], KINDS["paper"], KINDS["yours"]


def rows(kind: Kind, formula: str) -> list[Row]:
    """The user's own first, the newest first. Each of those has the estimate for its very job beside it."""
    chosen = filters.chosen()
    found = _own(formula, chosen, MAX_OWN_RUNS if kind is YOURS else 1) if kind in (TYPICAL, YOURS) else []
    if kind.preset:
        found += _like(kind, formula, chosen)
    found = _one_for_each_job(found, formula)
    estimates = [
        estimate | {"of": row}
        for row in found[:MAX_OWN_RUNS]
        if not row["shipped"] and row["gpu"] in catalog.gpus()
        for estimate in map(dict, _estimate_of(row, formula, [row["implementation"]], row["baseline"]))
    ]
    if kind is YOURS:
        stored = runs.own_estimates(snapshot(), chosen, MAX_ROWS)
        return [*found, *estimates, *(estimate for row in stored for estimate in _estimate_of(row, formula))]
    published = leaderboard() if kind is PAPER else []
    return [*found, *published, *estimates, *_estimates(kind, formula, chosen, published)]


def leaderboard() -> list[Row]:
    """Filtered afterwards, so that the store's remembered answer serves every filter."""
    where = PAPER.columns() | {"source": ["published"]}
    chosen = filters.chosen()
    return [
        row
        for row in comparisons.stored(Selection(["paper_fused"], ["peft"], where))
        if filters.passes(row, chosen)
    ]


def _own(formula: str, chosen: runs.Filters, most: int) -> list[Row]:
    ids = runs.own(snapshot(), chosen, [*FUSED["adapter"], *FUSED["peft"]], most)
    found = comparisons.stored(Selection(ADAPTERS, where={**chosen, "run_id": ids})) if ids else []
    return [row for row in found if row["implementation"] != row["baseline"]]


def _like(kind: Kind, formula: str, chosen: runs.Filters) -> list[Row]:
    where = {**kind.columns(), **chosen, "source": ["measured", "imported"]}
    found = comparisons.stored(Selection(FUSED[formula], [kind.baseline], where, [WITHOUT_EXTRAS]), MAX_ROWS)
    hidden = None if SIZE_GRID_MODEL in chosen["model"] else (SIZE_GRID_MODEL, True)
    return [r for r in found if not r["model"].startswith("linear-") and (r["model"], r["shipped"]) != hidden]


def _one_for_each_job(found: Sequence[Row], formula: str) -> list[Row]:
    """Of the newest run, the implementation that stands for fusing."""
    order = comparisons.preferred({row["implementation"] for row in found}, formula)
    found = sorted(found, key=lambda row: order.index(row["implementation"]))
    jobs: dict[tuple[object, ...], Row] = {}
    for row in sorted(found, key=lambda row: (not row["shipped"], row["created_at"]), reverse=True):
        jobs.setdefault(tuple(row[c] for c in ("workload_id", "gpu", "machine_id", "threads", "origin")), row)
    return sorted(jobs.values(), key=lambda row: (row["shipped"], row["shipped"] and -(row["speedup"] or 0)))


def _estimate_of(row: Row, formula: str, ours: Sequence[str] = (), baseline: str | None = None) -> list[Row]:
    flags, pasted = job.of_row(row)
    with suppress(InputError):  # a model that is not known here has none
        return job.resolve(flags, formula, pasted, ours, baseline).comparisons()
    return []


def _estimates(kind: Kind, formula: str, chosen: runs.Filters, published: Sequence[Row]) -> list[Row]:
    """A few, until a filter names a model or a GPU. On the paper's leaderboard, one for each of its points."""
    models = chosen["model"] or (job.POPULAR_MODELS if chosen["gpu"] else FEATURED["model"])
    names = chosen["gpu"] or (job.POPULAR_GPUS if chosen["model"] else FEATURED["gpu"])
    theirs = {(row["model"], row["gpu"]): row for row in published if row["speedup"]}
    if theirs:
        models, names = (list(dict.fromkeys(side)) for side in zip(*theirs, strict=True))
    priced = {gpu.name: gpu for gpu in pricing.priced_gpus()}
    found: list[Row] = []
    for precision in chosen["precision"] or [None]:
        gpus = [priced[n] for n in names if n in priced and precision in (None, *priced[n].peak_tflops)]
        for model in filter(catalog.configs().__contains__, models if gpus else ()):
            flags = (
                job.OPENING
                | {"model": model, "preset": kind.preset}
                | ({"precision": precision} if precision else {})
            )
            with suppress(InputError):
                found += job.resolve(flags, formula, baseline=kind.baseline).comparisons(gpus=gpus)
    if theirs:
        return [{**row, "of": theirs[key]} for row in found if (key := (row["model"], row["gpu"])) in theirs]
    return found
