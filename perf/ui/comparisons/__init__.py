"""A comparison is a row: an implementation against its baseline, on one job. It reads alike on every page.

Stored ones come from `stored`, and estimated ones from `job.LinkedJob.comparisons`. Beside the columns of
store/pairs.sql each has `name`, `facts`, `origin`, `interval`, `widened`, and the `target` that it opens.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from perf.estimate import accuracy
from perf.estimate.wording import counted
from perf.store.comparisons import Selection, pairs
from perf.ui.kit import link, report
from perf.ui.kit.data import snapshot
from perf.ui.kit.text import PHASE_TITLES, TOO_NOISY, interval, title_of
from perf.workload.implementations import DORA, IMPLEMENTATIONS, LINEUPS, LORA, implementation
from perf.workload.setting import Row
from perf.workload.settings import model_label, settings_labels

ESTIMATED, MAX_ROWS = "estimated", 200
FORMULAS = {"adapter": "Adapter-only dropout", "peft": "PEFT's own dropout"}
METHODS = {DORA: "DoRA", LORA: "LoRA"}
FUSED = [name for name, entry in IMPLEMENTATIONS.items() if entry.fused]
FAILURES = {"mismatch": "failed its check", "error": "crashed", None: "was not part of this run"}
# No column is called as a result's time is, so that an import cannot take an estimate for a measurement.
RENAMED = {"time_ms": "implementation_ms", "baseline_time_ms": "baseline_ms", "lora_time_ms": "lora_ms"}
RENAMED["tuned_time_ms"] = "tuned_lora_ms"
DOWNLOADED = (
    *("source", "model", "layers", "gpu", "precision", "phase", "rank", "seq_len", "batch", "implementation"),
    *("baseline", "speedup", "speedup_low", "speedup_high", *RENAMED, "peak_mib", "baseline_peak_mib"),
    *("needed_mib", "status", "run_id", "workload_id", "command"),
)
AMOUNTS = {"time_ms": "Time (ms)", "baseline_time_ms": "Baseline (ms)"}
AMOUNTS |= {"peak_mib": "Peak (MiB)", "baseline_peak_mib": "Baseline (MiB)"}


def formula() -> str:
    return str(link.choice(link.FORMULA, FORMULAS) or "adapter")


def method() -> str:
    return str(link.choice(link.METHOD, METHODS) or DORA)


def preference(name: str, dropout_formula: str | None = None) -> tuple[int, ...]:
    """A sorting key. What the link names comes first, then what stands for fusing, then other DoRAs."""
    entry, is_named = implementation(name), not dropout_formula and name in link.values("implementation")
    is_other_formula = entry.options.dropout == "adapter" != (dropout_formula or formula())
    lineup = LINEUPS.get(entry.method, ())
    step = lineup.index(name) if entry.fused and name in lineup else 0
    return (
        not is_named,
        not entry.fused,
        entry.method != method(),
        is_other_formula,
        -step,
        not entry.own_backend,
    )


def of_ours(rows: Sequence[Row]) -> list[Row]:
    """Those of the one implementation that stands for fusing. The link's run comes first, then the newest."""
    names = [row["implementation"] for row in rows if row["implementation"] != row["baseline"]]
    ours, named = min(dict.fromkeys(names), key=preference, default=None), link.values("run")
    found = [row for row in rows if row["implementation"] == ours]
    return sorted(
        found, key=lambda r: (r["run_id"] in named, not r["widened"], r["created_at"]), reverse=True
    )


def stored(selection: Selection, most: int = MAX_ROWS) -> list[Row]:
    return of_frame(pl.DataFrame(pairs(snapshot(), selection, most)))


def of_frame(frame: pl.DataFrame) -> list[Row]:
    """Of `store.comparisons.pairs`. `name` and `facts` together tell the rows apart."""
    varying = [name for name in ("machine_id", "threads") if _varies_on_one_gpu(frame, name)]
    rows = frame.drop("samples_ms").to_dicts()
    for row in rows:
        pair = {name: row[name] for name in ("implementation", "baseline")}
        row |= {
            "name": model_label(row),
            "facts": _facts(row, varying),
            "origin": origin(row),
            "interval": interval(row["speedup_low"], row["speedup_high"]),
            "widened": "widened" in (row["backend"] or ""),
            "target": ("result", link.of_result(row) | pair),
        }
    return list(rows)


def is_cut(rows: Sequence[Row]) -> bool:
    """Whether more stored ones matched than these."""
    return len(rows) < sum({row["source"]: row["matches"] for row in rows}.values())


def origin(row: Row) -> str:
    return "yours" if row["source"] == "measured" and not row["shipped"] else str(row["source"])


def is_on_a_cpu(row: Row) -> bool:
    return (row["gpu"] or "").startswith("CPU")


def _varies_on_one_gpu(frame: pl.DataFrame, column: str) -> bool:
    known = frame.select("gpu", column).drop_nulls(column)
    return known.n_unique() > known["gpu"].n_unique()


