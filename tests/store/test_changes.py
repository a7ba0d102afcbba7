import pyarrow as pa
import pytest

from perf.errors import InputError
from perf.store.files import write_run
from tests.helpers import invoke, made_up_run, printed_json, store_run


def around(ms):
    return [ms * (1 + step / 200) for step in range(-2, 3)]


@pytest.mark.parametrize(
    ("after", "verdict", "status"),
    [
        (around(11), "slower", 1),
        (around(9), "faster", 0),
        (around(10.02), "inconclusive", 0),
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


def test_a_file_from_elsewhere_is_compared_with_its_samples_and_environment(tmp_path):
    file = write_run(made_up_run("baseline", {"peft": around(10)}, torch_version="2.11"), tmp_path / "ci")
    store_run("today", {"peft": around(10)}, torch_version="2.13")
    printed = " ".join(invoke("compare", file, "tod").stdout.split())
    assert "torch_version 2.11 2.13" in printed and "9.9, 9.95, 10, 10.05, 10.1" in printed


@pytest.mark.parametrize(
    ("ms", "differing", "warning"),
    [
        (12, {}, "20% more time in B. Nothing that was recorded explains it, so suspect the machine"),
        (120, {"tags": {"sweep": "s"}, "dorabench_version": "9"}, "12.0 times as long in B. Nothing"),
        (
            5,
            {"threads": 4, "machine_id": "other"},
            "50% less time in B. The runs differ in their machine, num",
        ),
    ],
)
def test_a_change_in_stock_peft_points_at_the_machine(ms, differing, warning):
    store_run("a1", {"peft": around(10)})
    store_run("b1", {"peft": around(ms)}, **differing)
    assert warning in invoke("compare", "a1", "b1").stderr


@pytest.mark.parametrize(("peft_ms", "warned"), [(8, True), (10, False)])
def test_so_does_an_uncertain_one_that_matches_ours(peft_ms, warned):
    noisy = (0.6, 0.8, 1, 1.2, 1.4)
    store_run("a1", {"peft": [10 * share for share in noisy], "fused": around(10)})
    store_run("b1", {"peft": [peft_ms * share for share in noisy], "fused": around(8)})
    assert [row["verdict"] for row in printed_json("compare", "a1", "b1")] == ["faster", "inconclusive"]
    assert ("Stock PEFT itself took 20% less" in invoke("compare", "a1", "b1").stderr) == warned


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
