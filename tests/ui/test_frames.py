import polars as pl
import pytest

from perf.store import runs, traces
from perf.store.database import Store
from perf.ui import size, sql, throughput, why
from perf.ui.run.sweep_form import values_in
from tests.helpers import store_run


def test_the_pareto_front_is_of_doras_that_nothing_beats_in_both():
    points = {"peft": (9, 9), "factored": (4, 2), "fused": (3, 3), "fused_reuse": (3, 4), "lora": (1, 1)}
    rows = [{"run_id": "a", "implementation": n, "time_ms": t, "peak_mib": p} for n, (t, p) in points.items()]
    front = [row["implementation"] for row in rows if size.is_on_the_pareto_front(row, rows)]
    assert front == ["factored", "fused"]


@pytest.mark.parametrize(("time_ms", "norm", "rest"), [(10, 6, 4), (4, 3, 1)])
def test_a_profile_adds_up_to_the_timed_median(time_ms, norm, rest):
    parts = why.parts({"time_ms": time_ms, "profile_ms": {"norm": 6.0, "the rest": 2.0}})
    assert (parts["norm"], parts["the rest"], sum(parts.values())) == (norm, rest, time_ms)


def test_every_shipped_run_is_explained_by_bars_as_long_as_its_times():
    store = Store().at(None)
    results, _ = runs.shipped(store)
    shipped = {row["run_id"] for row in results}
    for run in shipped:
        rows = why.timed([row for row in results if row["run_id"] == run])
        if not rows.keys() & {"peft", "peft_cached"}:  # it has no norm to explain
            continue
        ours = next(name for name in ("fused_reuse", "fused", "fused_auto") if name in rows)
        pair = {"baseline": next(iter(rows)), "implementation": ours, "speedup": 2}
        cause = why.cause(rows, pair | {"lora_time_ms": rows["lora"]["time_ms"]})
        assert ("The norm takes" if rows["lora"]["profile_ms"] else "as long as plain LoRA") in cause
        lengths = dict(why.parts_chart(rows).data.group_by("implementation").agg(pl.col("ms").sum()).rows())
        assert lengths == pytest.approx({name: row["time_ms"] for name, row in rows.items()})
    assert runs.most_telling(store, {"model": [], "gpu": [], "precision": []}, list(shipped)) in traces.kept()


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
