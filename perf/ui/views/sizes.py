"""The frames of the size page: one set-up across ranks and tokens, and all set-ups by model and GPU."""

import statistics
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import polars as pl

from perf.store import comparisons
from perf.store.comparisons import SETUP, Selection
from perf.store.database import Snapshot
from perf.store.schema import WORKLOAD
from perf.ui.kit import filters
from perf.ui.kit.text import title_of
from perf.ui.views.comparisons import threads_label, with_interval
from perf.workload.implementations import implementation
from perf.workload.settings import model_label, settings_labels, tokens_label

PARAMETERS = ("setup", "against", "cell")
MAX_SETUPS = 100
MAP_KEYS = ("source", "implementation", "model", "layers", "gpu")


def setups(store: Snapshot, selection: Selection) -> pl.DataFrame:
    """Filtered afterwards, so that the store's remembered answer serves every filter."""
    found = comparisons.setups(store, replace(selection, model=(), gpu=(), precision=()))
    return filters.passing(pl.DataFrame(found), {name: getattr(selection, name) for name in filters.LABELS})


def opening(store: Snapshot, selection: Selection, found: pl.DataFrame, runs: list[str]) -> list[str]:
    """The id of the set-up to which the last of `runs` belongs, if it is among those `found`."""
    if not runs:
        return []
    of_run = setups(store, replace(selection, run_id=runs[-1])).head(1)
    return found.join(of_run, on=[*SETUP, "short_loss"], how="semi", nulls_equal=True)["setup"].to_list()


def listed_setups(found: pl.DataFrame, wanted: list[str]) -> dict[str, dict[str, Any]]:
    """As many as a select box can take, with those `wanted`. Each reads as a workload without a size."""
    listed = found.filter((pl.int_range(pl.len()) < MAX_SETUPS) | pl.col("setup").is_in(wanted))
    sizeless = listed.with_columns(loss_tokens="short_loss", rank=None, seq_len=None)
    return {row["setup"]: row for row in sizeless.to_dicts()}


def settings_of(setup: Mapping[str, Any]) -> str:
    facts = [*settings_labels(setup), *([f"{setup['backend']} back end"] if setup["backend"] else [])]
    facts += [threads_label(setup["threads"])] if setup["threads_vary"] and setup["threads"] else []
    return ", ".join(facts)


def setup_label(setup: Mapping[str, Any]) -> str:
    whose = "yours" if setup["source"] == "measured" and not setup["given"] else setup["source"]
    return (
        f"{model_label(setup)} on {setup['gpu']} · {title_of(setup['implementation'])} · {setup['cells']} "
        f"{'size' if setup['cells'] == 1 else 'sizes'} · {settings_of(setup)} · {whose} · {setup['setup']}"
    )


def cells(store: Snapshot, setup: Mapping[str, Any], baseline: str) -> pl.DataFrame:
    frame = with_interval(pl.DataFrame(comparisons.cells(store, setup, baseline)))
    return frame.sort("rank", "seq_len", "implementation")


def subject(frame: pl.DataFrame, setup: Mapping[str, Any], baseline: str) -> str:
    """The set-up's implementation. Where that is the baseline, the nearest that ran beside it."""
    beside = [implementation(name) for name in frame["implementation"].unique().sort() if name != baseline]
    if setup["implementation"] != baseline or not beside:
        return str(setup["implementation"])
    return max(beside, key=lambda entry: (entry.fused and entry.is_dora, entry.name == "peft")).name


def by_model_and_gpu(found: pl.DataFrame) -> pl.DataFrame:
    """Geometric means over `setups`, each with the settings of the largest as an example."""
    settings = [name for name in SETUP if name in WORKLOAD and name not in MAP_KEYS]
    means = found.group_by(*MAP_KEYS, "widened", maintain_order=True).agg(
        pl.col(settings).first(),
        rank=pl.col("max_rank").first(),
        seq_len=pl.col("max_tokens").first(),
        loss_tokens=pl.col("short_loss").first(),
        speedup=(pl.col("log_sum").sum() / pl.col("matched").sum()).exp().fill_nan(None),
        matched=pl.col("matched").sum(),
        total=pl.col("cells").sum(),
    )
    # Widened products gain from the CPU, not from fusion, so they count only where nothing else does.
    best = means.sort(pl.col("matched") == 0, "widened").unique(MAP_KEYS, keep="first")
    return best.sort(
        pl.col("source") != "measured",
        "source",
        pl.col("implementation") != "fused_adapter_dropout",
        "implementation",
        pl.col("model").str.starts_with("linear-"),
        *MAP_KEYS[2:],
    )


def map_figures(means: pl.DataFrame, baseline: str) -> pl.DataFrame:
    """The maps, for a download, where they follow the rows of the curves."""
    return means.select(
        *MAP_KEYS,
        "widened",
        figure=pl.lit("by model and GPU"),
        baseline=pl.lit(baseline),
        mean_speedup="speedup",
        configurations_matched="matched",
        configurations="total",
    )


def sentence(own: pl.DataFrame, setup: Mapping[str, Any], baseline: str) -> str:
    """`own` has the rows of one implementation."""
    place = f"{setup['source'].capitalize()} on {setup['gpu']} for {model_label(setup)}"
    ours, theirs = (implementation(name).title for name in (own["implementation"][0], baseline))
    timed = own.drop_nulls("speedup").sort("speedup").select("speedup", "rank", "seq_len").to_dicts()
    if not timed:
        return f"{place}: no size has times for both {theirs} and {ours}."

    def at(row: Mapping[str, Any]) -> str:
        return f"{row['speedup']:.2f}× at rank {row['rank']} and {tokens_label(row['seq_len'])}"

    mean = statistics.geometric_mean(row["speedup"] for row in timed)
    spread = f", from {at(timed[0])} to {at(timed[-1])}" if len(timed) > 1 else ""
    losses = sum(row["speedup"] < 1 for row in timed)
    caveat = " Part of that is from widening emulated products, not from fusion." if setup["widened"] else ""
    return (
        f"{place}: {ours} has {mean:.2f}× the speed of {theirs}, as a geometric mean over {len(timed)} of "
        f"{len(own)} sizes{spread}. It is slower at {losses or 'none'} of them.{caveat}"
    )


def with_pareto_front(cell: pl.DataFrame) -> pl.DataFrame:
    """A DoRA is on the front if no other is as good in both time and memory, and better in one."""
    points = cell.filter(status="ok").drop_nulls(["time_ms", "peak_mib"])
    rows = points.select("implementation", "time_ms", "peak_mib").rows()
    costs = [(time, peak) for name, time, peak in rows if implementation(name).is_dora]

    def beaten(time: float, peak: float) -> bool:
        return any(t <= time and p <= peak and (t, p) != (time, peak) for t, p in costs)

    front = [implementation(name).is_dora and not beaten(time, peak) for name, time, peak in rows]
    return points.with_columns(on_front=pl.Series(front, dtype=pl.Boolean))