def _facts(row: Row, varying: Sequence[str]) -> list[str]:
    facts = settings_labels(row)
    if row["padding"]:
        facts.append(f"{row['padding']:.0%} padding")
    if implementation(row["implementation"]).own_backend and row["backend"]:
        facts.append(f"{row['backend']} back end")
    # Only a hub id or a folder can have real ones.
    if (weights := (row["tags"] or {}).get("weights")) and (weights != "random" or "/" in row["model"]):
        facts.append(f"{weights} weights")
    if "threads" in varying and row["threads"]:
        facts.append(counted(row["threads"], "thread"))
    if "machine_id" in varying and row["machine_id"]:
        facts.append(f"machine {row['machine_id'][:6]}")
    return facts


def number(row: Row) -> str:
    """An estimate does not claim a second decimal."""
    return f"≈{row['speedup']:.1f}×" if row["source"] == ESTIMATED else f"{row['speedup']:.2f}×"


def figure(row: Row) -> str:
    """For where a speedup stands without its interval."""
    if not row["speedup"]:
        return "does not fit" if "oom" in (row["status"], row["baseline_status"]) else "no speedup"
    return TOO_NOISY if row["interval"] == TOO_NOISY else number(row)


def titles(row: Row) -> tuple[str, str]:
    """Of the implementation and its baseline. The paper's `peft` is not an installed PEFT."""
    ours, baseline = (implementation(row[side]).title for side in ("implementation", "baseline"))
    is_papers = (row["source"], row["baseline"]) == ("published", "peft")
    return ours, "the paper's copy of PEFT 0.18" if is_papers else baseline


def sentence(row: Row) -> str:
    ours, baseline = titles(row)
    timed = PHASE_TITLES.get(row["phase"], "phase unknown").lower()
    opening = f"{row['source'].capitalize()} for {row['name']} on {row['gpu'] or 'unknown hardware'}"
    if not row["speedup"]:
        return f"{opening} ({timed}): there is no speedup. {why_none(row)}"
    if row["interval"] == TOO_NOISY:
        return f"{opening} ({timed}): too noisy to tell {ours} from {baseline}. More repeats would help."
    within = f" (95% interval {row['interval']})" if row["interval"] else ""
    return f"{opening} ({timed}): {number(row)} the speed of {baseline}{within}, for {ours}."


def why_none(row: Row) -> str:
    """What went wrong on either side."""
    if row["source"] == ESTIMATED and row["baseline_status"] == "oom":
        if row["status"] == "oom":
            return "It does not fit, fused or not."
        return f"It fits, but not with {titles(row)[1]}."
    failures, notes = FAILURES | {"oom": "does not fit" if "estimate" in row else "ran out of memory"}, []
    for side, name in (("", row["implementation"]), ("baseline_", row["baseline"])):
        status, message = row[f"{side}status"], row[f"{side}message"]
        if status in failures:
            notes.append(f"{title_of(name)} {failures[status]}.")
        if message and status != "oom":
            notes.append(message)
    return " ".join(dict.fromkeys(notes))


def error_of(row: Row) -> str:
    """Of estimates like this one."""
    return accuracy.error_of(row["estimate"])


def shared_facts(rows: Sequence[Row]) -> list[str]:
    """What holds for every row, and can be said once."""
    return [fact for fact in rows[0]["facts"] if all(fact in row["facts"] for row in rows)]


def record(rows: Sequence[Row]) -> None:
    """As the page's download. A shared link notices when a result goes or an estimate is revised."""
    lines = [
        {name: row.get(name) for name in DOWNLOADED} | {"settings": ", ".join(row["facts"])} for row in rows
    ]
    frame = pl.DataFrame(lines, [*DOWNLOADED, "settings"], infer_schema_length=None).rename(RENAMED)
    report.rows(frame, digested=False)
    is_estimate = pl.col("source").cast(pl.String) == ESTIMATED
    report.rows(frame.filter(~is_estimate), downloaded=False)
    report.rows(frame.filter(is_estimate).select("implementation_ms", "peak_mib"), downloaded=False)


def draw_table(rows: Sequence[Row]) -> None:
    shared = shared_facts(rows)
    figures: Mapping[str, Sequence[Any]] = {
        "Speedup": [row["speedup"] and number(row) for row in rows],
        "95% interval": [row["interval"] for row in rows],
        **{title: [_amount(row[column]) for row in rows] for column, title in AMOUNTS.items()},
    }
    columns = {
        "Job": [f"{row['name']} on {row['gpu']}" for row in rows],
        "Source": [row["origin"] for row in rows],
        "Implementation": [f"{title_of(row['implementation'])}, over {titles(row)[1]}" for row in rows],
        **figures,
        "Settings": [", ".join(fact for fact in row["facts"] if fact not in shared) for row in rows],
        "Note": [why_none(row) for row in rows],
    }
    frame = pl.DataFrame({name: cells for name, cells in columns.items() if any(cells)})
    report.table(frame, dict.fromkeys(figures, "{}"), link.urls(row["target"] for row in rows))
    if shared:
        report.note(f"Every row: {', '.join(shared)}.")


def _amount(value: float | None) -> str | None:
    if value is None:
        return None
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"
