"""Two runs side by side: is each workload faster, slower, unchanged, or not told apart from noise?"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from perf import intervals
from perf.errors import InputError, close_names
from perf.store.database import Snapshot
from perf.store.runs import IS_OWN, MATCH, Filters
from perf.store.schema import ENVIRONMENT, WORKLOAD
from perf.workload.implementations import BASELINES, RIVALS, implementation
from perf.workload.setting import Row
from perf.workload.settings import model_label, settings_labels

REGRESSIONS = ("slower", "broken")
# No interval is a point, so without a threshold "unchanged" needs a margin of its own.
NEGLIGIBLE = 0.05
SLOWDOWN = "A slowdown is A's speedup over B's, or with no baseline B's time over A's, with its 95% interval."
JUDGED = ("baseline", "speedup_a", "speedup_b", "slowdown", "slowdown_low", "slowdown_high")
INTERNAL = ("place", "gpu_a", "gpu_b", "backend_a", "backend_b")
OF_RUN = "FROM results WHERE run_id = $run ORDER BY model, workload_id, time_ms DESC"
PAIRS = """
    WITH both_runs AS MATERIALIZED (
        SELECT run_id, workload_id, implementation, status, time_ms, relative_error, n, peak_mib, samples_ms,
            {columns}, backend, gpu, count(DISTINCT gpu) OVER (PARTITION BY run_id, workload_id) AS gpus
        FROM results WHERE run_id IN ($a, $b)
    ),
    -- Two runs may be on different GPUs. But where one has a workload on several, each meets only its like.
    placed AS (
        SELECT *, if(max(gpus) OVER (PARTITION BY workload_id) > 1, concat(gpu), '') AS place FROM both_runs
    ),
    a AS (FROM placed WHERE run_id = $a),
    b AS (FROM placed WHERE run_id = $b)
    SELECT
        workload_id, implementation, place, {workload},
        a.status AS status_a, b.status AS status_b, a.time_ms AS time_a_ms, b.time_ms AS time_b_ms,
        a.gpu AS gpu_a, b.gpu AS gpu_b, a.backend AS backend_a, b.backend AS backend_b,
        a.peak_mib AS peak_a_mib, b.peak_mib AS peak_b_mib,
        a.samples_ms AS samples_a_ms, b.samples_ms AS samples_b_ms,
        valid_ms(b.status, b.time_ms) / valid_ms(a.status, a.time_ms) AS time_ratio,
        time_ratio / margin(a.relative_error, a.n, b.relative_error, b.n) AS ratio_low,
        time_ratio ** 2 / ratio_low AS ratio_high
    FROM a FULL JOIN b USING (workload_id, implementation, place)
    ORDER BY time_ratio IS NULL, model, workload_id, place, implementation
""".format(
    columns=", ".join(f'"{name}"' for name in WORKLOAD),
    workload=", ".join(f'coalesce(a."{name}", b."{name}") AS "{name}"' for name in WORKLOAD),
)
SPEEDUPS = """
    SELECT [run_id, workload_id, gpu, implementation, baseline] AS key, speedup, speedup_low, speedup_high
    FROM speedups WHERE run_id IN $runs AND baseline IN $baselines"""
HISTORY = """
    SELECT created_at, run_id, workload_id, implementation, time_ms, status, results.backend,
        results.machine_id, results.threads, trim(tags::VARCHAR, '{}') AS tags,
        speedup, speedup_low, speedup_high
    FROM results LEFT JOIN (
        FROM speedups WHERE workload_id IN $workloads AND [workload_id, implementation, baseline] IN $judged
    ) USING (created_at, run_id, workload_id, gpu, implementation, time_ms)
    WHERE workload_id IN $workloads AND status = 'ok' AND gpu IN (SELECT gpu FROM results WHERE run_id = $run)
    ORDER BY created_at DESC, run_id, workload_id, implementation LIMIT 1000"""
NAMED = f"""
    SELECT run_id FROM results
    WHERE run_id = $text OR {IS_OWN} AND (
        $text = 'latest' OR $text IN map_values(tags)
        OR $text IN [tag.key || '=' || tag.value FOR tag IN map_entries(tags)]
    )
    ORDER BY run_id != $text, created_at DESC NULLS LAST, run_id DESC LIMIT 1"""


def newest_repeats(store: Snapshot, filters: Filters) -> list[str]:
    """The newest run that passes the filters and repeats another; or none."""
    sql = f"""
        SELECT arg_max(run_id, created_at) AS run_id FROM results WHERE {MATCH}
        GROUP BY workload_id, gpu, implementation HAVING count(*) > 1
        ORDER BY bool_and(shipped) AND implementation IN $stock, max(created_at) DESC, run_id LIMIT 1"""
    return [row["run_id"] for row in store.rows(sql, stock=RIVALS, **filters)]


def predecessors(store: Snapshot, run: str) -> list[str]:
    """The nearest earlier run of the same workload, on the same hardware if there is one; or none."""
    sql = """
        SELECT a.run_id FROM results AS a JOIN (FROM results WHERE run_id = $run) AS b
        USING (workload_id, implementation)
        WHERE a.run_id != b.run_id
        ORDER BY a.gpu = b.gpu DESC, a.created_at < b.created_at DESC, a.created_at DESC, a.run_id LIMIT 1"""
    return [row["run_id"] for row in store.rows(sql, run=run)]


def find_run(store: Snapshot, text: str) -> str:
    """The run with this id, the user's latest, their newest with this tag, or else by a part of an id."""
    sql = """SELECT DISTINCT run_id FROM results WHERE starts_with(run_id, $text) OR ends_with(run_id, $text)
             ORDER BY run_id LIMIT 4"""
    found = [row["run_id"] for row in store.rows(NAMED, text=text) or store.rows(sql, text=text)]
    if len(found) == 1:
        return str(found[0])
    if text == "latest":
        raise InputError("There is no latest run: you have stored none.")
    if found:
        raise InputError(f"{text!r} matches several runs, such as {', '.join(found)}.")
    newest = store.rows("SELECT run_id FROM results GROUP BY ALL ORDER BY max(created_at) DESC LIMIT 500")
    close = close_names(text, [row["run_id"] for row in newest])
    hint = f"Did you mean {close[0]}?" if close else "`SELECT DISTINCT run_id FROM results` lists them."
    raise InputError(f"Unknown run or tag {text!r}. {hint}")


