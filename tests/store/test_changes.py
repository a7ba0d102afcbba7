import json
import os
import random
import re
import subprocess
import sys
from collections import Counter
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import perf
from perf import paths
from perf.errors import InputError
from perf.store.changes import changes
from perf.store.database import Store
from perf.store.files import write_run
from perf.store.schema import SCHEMA, time_columns
from tests.helpers import invoke, made_up_run, printed_json, store_run, stored
from tests.ui.helpers import answer, chart_rows, shared_link, table_rows, warnings

TRIALS = 300


def verdicts(*arguments):
    return {row["implementation"]: row["verdict"] for row in printed_json("compare", *arguments)}


def around(ms):
    return [ms * (1 + step / 200) for step in range(-2, 3)]


@pytest.mark.parametrize(
    ("after", "verdict", "status"),
    [
        (around(11), "slower", 1),
        (around(9), "faster", 0),
        (around(10.02), "unchanged", 0),
        ([8, 9, 10, 11, 12], "inconclusive", 0),
        ([20.0], "inconclusive", 0),
        ("oom", "broken", 1),
    ],
)
def test_the_verdict_and_the_exit_status(after, verdict, status):
    store_run("before", {"fused": around(10), "lora": around(5)})
    store_run("after", {"fused": after})
    assert [row["verdict"] for row in printed_json("compare", "before", "after")] == [verdict, "only in A"]
    assert invoke("compare", "before", "after").exit_code == status


def test_a_run_is_not_compared_with_itself():
    store_run("only", {"fused": around(10)})
    with pytest.raises(InputError, match="the same run"):
        invoke("compare", "only", "onl")


def test_a_threshold_ignores_a_small_certain_change():
    store_run("a1", {"fused": around(10)})
    store_run("b1", {"fused": around(10.4)})
    assert [invoke("compare", "a1", "b1", "--threshold", percent).exit_code for percent in (0, 5)] == [1, 0]


def test_a_file_from_elsewhere_is_compared_with_its_environment(tmp_path):
    file = write_run(made_up_run("baseline", {"peft": around(10)}, torch_version="2.11"), tmp_path / "ci")
    store_run("today", {"peft": around(10)}, torch_version="2.13")
    printed = " ".join(invoke("compare", file, "tod").stdout.split())
    assert "torch_version 2.11 2.13" in printed
    assert printed_json("compare", file, "tod")[0]["samples_a_ms"] == around(10)


@pytest.mark.parametrize(
    ("peft_ms", "fused_ms", "by_speedup", "by_time"),
    [(30, 15, "unchanged", "slower"), (10, 8, "slower", "faster"), (40, 10, "faster", "unchanged")],
)
def test_the_speedup_is_judged_unless_times_are_asked_for(peft_ms, fused_ms, by_speedup, by_time):
    store_run("a1", {"peft": around(20), "fused": around(10)})
    store_run("b1", {"peft": around(peft_ms), "fused": around(fused_ms)})
    assert verdicts("a1", "b1") == {"fused": by_speedup, "peft": "stock"}
    assert verdicts("a1", "b1", "--absolute")["fused"] == by_time
    usual, absolute = invoke("compare", "a1", "b1"), invoke("compare", "a1", "b1", "--absolute")
    assert (usual.exit_code, absolute.exit_code) == (by_speedup == "slower", peft_ms > 20)
    assert "follow the machine" in absolute.stderr and usual.stderr == ""
    row = printed_json("compare", "a1", "b1")[0]
    assert (row["time_ratio"], row["slowdown"]) == pytest.approx((fused_ms / 10, 2 * fused_ms / peft_ms))


def test_the_baseline_is_one_that_both_runs_have_and_of_the_same_method():
    both = dict.fromkeys(("peft", "lora", "lora_tuned", "fused", "fused_lora"), around(10))
    store_run("a1", both | {"peft_cached": around(5)})
    store_run("b1", both | {"lora_tuned": around(20)})
    rows = printed_json("compare", "a1", "b1")
    assert {row["implementation"]: row["baseline"] for row in rows if row["baseline"]} == {
        "fused": "peft",
        "fused_lora": "lora",
    }
    assert invoke("compare", "a1", "b1").exit_code == 0


def simulated(folder, run_id, slowdown, rounds, draw):
    """Each trial is a workload. The machine's speed differs between runs, and from round to round."""
    trials = []
    for rank in range(1, TRIALS + 1):
        machine = draw.lognormvariate(0, 0.12)
        load = [machine * draw.lognormvariate(0, 0.05) for _ in range(rounds)]
        samples = {
            name: [ms * each * draw.lognormvariate(0, 0.03) for each in load]
            for name, ms in (("peft", 20), ("fused", 10 * slowdown))
        }
        trials.append(made_up_run(run_id, samples, rank=rank))
    write_run(pa.concat_tables(trials), folder)


