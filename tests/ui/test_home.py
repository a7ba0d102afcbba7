import polars as pl
import pytest
from perf.ui.views.kinds import KINDS

from perf.store import runs, traces
from perf.store.database import Store
from perf.ui.views import explanation, headline, kinds, speedup_chart
from tests.helpers import store_run

NO_FILTERS = {"model": [], "gpu": [], "precision": []}
TYPICAL = {"model": "Llama-3.1-8B", "rank": 16, "dropout": 0.05, "checkpointing": True}
TIMES = {"peft": [90.0], "lora": [12.0], "fused_reuse": [20.0], "fused_adapter_dropout": [10.0]}


def figures(store, kind="typical", formula="adapter", **filters):
    stored = kinds.stored(store, KINDS[kind], formula, NO_FILTERS | filters)
    estimates = kinds.as_comparisons(
        kinds.featured(kinds.estimates(store, KINDS[kind], formula), None), stored
    )
    frame = pl.concat([stored, estimates], how="diagonal_relaxed")
    return headline.figures(frame, kinds.published(store, NO_FILTERS | filters), paper_first=False)


def test_each_figure_is_of_one_source_and_of_real_jobs_alone():
    found = figures(Store().at(None))
    assert [figure.kind for figure in found] == ["measured"] * 3 + ["estimated", "published"]
    assert [figure.value for figure in found if figure.kind != "estimated"] == [
        *("1.82–2.61×", "0.79–0.91×", "−29 to +4%", "1.46–1.87×")
    ]
    assert found[3].value.startswith("≈") and found[3].source.startswith("Estimated")


@pytest.mark.parametrize(
    ("formula", "speed", "of_lora"), [("adapter", "9.00×", "0.83×"), ("peft", "4.50×", "1.67×")]
)
def test_ones_own_run_comes_first_and_stays_out_of_the_shipped_figure(formula, speed, of_lora):
    shipped = figures(Store().at(None), formula=formula)[0]
    store_run("mine", TIMES, **TYPICAL)
    store_run("unlike", TIMES | {"peft": [990.0]}, **TYPICAL | {"checkpointing": False})
    found = figures(Store().at(None), formula=formula)
    assert [(figure.value, figure.kind) for figure in found[:2]] == [(speed, "yours"), (of_lora, "yours")]
    assert shipped in found


def test_yours_sets_each_run_against_its_fairest_baseline():
    store_run("train", TIMES)
    store_run("decode", {"peft": [50.0], "peft_cached": [20.0], "fused_reuse": [10.0]}, phase="inference")
    frame = kinds.stored(Store().at(None), KINDS["yours"], "adapter", NO_FILTERS)
    assert set(frame.select("implementation", "baseline", "speedup").rows()) == {
        ("fused_adapter_dropout", "peft", 9),
        ("fused_reuse", "peft_cached", 2),
    }


def test_a_measurement_takes_the_place_of_its_estimate():
    estimates = kinds.estimates(Store().at(None), KINDS["typical"], "adapter").filter(model="Llama-3.1-8B")
    measured = estimates.filter(gpu="H100")
    assert set(kinds.as_comparisons(estimates, measured)["gpu"]) == set(estimates["gpu"]) - {"H100"}


def test_sources_differ_in_shape_and_not_only_in_colour():
    assert len({(mark.shape, mark.hollow) for mark in speedup_chart.MARKS.values()}) == len(
        speedup_chart.MARKS
    )


def test_every_shipped_run_is_explained_by_bars_as_long_as_its_times():
    store = Store().at(None)
    shipped = {row["run_id"] for row in runs.shipped(store)[0]}
    for run in shipped:
        rows = explanation.in_order(store.rows("FROM results WHERE run_id = $run", run=run))
        sentence, bars = explanation.sentence(rows, estimated=False), explanation.parts_chart(rows).data
        assert ("The norm takes" if rows[0]["profile_ms"] else "as long as plain LoRA") in sentence
        lengths = dict(bars.group_by("implementation").agg(pl.col("ms").sum()).rows())
        assert lengths == pytest.approx({row["implementation"]: row["time_ms"] for row in rows})
    assert runs.most_telling(store, NO_FILTERS, list(shipped), list(explanation.STEPS)) in traces.kept()
