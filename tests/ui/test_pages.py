"""The pages as the server sends them; tests/browser looks at them in a browser."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime
from urllib.parse import parse_qs, urlencode, urlsplit

from perf.ui.navigation import PAGES
from scripts.visitor import Visitor
from tests.helpers import invoke, store_run
from tests.ui.helpers import answer, cards, map_cells, page_links, points, shared_link, text, timed, warnings

PATHS = ["", *(page.script.removeprefix("pages/").removesuffix(".py") for page in PAGES[1:])]
WITH_CHARTS = ["", "size", "why", "compare", "result", "throughput", "plan", "sql"]
MINE = "gpu=Test+GPU"


def test_every_page_answers_from_the_shipped_results_and_its_link_opens_the_same(visitor, server):
    kinds = ["size?setup=94174f36", "size?plan_gpu=T4&plan_quantization=nf4", "run?plan_rank=8"]
    kinds += ["?job=qlora", "?job=paper", "?job=yours", "?job=all", "?gpu=H200", "why?gpu=T4"]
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
        assert (answer(again), cards(again)) == (answer(drawn), cards(drawn))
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
    sparse = [
        "model=nothing",
        "model=linear-64x32",
        "model=<b>x</b>",
        "model=m&group=tag:a.b[0]",
        "model=unknown",
    ]
    named = ["run=failed&before=failed&after=failed", "run=lonely&after=lonely", "run=long_context-08"]
    named += [
        "run=dora_models-2026-03-15-rtx_pro_6000-r384&training=all&curve=num_gpus",
        "run=lonely&explain=estimate",
    ]
    views = ["phase=step&source=published&baseline=factored", "phase=inference&baseline=lora&source=imported"]
    jobs = [
        "plan_model=Ling-Plus&plan_gpu=Ascend+910B&plan_mfu=0.3",
        "plan_config={&plan_tp=0",
        "plan_impl=full&cell=1x",
    ]
    jobs += [
        "plan_model=linear-8x8&baseline=matmuls",
        "plan_num_gpus=4&plan_impl=lora",
        "plan_precision=fp8-cs",
    ]
    # Each page gets the links that it reads.
    queries = {
        "": [*sparse, *views, "job=yours"],
        "size": [*sparse, *named, *views, *jobs],
        "why": [*sparse, *named, *jobs],
        "result": [*sparse, *named],
        "compare": [*sparse, *named[:2], "threshold=-4"],
        "throughput": [*sparse, named[3]],
        "plan": [*named, *jobs],
        "run": [*named, *jobs],
        "sql": ["sql=SELECT+NULL,+[1],+{a:1},+now(),+1::HUGEINT,+'x'::BLOB,+INTERVAL+1+DAY"],
    }
    for path, own in queries.items():
        for query in [*own, "until=1999-01-01", urlencode(odd)]:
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


def test_filters_and_a_cut_off_hold_through_every_kind_of_link(visitor):
    kept = {"precision": ["bf16"], "until": ["2027-06-01T00:00:00Z"]}
    query = urlencode(kept, doseq=True)
    home, explorer = visitor.open(f"/?{query}"), visitor.open(f"/size?setup=94174f36&{query}")
    links = [point["url"] for drawn in (home, explorer) for point in points(drawn)]
    links += [*page_links(explorer).values(), *re.findall(r'href="([^"]*)"', text(home) + text(explorer))]
    assert map_cells(explorer) and all(
        kept.items() <= parse_qs(urlsplit(link).query).items() for link in links
    )


def test_compare_refuses_one_run_as_both_sides_and_ignores_a_slower_machine(visitor):
    for day, ms in ((1, 10), (2, 120)):
        times = [ms * (1 + step / 200) for step in range(5)]
        store_run(f"run{day}", {"peft": times, "fused": times}, created_at=datetime(2026, 6, day))
    assert "From A to B: 1 unchanged." in answer(visitor.open(f"/compare?{MINE}"))
    assert "A and B are the same run" in answer(visitor.open("/compare?before=run1&after=run1"))


def test_ten_visitors_at_once_each_get_their_own_answer(server):
    for index in range(10):
        store_run(str(index), timed(2 + index), model=f"model-{index}")

    def headline(index):
        with closing(Visitor(server.url)) as visitor:
            return visitor.open(f"/?model=model-{index}").text().partition("<strong>")[2].partition("×")[0]

    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(headline, range(10))) == [f"{2 + index}.00" for index in range(10)]
