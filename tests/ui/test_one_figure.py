"""One job has one figure, on every page that a link takes it to."""

import re
import shlex
from datetime import datetime
from functools import cache
from urllib.parse import parse_qsl

import pytest
from typer.main import get_command

from perf.cli import app
from perf.estimate.pricing import STREAMING, Operations
from perf.estimate.record import DryRun
from perf.store import estimates
from perf.workload import numbers
from perf.workload.request import ANY_GPU, Request, plan_for
from perf.workload.settings import settings_labels
from tests.helpers import invoke, printed_json, store_run
from tests.ui.helpers import (
    TYPICAL,
    answer,
    commands,
    map_cells,
    page_links,
    points,
    samples,
    shared_link,
    table_rows,
    text,
    warnings,
)

# Between them these have every kind of point.
CHARTS = (
    "/",
    "/?formula=peft&job=qlora",
    "/?job=paper&model=Mistral-Sm-24B&gpu=H200",
    "/?job=yours",
    "/?job=all&baseline=factored&phase=inference&model=Qwen3-VL-8B",
    "/size?plan_gpu=H100&formula=peft",
    "/size?plan_gpu=V100S&plan_model=Qwen2.5-1.5B&plan_preset=paper&plan_rank=8&plan_adapter_precision=base",
    "/size?plan_model=Qwen2.5-1.5B&plan_gpu=T4&plan_quantization=nf4&plan_batch=2&against=rank&baseline=lora",
)


def store_every_kind():
    times = samples(peft=4000, lora=1500, fused_reuse=2100, fused_adapter_dropout=1200)
    store_run("mine", times, **TYPICAL, created_at=datetime(2026, 6, 3))
    store_run("theirs", times, **TYPICAL | {"seq_len": 1024, "loss_tokens": 1024}, source="imported")
    store_run("decode", samples(peft=50, peft_cached=20, fused_reuse=10), phase="inference")
    workload = plan_for(Request(model="Qwen3-8B", preset="typical", rank=24, seq_len=512), ANY_GPU).workload
    estimates.keep(
        DryRun(workload, "peft", [Operations("the rest", "aten::mul", STREAMING, 1, 1e9, 1e6)], 1e3, "")
    )


def settings_in(command):
    """Of `dorabench run`, in words."""
    flags = get_command(app).commands["run"].make_context("run", shlex.split(command)[2:]).params
    request = Request(
        **{name: value for name, value in flags.items() if name not in ("config", "device", "form", "tag")}
    )
    plan = plan_for(request, ANY_GPU)
    return ", ".join(settings_labels(vars(plan.workload))), plan.implementations


def test_every_link_from_every_kind_of_point_gives_that_points_figure(visitor):
    store_every_kind()
    opened, kinds = cache(visitor.open), set()
    for chart in CHARTS:
        with_a_speedup = [point for point in points(opened(chart)) if point["speedup"]]
        for kind, point in {point.get("mark") or point["source"]: point for point in with_a_speedup}.items():
            kinds.add(kind.partition(",")[0].lower())
            figure, landed = point["figure"], opened(point["url"])
            links, is_estimate = page_links(landed), point["source"] == "estimated"
            same = [point["url"], shared_link(landed), links["At my size"], links["Why faster"]]
            for link in same + ([] if is_estimate else [links["Result"]]):
                assert f"{figure} the speed" in answer(opened(link)), (chart, kind, link)
                assert warnings(opened(link)) == []
            assert links["Explore its size"] == links["At my size"] and links["Plan it"] == links["Plan"]
            if is_estimate and "Llama-3.1-8B&plan_gpu=H100" not in links["Plan"]:
                assert figure.lstrip("≈") in answer(opened(links["Plan"])), (chart, kind)
            settings, implementations = settings_in(*commands(opened(links["Measure it"])))
            assert settings in point["settings"], (chart, kind)
            assert (
                all(
                    f"={name}" in point["url"]
                    for name in implementations
                    if name not in ("lora", "lora_tuned")
                )
                or not is_estimate
            )
    assert kinds == {"yours", "measured", "imported", "published", "estimated"}


