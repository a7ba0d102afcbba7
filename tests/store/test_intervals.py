import math
import random
import statistics

import pyarrow as pa
import pytest

from perf import intervals
from perf.stopwatch import MIN_ROUNDS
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


@pytest.mark.parametrize("n", [3, 5, 10, 30])
@pytest.mark.parametrize("drifts", [False, True])
@pytest.mark.parametrize("noise", NOISES)
def test_paired_intervals_cover_the_truth_and_drift_does_not_widen_them(noise, drifts, n):
    draw, covered, widths = random.Random(n), 0, []
    for _ in range(TRIALS):
        load = [draw.lognormvariate(0, drifts) for _ in range(n)]
        slow, fast = ([median * each * NOISES[noise](draw) for each in load] for median in (15, 10))
        _, low, high = intervals.speedup(slow, fast)
        covered += low <= 1.5 <= high
        unpaired = intervals.unpaired_margin(intervals.median_error(slow), n, intervals.median_error(fast), n)
        widths.append(math.log(high / low) / math.log(unpaired**2))
    assert covered >= 0.93 * TRIALS and (not drifts or statistics.median(widths) < 0.7)


def test_stopping_once_an_interval_is_narrow_keeps_its_coverage():
    draw, covered = random.Random(0), 0
    for _ in range(TRIALS):
        slow, fast = ([median * draw.lognormvariate(0, 0.03) for _ in range(50)] for median in (15, 10))
        found = (intervals.speedup(slow[:n], fast[:n]) for n in range(MIN_ROUNDS, 51))
        _, low, high = next((each for each in found if each.is_within(0.03)), intervals.speedup(slow, fast))
        covered += low <= 1.5 <= high
    assert covered >= 0.93 * TRIALS


def test_samples_that_are_not_of_the_same_rounds_get_the_interval_of_two_runs(data_dir):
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
    assert 1.95 < pair["speedup_low"] <= 2 <= pair["speedup_high"] < 2.05


def test_the_library_and_the_store_give_the_same_interval(data_dir):
    draw = random.Random(0)
    samples = {
        n: {name: [draw.lognormvariate(0, 0.2) for _ in range(n)] for name in "ab"} for n in range(1, 30)
    }
    write_run(pa.concat_tables(made_up_run(str(n), own) for n, own in samples.items()), data_dir)
    rows = stored("FROM speedups WHERE implementation = 'a'")
    assert len(rows) == 29
    for row in rows:
        expected = intervals.speedup(*map(samples[int(row["run_id"])].get, "ba"))
        assert (row["speedup"], row["speedup_low"], row["speedup_high"]) == pytest.approx(expected)
