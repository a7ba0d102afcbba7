"""The pages as the server sends them; tests/browser looks at them in a browser."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime
from html import unescape
from urllib.parse import parse_qs, urlencode, urlsplit

import pytest

from perf.ui.navigation import PAGES
from scripts.visitor import Visitor
from tests.helpers import invoke, store_run

PATHS = ["", *(page.script.removeprefix("pages/").removesuffix(".py") for page in PAGES[1:])]
WITH_CHARTS = ["", "size", "why", "compare", "result", "throughput", "plan", "sql"]
MINE = "gpu=Test+GPU"


@pytest.fixture
def visitor(server):
    with closing(Visitor(server.url)) as opened:
        yield opened


def shared_link(drawn):
    (link,) = [part.code_text for part in drawn.of_kind("code") if part.code_text.startswith("http")]
    return link


def warnings(drawn):
    return [alert.body for alert in drawn.of_kind("alert") if alert.format == alert.WARNING]


def timed(speedup):
    return {"peft": [10.0 * speedup, 10.1 * speedup], "fused": [10.0, 10.1]}


def test_every_page_answers_from_the_shipped_results_and_its_link_opens_the_same(visitor, server):
    kinds = ["?job=qlora", "?job=paper", "?job=yours", "?job=all", "?gpu=H200", "why?gpu=T4"]
    for path in [
        *PATHS,
        *kinds,
        "run?mode=sweep",
        "plan?plan_recipe=qwen35_vl_35b_a3b_pretrain_8gpu_vr200_bf16",
    ]:
        drawn = visitor.open(f"/{path}")
        assert path not in WITH_CHARTS or (
            drawn.of_kind("vega_lite_chart") and 'class="answer"' in drawn.text()
        )
        again = visitor.open(shared_link(drawn))
        assert warnings(drawn) == warnings(again) == [], path
        assert [part.body for part in again.of_kind("html")][:2] == [
            part.body for part in drawn.of_kind("html")
        ][:2]
        assert shared_link(again) == shared_link(drawn)
    assert not server.has_loaded_torch()


def test_odd_links_and_sparse_rows_raise_on_no_page(visitor, tmp_path):
    store_run("failed", {"peft": "oom", "fused": "error"}, gpu=None, backend=None, machine_id=None)
    store_run("lonely", {"fused": [1.0]}, model="<b>x</b>", precision=None, rank=None, seq_len=None)
    (tmp_path / "t.csv").write_text(
        "name,state,model,gpu,time_ms,a.b[0]\nx,crashed,,,,1\ny,finished,m,g,2.5,\n"
    )
    invoke("import", tmp_path / "t.csv")
    odd = dict.fromkeys(
        ("run", "workload", "before", "after", "setup", "cell", "until", "rows", "group", "label"), "'<i>"
    )
    queries = [
        *(
            "model=nothing",
            "model=linear-64x32",
            "model=<b>x</b>",
            "model=m&group=tag:a.b[0]",
            "model=unknown",
            "job=yours&estimate=x@y",
        ),
        *("phase=step&source=published&baseline=factored", "phase=inference&baseline=lora&source=imported"),
        *(
            "run=failed&before=failed&after=failed",
            "run=lonely&after=lonely",
            "run=long_context-08",
            "until=1999-01-01",
        ),
        *("run=dora_models-2026-03-15-rtx_pro_6000-r384&training=all&curve=num_gpus", urlencode(odd)),
        "plan_model=Ling-Plus&plan_gpu=Ascend+910B&plan_mfu=0.3&threshold=-4",
        "plan_config={&plan_tp=0&sql=SELECT+NULL,+[1],+{a:1},+now(),+1::HUGEINT,+'x'::BLOB,+INTERVAL+1+DAY",
    ]
    for path in [*WITH_CHARTS, "sql"]:
        for query in queries:
            assert visitor.open(f"/{path}?{query}").of_kind("heading")


def test_a_shared_link_outlasts_later_runs_and_notices_changed_rows(visitor):
    original = store_run("a", timed(2))
    links = [
        shared_link(visitor.open(f"/{path}?job=all&{MINE}")) for path in ("", "size", "result", "throughput")
    ]
    assert parse_qs(urlsplit(links[0]).query).keys() == {
        "job",
        "extras",
        "gpu",
        "phase",
        "rank",
        "baseline",
        "source",
        "implementation",
        "until",
        "rows",
    }

    store_run("b", timed(3), created_at=datetime(2099, 1, 1))
    assert "3.00×" in visitor.open(f"/?{MINE}").text() and "2.00×" in visitor.open(links[0]).text()
    assert [warnings(visitor.open(link)) for link in links] == [[]] * 4
    original.unlink()
    assert all("have changed" in " ".join(warnings(visitor.open(link))) for link in links)


def test_the_size_page_shows_losses_and_gaps_and_averages_matched_pairs(visitor):
    store_run("a", timed(4), rank=4)
    store_run("b", timed(0.25 * 0.81), seq_len=32)
    store_run("c", {"peft": "oom", "fused": [1.0]}, rank=4, seq_len=32)
    text = unescape(visitor.open(f"/size?{MINE}").text())
    assert (
        "0.90× the speed of PEFT's DoRA, as a geometric mean over 2 of 3 sizes" in text
        and "slower at 1 of" in text
    )
    assert "<strong>0.20×</strong>" in text and "<small>2 of 3</small>" in text

    (gap,) = [part.partition('"')[0] for part in text.split('href="') if "Not measured" in part]
    assert "--rank 8 --seq-len 16 --batch 1 --grad-accum 1" in visitor.open(gap).text()


def test_every_filter_gives_figures_or_the_way_to_them(visitor):
    expected = {
        "gpu=L4&job=qlora": "Estimated: ",
        "gpu=T4&model=Qwen3-VL-32B": "does not fit, fused or not",
        "gpu=H200&model=Gemma3-27B": "the paper reports",
        "gpu=H100&model=Qwen3-8B&precision=fp32": "estimate --model Qwen3-8B --gpu H100 --precision fp32",
        "model=GPT25B": "Nothing of this kind is stored",
        "model=linear-2048x2048": "4.29×",
    }
    for query, words in expected.items():
        drawn = visitor.open(f"/?{query}")
        assert words in drawn.text() and warnings(drawn) == [], query
        assert "Measure it yourself" in [part.label for part in drawn.of_kind("page_link")]
    for query in ("", "job=all", "precision=bf16", "gpu=CPU+(Intel+Xeon)"):
        assert "linear-" not in (text := visitor.open(f"/?{query}").text()) and "widened back end" not in text


def test_ten_visitors_at_once_each_get_their_own_answer(server):
    for index in range(10):
        store_run(str(index), timed(2 + index), model=f"model-{index}")

    def headline(index):
        with closing(Visitor(server.url)) as visitor:
            return visitor.open(f"/?model=model-{index}").text().partition("<strong>")[2].partition("×")[0]

    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(headline, range(10))) == [f"{2 + index}.00" for index in range(10)]


def test_a_sweep_says_which_cells_cannot_fit_and_is_refused_if_none_can(visitor):
    huge = "/run?mode=sweep&sweep_model=linear-4000000x4000000"
    some, none = visitor.open(f"{huge}&sweep_model=linear-8x8").text(), visitor.open(huge).text()
    assert "Not every cell can run here" in some and "cannot fit" in some and "8 cells" in some
    assert "This sweep cannot run" in none and "cannot fit" in none


def test_a_sweeps_numbers_are_read_as_people_type_them(visitor):
    sweep = "/run?mode=sweep&sweep_model=linear-8x8&"
    files = [part.code_text for part in visitor.open(f"{sweep}sweep_seq_len=1,024").of_kind("code")]
    assert any("seq_len = [1024]" in text for text in files)
    for odd in ("sweep_rank=1.5", f"sweep_rank={10**400}", "sweep_dropout=nan", "sweep_dropout=inf"):
        assert "This sweep cannot run" in visitor.open(sweep + odd).text(), odd


def test_a_job_that_is_too_large_here_still_gets_its_command(visitor):
    drawn = visitor.open("/run?run_gpu=H200&run_model=linear-4000000x4000000")
    assert "cannot fit" in drawn.text() and [button.disabled for button in drawn.of_kind("button")] == [True]
    assert any("--model linear-4000000x4000000" in part.code_text for part in drawn.of_kind("code"))