@pytest.mark.parametrize(("rounds", "caught"), [(5, 0.7), (15, 0.98)])
def test_on_a_simulated_drifting_machine_the_alarm_follows_the_code(rounds, caught, data_dir):
    draw = random.Random(rounds)
    for run_id, slowdown in (("before", 1), ("same", 1), ("slow", 1.15)):
        simulated(data_dir, run_id, slowdown, rounds, draw)
    store = Store().at(None)

    def counts(run, absolute=False):
        rows = changes(store, "before", run, absolute=absolute)
        return Counter(row["verdict"] for row in rows if row["implementation"] == "fused")

    assert counts("same")["slower"] <= 0.025 * TRIALS < counts("same", absolute=True)["slower"]
    assert counts("slow")["slower"] >= caught * TRIALS and counts("slow")["unchanged"] == 0


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ("triton", "peft", "broken"),
        ("triton", "peft+triton", "broken"),
        ("peft+triton", "peft", "broken"),
        ("peft", "triton", "fixed"),
        ("peft+triton", "peft+triton", "unchanged"),
        ("triton", "torch", "unchanged"),
    ],
)
def test_layers_that_fell_back_to_peft_are_broken_whatever_the_time(before, after, verdict):
    for run_id, backend in (("a1", before), ("b1", after)):
        store_run(run_id, {"peft": around(20), "fused": around(10)}, backend=backend)
    assert verdicts("a1", "b1") == {"fused": verdict, "peft": "stock"}


def record(path, *runs):
    """Each run is its kind and its results' times, by whether they ran fused."""
    job = {"model": "tiny", "is_dora": True, "rank": 4, "dropout": 0.0, "target_modules": ["q_proj"]}
    job |= {"batch": 1, "grad_accum": 1}
    shared = {"device": "cpu", "environment": {"device_name": "Test"}, "job": job, "config": {}}
    usual = {"status": "ok", "dropout": "peft", "peak_mib": None}
    written = [
        shared
        | {"kind": kind, "run_id": f"{path.stem}-{day}", "started": f"2099-01-0{day}T00:00:00"}
        | {
            "results": [
                usual | {"fused": fused, "backend": "torch" * fused, "samples_ms": around(ms)}
                for fused, ms in times.items()
            ]
        }
        for day, (kind, times) in enumerate(runs, 1)
    ]
    path.write_text(json.dumps({"dorabench_record": 1, "runs": written}))
    return path


def test_a_record_gives_its_last_measurement_and_is_not_stored(tmp_path):
    fast, slow = (("measure", {False: 20, True: ms}) for ms in (10, 12))
    a = record(tmp_path / "a.json", fast)
    b = record(tmp_path / "b.json", fast, slow, ("training", {True: 5}))
    assert verdicts(a, b) == {"fused_reuse": "slower", "peft": "stock"}
    assert stored("FROM results WHERE model = 'tiny'") == []
    invoke("import", a)
    assert "A is a-1, B is b-2." in invoke("compare", "latest", b).stdout
    assert verdicts(a, b) == verdicts("latest", b)


def test_a_training_that_lost_its_fusing_is_broken(tmp_path):
    a, b = (record(tmp_path / f"{fused}.json", ("training", {fused: 10})) for fused in (True, False))
    assert verdicts(a, b) == {"fused_reuse": "broken", "peft": "only in B"}
    lost = invoke("compare", a, b)
    assert lost.exit_code == 1 and "Fusing was lost" in lost.stderr
    assert invoke("compare", b, a).exit_code == 0


@pytest.mark.parametrize("text", ["", "[]", '{"dorabench_record": 1, "runs": []}', '{"dorabench_record": 1}'])
def test_a_damaged_record_is_bad_input(text, tmp_path):
    (path := tmp_path / "dorabench.json").write_text(text)
    with pytest.raises(InputError, match=r"dorabench\.json"):
        invoke("compare", path, path)


@pytest.mark.parametrize(
    ("name", "run"),
    [("latest", "run3"), ("abc123", "run2"), ("commit=abc123", "run2"), ("2", "run1"), ("n3", "run3")],
)
def test_a_run_is_named_as_the_latest_or_by_a_tag_before_a_part_of_its_id(name, run):
    tags = [{}, {"commit": "abc123", "build": "2"}, {"commit": "abc123"}, {"commit": "def456"}]
    for day, own in enumerate(tags):
        store_run(f"run{day}", {"fused": around(10)}, tags=own, created_at=datetime(2020, 6, day + 1))
    assert f"B is {run}." in invoke("compare", "run0", name).stdout


def test_the_shipped_runs_are_nobodys_latest():
    with pytest.raises(InputError, match="you have stored none"):
        invoke("compare", "latest", "latest")