def test_a_maps_cells_open_their_own_figures(visitor):
    store_every_kind()
    cells = map_cells(visitor.open("/size?formula=peft&plan_preset=typical"))
    assert [figure for _, figure in cells if "≈" not in figure] == ["1.90×"]
    for link, figure in [*cells[::9], *(cell for cell in cells if "≈" not in cell[1])]:
        assert f"{figure} the speed" in answer(visitor.open(link))


@pytest.mark.parametrize(
    "query",
    [
        "plan_gpu=T4&plan_model=Llama-3.2-3B&formula=peft",
        "plan_gpu=RTX 4090&plan_gpu=L4&plan_batch=4&plan_price=L4=0.8,RTX 4090=0.4",
        "plan_upcast=off&plan_price=0.4&plan_tokens=1B",
    ],
)
def test_each_of_plans_ways_opens_on_its_own_memory_and_hours(visitor, query):
    ways = [row for row in table_rows(visitor.open(f"/plan?{query}")) if "In your config" in row]
    assert "load_in_4bit" in ways[-1]["In your config"]
    for way in [ways[0], *ways[-4:]]:
        explorer, named = visitor.open(way["Open"]), dict(parse_qsl(way["Open"].partition("?")[2]))
        own = [
            p for p in points(explorer) if (p["size"], p["implementation"]) == (2048, named["implementation"])
        ]
        assert [f"{point['gib']:,.1f}" for point in own] == [way["Memory (GiB)"]], way
        assert f"It needs {way['Memory (GiB)']} of" in text(explorer)
        if way["Fits"] == "yes":
            steps = numbers.real(named.get("plan_tokens", "100M")) / 2048 / 4 / (4 if "batch" in query else 1)
            assert f"{steps * own[0]['seconds'] / 3600:,.1f}" == way["Hours"], way


def test_an_estimates_command_gives_its_time(visitor):
    drawn = visitor.open("/why?plan_model=Qwen2.5-1.5B&plan_gpu=T4&plan_rank=8&plan_quantization=nf4")
    (command,) = commands(drawn)
    times = {
        row["implementation"]: row["step_ms"]
        for row in printed_json(*shlex.split(command)[1:])["side_by_side"]
    }
    assert f"≈{times['peft'] / times['fused_auto']:.1f}× the speed" in answer(drawn)


def test_plans_figure_at_a_mean_length_is_on_the_other_pages_too(visitor):
    size, why, plan = (
        visitor.open(f"/{page}?plan_mean_seq_len=600&explain=estimate") for page in ("size", "why", "plan")
    )
    figure = re.search(r"≈([\d.]+×)", answer(size))[1]
    assert answer(plan).endswith(f": {figure} as fast.") and answer(why) == answer(size)


def test_imported_runs_set_their_own_rows_and_scale_no_estimate(visitor, tmp_path):
    header = "method,step_time_s,model,gpu,rank,dropout,precision,seq_len,batch,grad_accum,gpus,checkpointing"
    rows = [f"{run},Llama-3.1-8B,L40S,16,0.05,bf16,2048,1,4,1,true" for run in ("lora,4.1", "dora,8.6")]
    (table := tmp_path / "runs.csv").write_text("\n".join([header, *rows]))
    invoke("import", table)
    drawn = visitor.open("/throughput?origin=imported")
    gain, links = re.search(r"Fusing is estimated at ≈([\d.]+×)", answer(drawn))[1], page_links(drawn)
    assert "takes 2.10× the time of your LoRA run. The estimate for the same two is ≈" in answer(drawn)
    plan, explorer = (visitor.open(links[label]) for label in ("Plan it", "Explore its size"))
    assert answer(plan).endswith(f"is estimated to be {gain} as fast.")
    assert "A step takes 8.6 s, imported. The estimate is" in text(plan).replace("\xa0", " ")
    for page in (explorer, visitor.open(links["Where its time goes"])):
        assert answer(page).startswith("Estimated") and f"≈{gain} the speed" in answer(page)
    assert all("≈" in figure for _, figure in map_cells(explorer))
    stored = {(p["title"], p["seconds"]) for p in points(explorer) if p["source"] == "imported"}
    assert stored == {("LoRA", 4.1), ("DoRA", 8.6)}


