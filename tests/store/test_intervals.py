import random

import pyarrow as pa
import pytest

from perf.intervals import margin
from perf.store.changes import changes
from perf.store.database import Store
from perf.store.files import write_run
from tests.helpers import made_up_run, store_run, stored

TRIALS = 600
NOISES = {
    "lognormal": lambda draw: draw.lognormvariate(0, 0.4),
    "exponential tail": lambda draw: 1 + draw.expovariate(5),
    "stalls": lambda draw: draw.gauss(1, 0.02) * (draw.uniform(2, 8) if draw.random() < 0.1 else 1),
}


def simulate(folder, run_id, median, n, noise, draw):
    """Each trial is an implementation of its own."""
    samples = {f"trial {index}": [median * noise(draw) for _ in range(n)] for index in range(TRIALS)}
    write_run(made_up_run(run_id, samples), folder)


@pytest.mark.parametrize("n", [3, 5, 10, 30])
@pytest.mark.parametrize("noise", NOISES)
def test_intervals_cover_the_truth_under_skewed_noise(noise, n, data_dir):
    draw = random.Random(n)
    simulate(data_dir, "a", 10, n, NOISES[noise], draw)
    simulate(data_dir, "b", 15, n, NOISES[noise], draw)
    rows = changes(Store().at(None), "a", "b")
    assert sum(row["ratio_low"] <= 1.5 <= row["ratio_high"] for row in rows) >= 0.93 * TRIALS


@pytest.mark.parametrize("n", [5, 20])
def test_a_ten_percent_slowdown_under_two_percent_noise_is_caught(n, data_dir):
    draw = random.Random(n)
    for run_id, median in (("a", 10), ("b", 11)):
        simulate(data_dir, run_id, median, n, lambda draw: draw.lognormvariate(0, 0.02), draw)
    assert sum(row["verdict"] == "slower" for row in changes(Store().at(None), "a", "b")) >= 0.98 * TRIALS


def test_speedups_and_comparisons_share_one_method(data_dir):
    slow, fast = [20.0, 21.0, 19.5], [10.0, 10.5, 9.5, 11.0]
    runs = [made_up_run("a", {"peft": slow, "fused": fast}), made_up_run("b", {"fused": slow})]
    write_run(pa.concat_tables(runs), data_dir)
    (pair,) = stored("FROM speedups WHERE run_id = 'a' AND baseline = 'peft'")
    change = changes(Store().at(None), "a", "b")[0]
    assert (change["ratio_low"], change["ratio_high"]) == pytest.approx(
        (pair["speedup_low"], pair["speedup_high"])
    )


def test_one_stall_among_nine_samples_leaves_the_interval_narrow():
    steady = [1 + step / 1000 for step in range(9)]
    store_run("a", {"peft": [2 * ms for ms in steady], "fused": [*steady[:8], 500.0]})
    (pair,) = stored("FROM speedups WHERE run_id = 'a' AND baseline = 'peft'")
    assert 1.95 < pair["speedup_low"] < 2 < pair["speedup_high"] < 2.05


def test_the_library_and_the_store_give_the_same_interval(data_dir):
    draw = random.Random(0)
    samples = {f"{n} samples": [draw.lognormvariate(0, 0.2) for _ in range(n)] for n in range(2, 30)}
    write_run(made_up_run("a", samples), data_dir)
    rows = stored("FROM speedups WHERE run_id = 'a'")
    assert len(rows) == 28 * 27
    for row in rows:
        expected = margin(samples[row["implementation"]], samples[row["baseline"]])
        assert row["speedup_high"] / row["speedup"] == pytest.approx(expected)
