"""What someone needs who must tell a team whether to turn fusing on."""

from datetime import datetime
from urllib.parse import parse_qs, urlsplit

from perf.ui.why import OURS, PARTLY_STOCK, RIVAL, STOCK, WHOLE
from tests.helpers import store_run
from tests.ui.helpers import (
    TYPICAL,
    answer,
    cards,
    chart_rows,
    page_links,
    points,
    samples,
    shared_link,
    table_rows,
    text,
)

SFT = TYPICAL | {"lengths": "alpaca", "padding": 0.55, "batch": 8, "grad_accum": 1, "loss": "chunked"}
SFT |= {"seq_len": 1024, "loss_tokens": 1024}
LORAS = samples(lora=1120, lora_tuned=1050, fused_lora_peft_dropout=1100, fused_lora_auto=1000)


def bars(drawn, chart=0):
    return [(row["title"], row["kind"]) for row in chart_rows(drawn)[chart]]


def test_the_first_screen_is_trls_job_with_stock_and_tuned_lora_beside_us(visitor):
    drawn = visitor.open("/")
    assert "padded batches" in answer(drawn) and "that of tuned LoRA" in cards(drawn)[0][1]
    assert {"Plain LoRA", "LoRA, tuned", "Measured", "Estimated"} == {p["mark"] for p in chart_rows(drawn)[0]}


def test_the_method_holds_on_every_page_and_picks_the_baseline(visitor):
    home = visitor.open("/?method=lora")
    assert [card[1].partition(",")[0] for card in cards(home)] == ["the speed of plain LoRA"] * 2
    for page in ("At my size", "Why faster", "Plan", "Result"):
        shown = answer(visitor.open(page_links(home)[page]))
        assert "plain LoRA" in shown and "DoRA" not in shown, page
    assert {point["implementation"][-15:] for point in points(visitor.open("/?method=lora&job=all"))} == {
        "over plain LoRA"
    }
    assert "fused_lora_auto" in text(visitor.open(page_links(home)["Run"]))


def test_a_lora_run_stays_beside_a_later_dora_run_and_follows_the_dropout_switch(visitor):
    store_run("lora", LORAS, **SFT)
    store_run("dora", samples(peft=2000, fused_auto=1000), **SFT, created_at=datetime(2026, 6, 9))
    for formula, figures in (("adapter", {"1.12×", "2.00×"}), ("peft", {"1.02×", "2.00×"})):
        drawn = visitor.open(f"/?job=yours&formula={formula}")
        assert {point["figure"] for point in points(drawn) if point["source"] == "measured"} == figures


def test_an_estimate_falls_by_a_step_for_each_idea_and_ends_on_its_figure(visitor):
    drawn = visitor.open("/why?plan_preset=sft&plan_gpu=H200")
    assert bars(drawn) == [
        ("PEFT's DoRA", WHOLE),
        *(("No padding", STOCK), ("Less recomputing", STOCK)),
        *(("The norm, fused layers", OURS), ("Dropout", OURS), ("Fused blocks", OURS)),
        *(("Fused DoRA, our line", WHOLE), ("LoRA", RIVAL), ("LoRA, tuned", RIVAL)),
    ]
    falling, work = chart_rows(drawn)[:2]
    assert f"≈{falling[0]['time_ms'] / falling[6]['time_ms']:.1f}×" in answer(drawn)
    useful = {row["implementation"]: row["amount"] for row in work if row["part"] == "useful"}
    assert useful["PEFT's DoRA"] < 25 < useful["LoRA"] < 90 < useful["Fused DoRA, our line"]
    # On a small card stock PEFT cannot go without checkpoints, so no flag gives that step.
    assert ("Less recomputing", OURS) in bars(visitor.open("/why?plan_preset=sft&plan_gpu=RTX+4090"))


def test_a_run_gives_the_steps_that_it_has_and_an_estimate_the_others(visitor):
    store_run("mine", samples(peft=900, fused_reuse=300, fused_adapter_dropout=200, fused_auto=150), **SFT)
    drawn = visitor.open("/why?run=mine")
    assert bars(drawn)[1:4] == [
        ("No padding, the norm, fused layers, fused blocks", PARTLY_STOCK),
        *(("Dropout", OURS), ("Less recomputing", STOCK)),
    ]
    assert [row["time_ms"] for row in chart_rows(drawn)[0][:4]] == [909, 303, 202, 151.5]
    assert ("No padding", STOCK) in bars(drawn, 1) and "These steps are estimated" in text(drawn)


def test_a_published_point_has_its_reason(visitor):
    drawn = visitor.open("/why?model=Mistral-Sm-24B&gpu=H200")
    assert [title for title, _ in bars(drawn)[1:3]] == ["The norm", "Fused layers"]
    assert "How much of the work is useful" in text(drawn)


def test_the_result_of_ones_own_run_opens_on_all_that_a_lead_asks(visitor):
    checked = {"output_error": 1e-6, "gradient_error": 3e-6}
    store_run("mine", samples(peft=9000, fused_auto=1800), **TYPICAL, **checked)
    drawn = visitor.open("/result")
    speed, same, saved = cards(drawn)
    assert speed[0] == "5.00×" and "95% interval" in speed[2] and same[0] == "Within 3e-06"
    assert saved[:2] == ("25 hours", "saved in 100M tokens")  # 12,207 steps of 8,192 tokens, 7.27 s each
    assert "Every adapted layer ran fused" in text(drawn) and 'recompute="auto")])' in text(drawn)
    assert "no correctness check" not in text(drawn)


def test_an_estimate_is_not_swapped_for_some_result(visitor):
    result = visitor.open(page_links(visitor.open("/size?plan_rank=24"))["Result"])
    assert "This job is an estimate" in answer(result) and "plan_rank=24" in page_links(result)["Measure it"]


def test_the_job_of_the_run_form_goes_on_to_the_next_page(visitor):
    links = page_links(visitor.open("/run?run_model=Qwen2.5-0.5B&run_rank=24&run_layers=1&run_device=cpu"))
    carried = parse_qs(urlsplit(links["Plan"]).query)
    assert (carried["plan_model"], carried["plan_rank"]) == (["Qwen2.5-0.5B"], ["24"])


def test_at_my_size_takes_lengths_and_has_curves_against_batch_and_memory(visitor):
    def ours(query):
        speedups = chart_rows(visitor.open(f"/size?plan_preset=sft&{query}"))[0]
        return {row["size"]: row["speedup"] for row in speedups if row["implementation"] == "fused_auto"}

    assert ours("plan_lengths=gsm8k")[8] < ours("plan_lengths=alpaca")[8]
    by_memory = ours("against=memory")
    assert by_memory[16] is None and by_memory[24] < by_memory[80]


def test_several_gpus_or_precisions_are_compared(visitor):
    compared = points(visitor.open("/size?gpu=H100&gpu=L40S&precision=bf16&precision=fp16"))
    assert len({point["label"] for point in compared}) == 4


def test_plan_uses_every_price_and_names_a_gpu_that_does_not_fit(visitor):
    drawn = visitor.open("/plan?plan_gpu=T4&plan_gpu=H100&plan_price=H100=9,L40S=0.9")
    assert "The cheapest is L40S" in answer(drawn) and "It does not fit on T4" in answer(drawn)


def test_a_plan_keeps_its_tools_words_and_reads_a_count_as_people_write_it(visitor):
    drawn = visitor.open(shared_link(visitor.open("/plan?plan_tool=axolotl&plan_examples=50,000")))
    assert any("micro_batch_size" in row.get("In your config", "") for row in table_rows(drawn))
    assert "102.4M tokens" in answer(drawn)