def test_a_link_that_names_only_a_run_takes_its_baseline_on_every_page(visitor):
    store_run("mine", samples(lora=1500, fused_adapter_dropout=1200), **TYPICAL)
    for page in ("result", "why", "size"):
        assert "1.25× the speed of plain LoRA" in answer(visitor.open(f"/{page}?run=mine"))


def test_a_job_that_does_not_fit_has_no_speedup_anywhere(visitor):
    for page in ("size", "why", "plan"):
        shown = answer(visitor.open(f"/{page}?plan_model=Llama-3.1-8B&plan_gpu=T4"))
        assert "does not fit" in shown and "×" not in shown


def test_where_only_the_baseline_does_not_fit_the_page_names_it(visitor):
    shown = answer(visitor.open("/size?plan_gpu=L40S&plan_phase=inference"))
    assert shown.endswith("It fits, but not with PEFT's cached DoRA.")


def test_a_job_that_is_refused_is_refused_on_the_next_page_too(visitor):
    links = page_links(visitor.open("/size?plan_objective=dpo&plan_liger=on"))
    for page in ("Why faster", "Plan"):
        assert "DPO is modelled only" in text(drawn := visitor.open(links[page])) and not answer(drawn)


def test_plan_gives_the_figure_of_a_contender_that_its_summary_leaves_out(visitor):
    explorer = visitor.open("/size?plan_impl=fused&plan_gpu=H100")
    assert answer(explorer) in answer(visitor.open(page_links(explorer)["Plan"]))


def test_filters_alone_open_the_same_result_on_every_page_and_name_its_phase(visitor):
    filters = "model=Mistral-Sm-24B&gpu=H200&precision=bf16"
    for page in ("why", "result"):
        assert "(forward and backward): 1.87×" in answer(visitor.open(f"/{page}?{filters}"))
    for kind in ("all", "paper"):
        assert "1.87× published" in [
            point["value"] for point in points(visitor.open(f"/?job={kind}&{filters}"))
        ]


def test_the_menu_carries_the_filters_and_what_the_page_shows_and_nothing_stale(visitor):
    explorer = page_links(
        visitor.open("/size?gpu=H100&baseline=lora&plan_rank=64&formula=peft&until=2030-01-01")
    )
    assert (
        explorer["Speedup"]
        == explorer["SQL"].replace("sql", "")
        == "/?gpu=H100&until=2030-01-01&formula=peft"
    )
    assert "plan_rank=64" in explorer["Why faster"] and "baseline=lora" in explorer["Why faster"]
    home = page_links(visitor.open("/?job=all&baseline=lora&plan_rank=64&estimate=x@y&run=a"))
    assert home["Why faster"] == "/why?"


def test_an_estimate_that_a_link_names_by_its_id_opens(visitor):
    store_every_kind()
    workload = estimates._identified(
        plan_for(Request(model="Qwen3-8B", preset="typical", rank=24, seq_len=512), ANY_GPU).workload
    )
    drawn = visitor.open(f"/why?explain=estimate&estimate={workload['workload_id']}@L40S")
    assert "Qwen3-8B on L40S: forward and backward, bf16, rank 24, 512 tokens" in text(drawn)
    yours = visitor.open("/?job=yours")
    assert points(visitor.open(shared_link(yours)))[-1]["what"] == points(yours)[-1]["what"]
    assert points(yours)[-1]["what"].startswith("Qwen3-8B")