def changes(
    store: Snapshot, run_a: str, run_b: str, threshold: float = 0.0, absolute: bool = False
) -> list[dict[str, Any]]:
    """From A to B, by speedups where both have them. A change within `threshold`, a fraction, is none."""
    if run_a == run_b:
        raise InputError(f"A and B are the same run, {run_a}.")
    rows, workloads = store.rows(PAIRS, a=run_a, b=run_b), defaultdict(list)
    found = [] if absolute else store.rows(SPEEDUPS, runs=[run_a, run_b], baselines=BASELINES)
    speedups = {tuple(row.pop("key")): intervals.Speedup(*row.values()) for row in found}
    for row in rows:
        workloads[row["workload_id"], row["place"]].append(row)
        row |= zip(JUDGED, _figures(row, run_a, run_b, speedups), strict=True)

    compared = []
    for row in rows:
        beside = workloads[row["workload_id"], row["place"]]
        verdict = _breakage(row, beside) or _verdict(row, beside, threshold)
        first = {
            "workload": _workload_label(row),
            "implementation": row["implementation"],
            "verdict": verdict,
        }
        compared.append(first | {column: value for column, value in row.items() if column not in INTERNAL})
    if all(row["verdict"].startswith("only in") for row in compared):
        raise InputError(
            f"{run_a} and {run_b} have no workload and implementation in common. {_mismatch(rows)}"
        )
    return compared


def _figures(row: Row, run_a: str, run_b: str, speedups: Mapping[Any, intervals.Speedup]) -> tuple[Any, ...]:
    """For `JUDGED`. The baseline is the fairest that both runs have, and of the same method if one is."""
    own = implementation(row["implementation"])
    for baseline in sorted(BASELINES, key=lambda name: implementation(name).is_dora != own.is_dora):
        a = speedups.get((run_a, row["workload_id"], row["gpu_a"], own.name, baseline))
        b = speedups.get((run_b, row["workload_id"], row["gpu_b"], own.name, baseline))
        if a and b and own.name not in RIVALS:
            return baseline, a.value, b.value, *intervals.ratio(a, b)
    return None, None, None, row["time_ratio"], row["ratio_low"], row["ratio_high"]


def _workload_label(row: Row) -> str:
    place = row["place"] and f" on {row['place']}"
    return f"{model_label(row)}{place}, {row['phase']}: {', '.join(settings_labels(row))}"


def _breakage(row: Row, beside: Sequence[Row]) -> str | None:
    a, b = _health(row, beside, "a"), _health(row, beside, "b")
    if a is None or b is None:
        return "only in A" if row["status_a"] else "only in B"
    return None if a == b else "broken" if a > b else "fixed"


