from tests.helpers import store_run
from tests.ui.helpers import TYPICAL, answer, chart_rows, commands, map_cells, samples, text, timed, warnings


def test_any_job_has_curves_with_the_capacity_and_the_stretch_where_the_host_sets_the_pace(visitor):
    drawn = visitor.open("/size?model=Llama-3.1-8B&gpu=RTX+4090&plan_seq_len=1500")
    speedup, seconds, memory = chart_rows(drawn)
    ours = {row["size"]: row for row in speedup if row["implementation"] == "fused_auto"}
    assert f"Llama-3.1-8B on RTX 4090 (training step): {ours[1500]['figure']}" in answer(drawn)
    assert {"peft", "lora", "lora_tuned", "fused_auto"} <= {row["implementation"] for row in seconds}
    assert ours[256]["is_host_bound"] and not ours[2048]["is_host_bound"]
    assert {row["limit"] for row in memory} == {memory[0]["capacity"]} and 23 < memory[0]["capacity"] <= 24
    assert all((row["seconds"] is None) == (row["gib"] > row["capacity"]) for row in memory)
    assert ours[8192]["speedup"] is None and warnings(drawn) == []
    by_rank = chart_rows(visitor.open("/size?against=rank&plan_rank=24"))[0]
    assert {8, 24, 256} <= {row["size"] for row in by_rank}


def test_stored_results_of_the_job_are_points_of_their_own_source(visitor):
    times = samples(peft=4000, fused_adapter_dropout=1000)
    store_run("same", times, **TYPICAL | {"model": "meta-llama/Llama-3.1-8B-Instruct"})
    store_run("shorter", times, **TYPICAL | {"seq_len": 300, "loss_tokens": 300}, source="imported")
    for column, value in {"rank": 8, "gpu": "H200", "batch": 2, "model": "Qwen3-8B", "layers": 2}.items():
        store_run(column, times, **TYPICAL | {column: value})
    drawn = visitor.open("/size?plan_gpu=H100")
    stored = {(row["source"], row["size"]) for row in chart_rows(drawn)[0] if row["source"] != "estimated"}
    assert stored == {("yours", 2048), ("imported", 300)}
    assert answer(drawn).startswith("Measured") and "4.00×" in answer(drawn) and "Estimated" in answer(drawn)


def test_a_grid_of_results_shows_its_losses_and_leads_to_its_gaps(visitor):
    store_run("a", timed(4), rank=4)
    store_run("b", timed(0.2), seq_len=32)
    store_run("c", {"peft": "oom", "fused": [1.0]}, rank=4, seq_len=32)
    drawn = visitor.open("/size?gpu=Test+GPU")
    assert [figure for _, figure in map_cells(drawn)] == ["4.00×", "0.20×"] and "only when fused" in text(
        drawn
    )
    (gap,) = [part.partition('"')[0] for part in text(drawn).split('href="') if "Not measured" in part]
    assert "--rank 8 --seq-len 16 --batch 1 --grad-accum 1" in commands(visitor.open(gap))[0]


def test_a_set_up_keeps_its_link_under_any_baseline_and_thread_counts_stay_apart(visitor):
    drawn = visitor.open("/size?setup=94174f36&cell=64x128&baseline=factored")
    assert (
        "linear-2048x2048" in answer(drawn) and "the factored norm" in answer(drawn) and warnings(drawn) == []
    )
    store_run("a", timed(2), threads=8)
    store_run("b", timed(3), threads=1)
    store_run("c", timed(4), threads=8, quantization="nf4")
    drawn = visitor.open("/size?run=a")
    found = {row["figure"]: row["settings"] for row in chart_rows(drawn)[0] if row["speedup"]}
    assert found.keys() == {"2.00×", "3.00×"} and "8 threads" in found["2.00×"] and "2.00×" in answer(drawn)
