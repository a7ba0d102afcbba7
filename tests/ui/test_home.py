import re
from datetime import datetime

from tests.helpers import store_run
from tests.ui.helpers import TYPICAL, answer, cards, page_links, points, samples, text, timed, warnings

TIMES = samples(peft=9000, lora=1200, fused_reuse=2000, fused_adapter_dropout=1000)


def test_three_cards_say_what_was_timed_under_which_formula_and_a_gpu_speaks_before_a_cpu(visitor):
    drawn = visitor.open("/")
    measured, estimated, papers = cards(drawn)
    assert "forward and backward" in answer(drawn)
    assert measured[0] == "5.17×" and measured[2] == "Measured for Llama-3.1-8B on H100."
    assert measured[1].endswith("This needs adapter-only dropout. With PEFT's own it is 3.01×.")
    assert estimated[0].startswith("≈") and "With PEFT's own it is ≈" in estimated[1]
    assert estimated[2].startswith("Estimated, not measured")
    assert papers[0] == "1.46–1.87×" and "not our code" in papers[1]
    assert "CPU" not in cards(visitor.open("/?job=all"))[0][2]
    assert cards(visitor.open("/?formula=peft"))[0][0] == "3.01×"
    assert cards(visitor.open("/?gpu=CPU+(AMD+EPYC)"))[0][0] == "5.57–7.71×"
    assert all("on H100" in answer(visitor.open(page)) for page in ("/why", "/result"))


def test_ones_own_run_comes_first_and_stays_out_of_the_shipped_figure(visitor):
    store_run("mine", TIMES, **TYPICAL)
    for query, own, shipped in (("", "9.00×", "5.17×"), ("formula=peft", "4.50×", "3.01×")):
        assert [card[0] for card in cards(visitor.open(f"/?{query}"))][:2] == [own, shipped]


def test_the_run_that_was_just_measured_is_the_headline_whatever_it_is(visitor):
    store_run("older", TIMES, **TYPICAL)
    store_run("repeat", samples(peft=9000, fused_reuse=3000), **TYPICAL, created_at=datetime(2026, 6, 2))
    assert cards(visitor.open("/"))[0][0] == "3.00×"
    store_run("unlike", samples(peft=15, factored=10), created_at=datetime(2026, 6, 3))
    value, meaning, source = cards(visitor.open("/"))[0]
    assert value == "1.50×" and "factored norm" in meaning and "Jun 03" in source and "linear-64x32" in source


def test_the_papers_leaderboard_has_our_estimate_beside_each_point(visitor):
    drawn = visitor.open("/?job=paper")
    published = [point["label"] for point in points(drawn) if point["source"] == "published"]
    assert len(published) == 16 and len(re.findall(r'"Note" class="">[^<]*out of memory', text(drawn))) == 2
    (measured,) = {point["label"] for point in points(drawn) if point["source"] == "measured"}
    estimated = [point for point in points(drawn) if point["source"] == "estimated"]
    assert {point["label"] for point in estimated} <= {*published, measured}
    assert [point["mark"] for point in estimated if point["label"] == measured] == ["Estimated"]
    assert cards(visitor.open("/?job=all&source=published"))[0][0] == "1.46–1.87×"


def test_every_filter_gives_figures_or_the_way_to_them(visitor):
    expected = {
        "gpu=L4&job=qlora": "Estimated, not measured, for 5 models on L4",
        "gpu=T4&model=Qwen3-VL-32B": "does not fit",
        "gpu=H200&model=Gemma3-27B": "Other results for these filters",
        "gpu=H100&model=Qwen2.5-1.5B&precision=fp32": "Estimated, not measured, for Qwen2.5-1.5B on H100",
        "job=yours&gpu=L4": "Nothing of this kind is stored",
        "model=linear-2048x2048": "4.29×",
    }
    for query, words in expected.items():
        drawn = visitor.open(f"/?{query}")
        assert words in text(drawn) and warnings(drawn) == [], query
        assert "Measure it yourself" in page_links(drawn)
    for query in ("", "job=all", "precision=bf16", "gpu=CPU+(Intel+Xeon)"):
        assert (
            "linear-" not in (shown := text(visitor.open(f"/?{query}"))) and "widened back end" not in shown
        )


def test_an_empty_selection_leads_to_the_form_for_it(visitor):
    for query, flags in {
        "model=linear-48x40&precision=fp32": "--model linear-48x40 --precision fp32",
        "model=Qwen2.5-1.5B&gpu=RTX+4090": "--phase gradient --rank 16 --seq-len 2048",
    }.items():
        drawn = visitor.open(f"/?source=measured&{query}")
        assert "No measured result matches this selection" in text(drawn)
        form = visitor.open(page_links(drawn)["Run this benchmark"])
        assert flags in text(form) and "cannot run" not in text(form)


def test_stored_text_stays_text(visitor):
    store_run("a", timed(2), gpu="=1+1'); <img src=x>", model="<img src=y>")
    for page in ("", "?job=all", "size?run=a", "result", "why"):
        drawn = visitor.open(f"/{page}")
        markup = "".join(part.body for part in drawn.of_kind("html"))
        assert "&lt;img src=x&gt;" in markup and "<img" not in markup, page