def test_the_version():
    assert invoke("--version").stdout == f"dorabench {perf.__version__}\n"


def test_the_manuals_ci_recipe_passes_at_first_and_fails_on_a_slowdown(tmp_path):
    manual = (paths.ROOT / "docs" / "comparing.md").read_text(encoding="utf-8")
    recipe = re.search(r"## In CI.*?```sh\n(.*?)```", manual, re.DOTALL)[1]
    script = f'dorabench() {{ "{sys.executable}" -m perf "$@"; }}\n{recipe}'
    job = "--model linear-32x32 --rank 4 --seq-len 8 --impl peft,fused"

    def ci(commit, base):
        given = {"JOB": job, "COMMIT": commit, "BASE": base, "PYTHONPATH": str(paths.ROOT)}
        options = {"cwd": tmp_path, "env": os.environ | given, "capture_output": True, "text": True}
        return subprocess.run(["sh", "-c", script], **options)

    first = ci("first", "")
    assert first.returncode == 0, first.stderr
    # So far ahead that no noise can hide the difference.
    (file,) = tmp_path.rglob("*.parquet")
    rows = pq.read_table(file).to_pylist()
    for row in rows:
        row |= time_columns(around(1e6 if row["implementation"] == "peft" else 1))
    pq.write_table(pa.Table.from_pylist(rows, SCHEMA), file)
    second = ci("second", "first")
    assert second.returncode == 1 and re.search("Fused +slower", second.stdout), second.stderr


def test_the_page_judges_as_the_command_does_and_draws_the_speedups_history(visitor):
    for day, (peft_ms, fused_ms) in enumerate([(30, 10), (20, 10), (40, 20)], 1):
        samples = {"peft": around(peft_ms), "fused": around(fused_ms)}
        store_run(f"run{day}", samples, created_at=datetime(2026, 6, day))
    usual = visitor.open("/compare?gpu=Test+GPU")
    assert answer(usual) == "From A to B: 1 unchanged."
    assert {"Implementation": "Fused", "Baseline": "PEFT's DoRA", "Speedup in B": "2.00×"}.items() <= next(
        row for row in table_rows(usual) if row["Open"]
    ).items()
    assert [row["speedup"] for row in chart_rows(usual)[0]] == pytest.approx([2, 2, 3])

    absolute = visitor.open(shared_link(visitor.open("/compare?gpu=Test+GPU&judge=absolute")))
    assert answer(absolute).startswith("From A to B: 2 slower.") and warnings(absolute) == []
    assert sorted(row["time_ms"] for row in chart_rows(absolute)[0]) == [10, 10, 20, 20, 30, 40]


def test_the_page_says_that_fusing_was_lost(visitor):
    store_run("a1", {"fused": around(10)})
    store_run("b1", {"peft": around(20)})
    assert "Fusing was lost" in answer(visitor.open("/compare?before=a1&after=b1"))


def test_a_run_on_two_gpus_is_compared_gpu_by_gpu(data_dir):
    for run in ("a1", "b1"):
        parts = [made_up_run(run, {"fused": around(ms)}, gpu=gpu) for gpu, ms in (("A100", 30), ("H200", 10))]
        write_run(pa.concat_tables(parts), data_dir)
    rows = printed_json("compare", "a1", "b1")
    assert [(row["time_a_ms"], row["time_b_ms"]) for row in rows] == [(30, 30), (10, 10)]
    assert " on H200" in rows[1]["workload"]


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ("second", "differ in rank"),
        ("secnod", "Did you mean second"),
        ("2026", "several runs"),
        ("no.parquet", "cannot be used"),
    ],
)
def test_what_cannot_be_compared_is_an_error(other, cause):
    store_run("first", {"fused": around(10)})
    store_run("second", {"fused": around(10)}, rank=4)
    with pytest.raises(InputError, match=cause):
        invoke("compare", "first", other)


def test_the_history_has_other_runs_of_the_same_workload_only():
    for run_id in ("first", "second", "third"):
        store_run(run_id, {"fused": around(10)})
    store_run("elsewhere", {"fused": around(10)}, rank=4)
    printed = invoke("compare", "first", "second").stdout
    assert "third" in printed and "elsewhere" not in printed


def test_the_history_has_each_runs_speedup_and_tags_under_titles():
    for run_id, ms in (("first", 20), ("second", 20), ("third", 35)):
        store_run(run_id, {"peft": around(ms), "fused_reuse": around(10)}, tags={"commit": run_id[:3]})
    printed = " ".join(invoke("compare", "first", "second").stdout.split())
    assert "third Fused, PEFT's dropout 3.5 10 commit=thi" in printed and "fused_reuse" not in printed
