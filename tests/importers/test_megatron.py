import pytest

from perf.errors import InputError
from perf.workload.shape import known_shape

ON_H100 = ["--set", "gpu=NVIDIA H100 80GB HBM3"]


def arguments(**changed):
    settings = {
        **{"bf16": True, "fp16": False, "world_size": 8, "tensor_model_parallel_size": 2, "seq_length": 2048},
        **{"micro_batch_size": 1, "global_batch_size": 16, "num_layers": 40, "hidden_size": 5120},
        **{"num_attention_heads": 64, "group_query_attention": False, "num_query_groups": 1, "rank": 0},
        **{"untie_embeddings_and_output_weights": False, "recompute_granularity": None, **changed},
    }
    lines = [f"  {name} {'.' * 12} {value}" for name, value in settings.items()]
    vocabulary = " > padded vocab (size: 50257) with 2991 dummy tokens (new size: 53248)"
    return "\n".join(["---- arguments ----", *lines, "---- end of arguments ----", vocabulary, ""])


def iterations(*times, first=1):
    return "".join(
        f" iteration {n:5}/   90 | elapsed time per iteration (ms): {ms} | TFLOPs: {1e5 / ms:.2f} |\n"
        for n, ms in enumerate(times, first)
    )


CLEAN = arguments() + iterations(4000.0, 1500.0, 1000.0, 1010.0, 990.0)


def test_the_arguments_give_the_settings_and_warm_up_is_left_out(bring):
    (row,) = bring(CLEAN, flags=ON_H100)
    assert (row["model"], row["gpu"], row["precision"], row["num_gpus"], row["rank"]) == (
        "GPT13B",
        "H100",
        "bf16",
        8,
        None,
    )
    assert (row["samples_ms"], row["time_ms"], row["reported_tflops_per_gpu"]) == (
        [1000, 1010, 990],
        1000,
        100,
    )
    assert (row["tokens_per_s_per_gpu"], row["tags"]["tp"], row["source"]) == (4096, "2", "imported")
    assert row["mfu"] == row["hfu"] > 0


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: "".join(f"node-3: [2026-01-02 03:04:05] {line}\n" for line in text.splitlines()),
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: text.replace("|\n iteration", "| iteration"),
        lambda text: text.replace(" iteration     4", "bwd latency: 9.3 s iteration     4"),
        lambda text: text + " iteration     6/   90 | elapsed time per iteration (ms): 10",
        lambda text: text.replace(
            " iteration     5", " iteration 5/ 90 | elapsed time per iteration (ms): 9 iteration 5"
        ),
        lambda text: arguments() + text + iterations(990.0, first=5),
        lambda text: b"\xff\xfe noise\n" + text.encode(),
    ],
    ids=[
        "prefixes",
        "windows",
        "glued",
        "glued to noise",
        "cut off",
        "cut and glued",
        "two ranks",
        "broken bytes",
    ],
)
def test_a_messy_log_is_the_same_run(spoil, bring):
    (row,) = bring(spoil(CLEAN), flags=ON_H100)
    assert row["samples_ms"] == [1000, 1010, 990] and bring(CLEAN, flags=ON_H100) == [row]


def test_several_runs_in_a_file_and_one_that_ran_out_of_memory(bring):
    log = CLEAN + arguments(seq_length=4096) + iterations(9000.0, 2000.0) + arguments(seq_length=8192)
    rows = bring(log + "RuntimeError: CUDA out of memory.\n", flags=ON_H100)
    assert [(row["seq_len"], row["status"], row["time_ms"]) for row in rows] == [
        (2048, "ok", 1000),
        (4096, "ok", 2000),
        (8192, "oom", None),
    ]


def test_without_arguments_the_user_is_asked_and_a_restart_is_another_run(bring):
    log = iterations(50.0, 10.0) + iterations(70.0, 20.0)
    with pytest.raises(InputError, match="does not give model or gpu"):
        bring(log)
    rows = bring(log, flags=[*ON_H100, "--set", "model=mine"])
    assert {(row["time_ms"], row["seq_len"], row["mfu"]) for row in rows} == {
        (10, None, None),
        (20, None, None),
    }


