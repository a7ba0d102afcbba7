"""Two runs side by side: is each workload faster, slower, or not told apart from noise?"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from perf.errors import InputError, close_names
from perf.store.database import Snapshot
from perf.store.runs import MATCH, Filters
from perf.store.schema import ENVIRONMENT, WORKLOAD
from perf.workload.settings import model_label, settings_labels

REGRESSIONS = ("slower", "broken")
# These run none of our code, so a change in their time comes from elsewhere.
STOCK = ("peft", "peft_cached", "lora")
# What is recorded that can change their time, in words. Tags and our own version and back ends cannot.
CAUSES = {
    **dict.fromkeys(("gpu", "machine_id", "device_name"), "machine"),
    "driver": "driver",
    "threads": "number of threads",
    "allocator": "memory allocator",
    "python_version": "Python",
    "torch_version": "PyTorch",
    "peft_version": "PEFT",
    "transformers_version": "transformers",
}
OF_RUN = "FROM results WHERE run_id = $run ORDER BY model, workload_id, time_ms DESC"
PAIRS = """
    WITH both_runs AS MATERIALIZED (
        SELECT run_id, workload_id, implementation, status, time_ms, relative_error, n, peak_mib, samples_ms,
            {columns}, gpu, count(DISTINCT gpu) OVER (PARTITION BY run_id, workload_id) AS gpus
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
MAX_HISTORY = 1000
HISTORY = f"""
    SELECT created_at, run_id, workload_id, implementation, time_ms, status, source, backend, machine_id,
        threads, torch_version, peft_version
    FROM results
    WHERE workload_id IN $workloads AND status = 'ok' AND gpu IN (SELECT gpu FROM results WHERE run_id = $run)
    ORDER BY created_at DESC, run_id, workload_id, implementation LIMIT {MAX_HISTORY}"""


def newest_repeats(store: Snapshot, filters: Filters) -> list[str]:
    """The newest run that passes the filters and repeats another; or none."""
    sql = f"""
        SELECT arg_max(run_id, created_at) AS run_id FROM results WHERE {MATCH}
        GROUP BY workload_id, gpu, implementation HAVING count(*) > 1 ORDER BY max(created_at) DESC, run_id
        LIMIT 1"""
    return [row["run_id"] for row in store.rows(sql, **filters)]


def predecessors(store: Snapshot, run: str) -> list[str]:
    """The nearest earlier run of the same workload, on the same hardware if there is one; or none."""
    sql = """
        SELECT a.run_id FROM results AS a JOIN (FROM results WHERE run_id = $run) AS b
        USING (workload_id, implementation)
        WHERE a.run_id != b.run_id
        ORDER BY a.gpu = b.gpu DESC, a.created_at < b.created_at DESC, a.created_at DESC, a.run_id LIMIT 1"""
    return [row["run_id"] for row in store.rows(sql, run=run)]


def find_run(store: Snapshot, text: str) -> str:
    """The run whose id is `text`, or else starts or ends with it."""
    sql = """SELECT DISTINCT run_id FROM results WHERE starts_with(run_id, $text) OR ends_with(run_id, $text)
             ORDER BY run_id != $text, run_id LIMIT 4"""
    found = [row["run_id"] for row in store.rows(sql, text=text)]
    if text in found or len(found) == 1:
        return str(found[0])
    if found:
        raise InputError(f"{text!r} matches several runs, such as {', '.join(found)}.")
    newest = store.rows("SELECT run_id FROM results GROUP BY ALL ORDER BY max(created_at) DESC LIMIT 500")
    close = close_names(text, [row["run_id"] for row in newest])
    hint = f"Did you mean {close[0]}?" if close else "`SELECT DISTINCT run_id FROM results` lists them."
    raise InputError(f"Unknown run {text!r}. {hint}")


def changes(store: Snapshot, run_a: str, run_b: str, threshold: float = 0.0) -> list[dict[str, Any]]:
    """From A to B. A change within `threshold`, a fraction, is inconclusive even if it is certain."""
    if run_a == run_b:
        raise InputError(f"A and B are the same run, {run_a}.")
    rows = store.rows(PAIRS, a=run_a, b=run_b)
    if not any(row["status_a"] and row["status_b"] for row in rows):
        raise InputError(
            f"{run_a} and {run_b} have no workload and implementation in common. {_mismatch(rows)}"
        )
    return [
        {
            "workload": _workload_label(row),
            "implementation": row["implementation"],
            "verdict": _verdict(row, threshold),
            **{column: value for column, value in row.items() if column != "place"},
        }
        for row in rows
    ]


def _workload_label(row: Mapping[str, Any]) -> str:
    place = row["place"] and f" on {row['place']}"
    return f"{model_label(row)}{place}, {row['phase']}: {', '.join(settings_labels(row))}"


def shared_workloads(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    return sorted({row["workload_id"] for row in rows if row["status_a"] and row["status_b"]})


def _verdict(row: Mapping[str, Any], threshold: float) -> str:
    if None in (row["status_a"], row["status_b"]):
        return "only in A" if row["status_a"] else "only in B"
    if (row["status_a"] == "ok") != (row["status_b"] == "ok"):
        return "broken" if row["status_a"] == "ok" else "fixed"
    if row["ratio_low"] and row["ratio_low"] > 1 + threshold:
        return "slower"
    if row["ratio_high"] and row["ratio_high"] < 1 / (1 + threshold):
        return "faster"
    return "inconclusive"


def drift(rows: Sequence[Mapping[str, Any]], differences: Sequence[Mapping[str, Any]]) -> str | None:
    """A warning, if PEFT's own code changed speed: then the verdicts say little about ours."""
    changed = [row for row in rows if row["verdict"] in ("faster", "slower")]
    # Its own change need not be certain: it is enough that it could be the same as one that is.
    ratios = [
        stock["time_ratio"]
        for stock in rows
        if stock["implementation"] in STOCK and stock["time_ratio"]
        for row in changed
        if row["workload"] == stock["workload"]
        and row["ratio_low"] <= stock["time_ratio"] <= row["ratio_high"]
    ]
    if not ratios:
        return None
    ratio = max(ratios, key=lambda ratio: abs(math.log(ratio)))
    amount = (
        f"{ratio:.1f} times as long"
        if ratio >= 2
        else f"{abs(ratio - 1):.0%} {'more' if ratio > 1 else 'less'} time"
    )
    causes = dict.fromkeys(CAUSES[row["setting"]] for row in differences if row["setting"] in CAUSES)
    reason = (
        f"The runs differ in their {', '.join(causes)}, so suspect that, or the machine's load,"
        if causes
        else "Nothing that was recorded explains it, so suspect the machine's load"
    )
    return f"Stock PEFT itself took {amount} in B. {reason} before the code."


def _mismatch(rows: Sequence[Mapping[str, Any]]) -> str:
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


def _environment(rows: Sequence[Mapping[str, Any]], implementations: set[str]) -> dict[str, str]:
    first = rows[0]
    settings = {name: first[name] for name in ("source", *ENVIRONMENT) if name != "tags"}
    settings["gpu"] = ", ".join(sorted({row["gpu"] for row in rows if row["gpu"]})) or None
    settings |= {f"tag {name}": value for name, value in (first["tags"] or {}).items()}
    for row in rows:
        if row["implementation"] in implementations:
            settings[f"backend of {row['implementation']}"] = row["backend"]
    return {name: str(value) for name, value in settings.items() if value is not None}
