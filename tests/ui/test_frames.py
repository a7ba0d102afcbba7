import polars as pl
import pytest
from perf.ui.views.comparisons import Selection, comparisons

from perf.store.database import Store
from perf.ui.views import explanation, sizes, sql_chart
from tests.helpers import store_run


def test_the_pareto_front_is_of_doras_that_nothing_beats_in_both():
    points = {"peft": (9, 9), "factored": (4, 2), "fused": (3, 3), "fused_reuse": (3, 4), "lora": (1, 1)}
    rows = [(name, "ok", *costs) for name, costs in points.items()]
    frame = sizes.with_pareto_front(
        pl.DataFrame(rows, ["implementation", "status", "time_ms", "peak_mib"], orient="row")
    )
    assert frame.filter("on_front")["implementation"].to_list() == ["factored", "fused"]


@pytest.mark.parametrize(("time_ms", "norm", "rest"), [(10, 6, 4), (4, 3, 1)])
def test_a_profile_adds_up_to_the_timed_median(time_ms, norm, rest):
    parts = explanation.parts({"time_ms": time_ms, "profile_ms": {"norm": 6.0, "the rest": 2.0}})
    assert (parts["norm"], parts["the rest"], sum(parts.values())) == (norm, rest, time_ms)


def test_a_shortened_list_keeps_the_slowest_and_the_failed():
    for rank in range(1, 9):
        store_run(str(rank), {"peft": [float(rank)], "fused": [4.0]}, rank=rank)
    store_run("failed", {"peft": [1.0], "fused": "oom"}, rank=99)
    frame = comparisons(
        Store(), Selection("measured", "gradient", "peft", ["fused"], gpu=["Test GPU"]), most=4
    )
    assert frame["speedup"].to_list() == [2, 1.75, 0.5, 0.25, None] and frame["matches"][0] == 9


def test_a_querys_chart_is_of_its_first_fraction_whatever_the_columns_are_called():
    frame = pl.DataFrame({"gpu": ["a", None], "rank": [8, 64], 'x.y["z"]': [1.5, float("inf")], "n": [3, 4]})
    plot = sql_chart.bars(frame)
    assert plot.data.rows() == [("0\na, 8", 1.5), ("1\n64", None)]
    assert plot.spec()["encoding"]["x"]["title"] == ['x.y["z"]']
    assert sql_chart.bars(frame.select("gpu")) is None and sql_chart.bars(frame.select("n")) is None


def test_thread_counts_and_quantization_are_set_ups_of_their_own():
    def found():
        selection = Selection("measured", "gradient", "peft", ["fused"], gpu=["Test GPU"])
        return sizes.listed_setups(sizes.setups(Store().at(None), selection), [])

    store_run("a", {"peft": [2.0], "fused": [1.0]}, threads=8)
    (first,) = found()
    store_run("b", {"peft": [3.0], "fused": [1.0]}, threads=1)
    store_run("c", {"peft": [4.0], "fused": [1.0]}, threads=8, quantization="nf4")
    setups = found()
    assert len(setups) == 3 and "8 threads" in sizes.setup_label(setups[first])
    speedups = [sizes.cells(Store().at(None), setup, "peft")["speedup"].max() for setup in setups.values()]
    assert sorted(speedups) == [2, 3, 4]