def test_bridge_steps_settle_after_a_late_stall(bring):
    summary = (
        "Configuration Summary\n  bf16: True  (Mcore default: False)\n  fp8: 'e4m3'\n  fp8_recipe: 'mxfp8'\n"
    )
    summary += "  global_batch_size: 64\n  micro_batch_size: 2\n"
    summary += "  pipeline_model_parallel_size: 2\n  sequence_length: 512\n"
    summary += "setting number of microbatches to constant 8\nStarting training loop at iteration 0\n"
    steps = "".join(
        f"[+ 1.0] Step Time : {s}s GPU utilization: {600 / s:.1f}MODEL_TFLOP/s/GPU\n"
        for s in (60, 3, 8, 2.0, 2.0, 2.0)
    )
    (row,) = bring(summary + steps, flags=["--set", "gpu=GB200", "--set", "model=mine"])
    assert (row["n"], row["time_ms"], row["reported_tflops_per_gpu"]) == (3, 2000, 300)
    assert (row["num_gpus"], row["precision"], row["backend"]) == (8, "fp8-mx", "megatron-bridge")


def test_a_log_that_has_grown_is_not_counted_twice(bring):
    bring(CLEAN, flags=ON_H100)
    with pytest.raises(InputError, match="first remove import"):
        bring(CLEAN + iterations(1000.0, first=6), flags=ON_H100)


def test_a_very_long_run_keeps_evenly_spaced_samples(bring, monkeypatch):
    monkeypatch.setattr("perf.importers.steady.MAX_SAMPLES", 2)
    (row,) = bring(CLEAN, flags=ON_H100)
    assert row["samples_ms"] == [1000, 990] and "one in 2 is kept" in row["message"]


DEEPSEEK = {"num_layers": 61, "hidden_size": 7168, "num_attention_heads": 128, "ffn_hidden_size": 18432}
DEEPSEEK |= {"num_experts": 256, "moe_router_topk": 8, "moe_ffn_hidden_size": 2048, "swiglu": True}
DEEPSEEK |= {"moe_shared_expert_intermediate_size": 2048, "multi_latent_attention": True, "q_lora_rank": 1536}
DEEPSEEK |= {"kv_lora_rank": 512, "qk_head_dim": 128, "qk_pos_emb_head_dim": 64, "v_head_dim": 128}


@pytest.mark.parametrize(
    ("pattern", "billions"), [([0] * 3 + [1] * 58, 671), ("([0]*3+[1]*58)", 671), (1, 704), (2, 376)]
)
def test_only_some_layers_have_experts(pattern, billions, read):
    (row,), _ = read(arguments(**DEEPSEEK, moe_layer_freq=pattern, mtp_num_layers=1) + iterations(9.0, 5.0))
    shape = known_shape("", row["shape"])
    # This log's vocabulary is smaller than DeepSeek's, and tied.
    assert shape.params / 1e9 + 1.5 == pytest.approx(billions, abs=0.6) and len(shape.mtp_blocks) == 1


def test_fp4_and_bridges_default_lines(read):
    lines = "".join(
        f"Step Time : {s}s GPU utilization: {600 / s:.1f}MODEL_TFLOP/s/GPU\n"
        f" iteration {n}/ 9 | elapsed time per iteration (ms): {1000 * s} | global batch size: 16 |\n"
        for n, s in enumerate((60, 2, 2), 1)
    )
    (row,), _ = read(arguments(fp4="e2m1") + lines)
    assert (row["precision"], row["time_ms"], row["reported_tflops_per_gpu"]) == ("fp4", 2000, 300)


def test_a_log_without_a_steady_step_is_a_failure_only_if_it_shows_one(read):
    for lines in ("", iterations(4000.0), " iteration 1/ 90 | seconds a go: 4 |\n"):
        with pytest.raises(InputError, match="cannot be imported"):
            read(arguments() + lines)
    (row,), _ = read(arguments() + iterations(4000.0) + "Traceback (most recent call last):\n")
    assert row["status"] == "error"


def test_another_tools_steps_under_such_arguments_are_no_failure(read):
    steps = "".join(f"step {n} | loss 2.0 | step time 0.5s\n" for n in range(1, 6))
    (row,), _ = read(f"{arguments()}{steps}Traceback (most recent call last):\n")
    assert (row["status"], row["time_ms"]) == ("ok", 500)