def _health(row: Row, beside: Sequence[Row], side: str) -> float | None:
    """0 if it failed, 1 if it ran, and for ours up to 2 as its layers ran fused. None if it was not tried."""
    is_ours, status = implementation(row["implementation"]).own_backend, f"status_{side}"
    if not row[status]:
        # A training in which nothing could be fused is recorded as stock.
        tried = {implementation(other["implementation"]).own_backend for other in beside if other[status]}
        return 0.5 if is_ours and tried == {False} and "ok" in (row["status_a"], row["status_b"]) else None
    if row[status] != "ok":
        return 0
    fused = {backend != "peft" for backend in (row[f"backend_{side}"] or "").split("+")}
    return 1 + is_ours * sum(fused) / len(fused)


def _verdict(row: Row, beside: Sequence[Row], threshold: float) -> str:
    if row["implementation"] in RIVALS and any(other["baseline"] for other in beside):
        return "stock"
    low, high, margin = row["slowdown_low"], row["slowdown_high"], 1 + (threshold or NEGLIGIBLE)
    if low is None:
        return "inconclusive"
    if low > 1 + threshold:
        return "slower"
    if high < 1 / (1 + threshold):
        return "faster"
    return "unchanged" if 1 / margin <= low and high <= margin else "inconclusive"


def remarks(rows: Sequence[Row]) -> list[str]:
    """What the verdicts alone do not say."""
    applying = {
        "Fusing was lost: B ran PEFT's own code where A ran ours.": (
            row["verdict"] == "broken" and row["status_b"] in ("ok", None) for row in rows
        ),
        "A verdict without a baseline is of times, which also follow the machine and its load.": (
            row["verdict"] in ("faster", "slower") and not row["baseline"] for row in rows
        ),
        "Inconclusive means that these runs cannot tell. More rounds narrow the interval.": (
            row["verdict"] == "inconclusive" for row in rows
        ),
    }
    return [remark for remark, applies in applying.items() if any(applies)]


def brief(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """For a reader. It names the workload only where there are several, and has no empty column."""
    several = len({row["workload"] for row in rows}) > 1
    lines = [
        {
            "Implementation": implementation(row["implementation"]).label,
            "Verdict": row["verdict"],
            "Slowdown": row["slowdown"] and str(intervals.Speedup(*(row[name] for name in JUDGED[-3:]))),
            "Baseline": row["baseline"] and implementation(row["baseline"]).label,
            "Speedup in A": row["speedup_a"],
            "Speedup in B": row["speedup_b"],
            "A (ms)": row["time_a_ms"],
            "B (ms)": row["time_b_ms"],
            "Workload": row["workload"] if several else None,
        }
        for row in rows
    ]
    filled = [title for title in lines[0] if any(line[title] for line in lines)]
    return [{title: line[title] for title in filled} for line in lines]


def history(store: Snapshot, rows: Sequence[Row], run_b: str) -> pa.Table:
    """Of these rows' workloads on B's hardware, the newest first, with the speedups that were judged."""
    workloads = sorted({row["workload_id"] for row in rows if row["status_b"]})
    judged = [[row["workload_id"], row["implementation"], row["baseline"] or ""] for row in rows]
    return store.query(HISTORY, {"workloads": workloads, "judged": judged, "run": run_b})


def _mismatch(rows: Sequence[Row]) -> str:
    columns = [name for name in (*WORKLOAD, "implementation") if len({row[name] for row in rows}) > 1]
    in_workload = [name for name in columns if name in WORKLOAD]
    return f"They differ in {', '.join(in_workload or columns)}."


def environment_differences(store: Snapshot, run_a: str, run_b: str) -> list[dict[str, str | None]]:
    sides = [store.rows(OF_RUN, run=run) for run in (run_a, run_b)]
    shared = set.intersection(*({row["implementation"] for row in rows} for rows in sides))
    a, b = (_environment(rows, shared) for rows in sides)
    return [
        {"setting": name, "a": a.get(name), "b": b.get(name)} for name in a | b if a.get(name) != b.get(name)
    ]


def _environment(rows: Sequence[Row], implementations: set[str]) -> dict[str, str]:
    first = rows[0]
    settings = {name: first[name] for name in ("source", *ENVIRONMENT) if name != "tags"}
    settings["gpu"] = ", ".join(sorted({row["gpu"] for row in rows if row["gpu"]})) or None
    settings |= {f"tag {name}": value for name, value in (first["tags"] or {}).items()}
    for row in rows:
        if row["implementation"] in implementations:
            settings[f"backend of {implementation(row['implementation']).title}"] = row["backend"]
    return {name: str(value) for name, value in settings.items() if value is not None}
