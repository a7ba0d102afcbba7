import polars as pl
import pytest

from perf.store.database import Store
from perf.ui import sql, throughput, why
from perf.ui.run.sweep_form import values_in
from tests.helpers import store_run


@pytest.mark.parametrize(("time_ms", "norm", "rest"), [(10, 6, 4), (4, 3, 1)])
def test_a_profile_adds_up_to_the_timed_median(time_ms, norm, rest):
    parts = why.parts({"time_ms": time_ms, "profile_ms": {"norm": 6.0, "the rest": 2.0}})
    assert (parts["norm"], parts["the rest"], sum(parts.values())) == (norm, rest, time_ms)


def test_a_throughput_bar_names_only_what_tells_it_from_the_others():
    store_run("plain", {"lora": [2.0]}, source="imported", seq_len=1)
    store_run("small", {"lora": [3.0]}, source="imported", seq_len=8, quantization="nf4", liger=False)
    frame = throughput.results(Store().at(None), "all", "imported", {"model": [], "gpu": [], "precision": []})
    labels = throughput.telling_labels(frame, "implementation")
    texts = throughput.plotted(frame, "time_ms", "implementation", labels)["text"]
    assert texts.to_list() == ["LoRA, 1 token", "LoRA, 8 tokens, nf4"]


def test_published_bars_say_so_even_where_no_other_source_is_drawn():
    frame = throughput.results(
        Store().at(None), "all", "published", {"model": [], "gpu": [], "precision": []}
    )
    texts = throughput.plotted(frame, "time_ms", "model", [])["text"]
    assert len(texts) and texts.str.ends_with(" (published)").all()


def test_a_querys_chart_is_of_its_first_fraction_whatever_the_columns_are_called():
    frame = pl.DataFrame({"gpu": ["a", None], "rank": [8, 64], 'x.y["z"]': [1.5, float("inf")], "n": [3, 4]})
    plot = sql.bars(frame)
    assert plot.data.rows() == [("0\na, 8", 1.5), ("1\n64", None)]
    assert plot.spec()["encoding"]["x"]["title"] == ['x.y["z"]']
    assert sql.bars(frame.select("gpu")) is None and sql.bars(frame.select("n")) is None


@pytest.mark.parametrize(
    ("text", "kind", "values"),
    [
        ("4", int, ["4"]),
        ("8 16", int, ["8", "16"]),
        ("8,16, 128;256", int, ["8", "16", "128", "256"]),
        ("512, 4,096", int, ["512", "4,096"]),
        ("0,0.1 0,05", float, ["0", "0.1", "0,05"]),
        ("q_proj, v_proj; all-linear", str, ["q_proj, v_proj", "all-linear"]),
    ],
)
def test_a_sweeps_axis_is_the_values_that_were_typed(text, kind, values):
    assert values_in(text, kind) == values
