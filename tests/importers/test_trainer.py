import json
import shutil
import sys

import pytest

from perf.errors import InputError
from tests.helpers import invoke, stored
from tests.importers.helpers import FIGURES, FIXTURES, cells

LINEARS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
CONFIG = {"model_type": "llama", "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
CONFIG |= {"vocab_size": 100, "intermediate_size": 128, "dtype": "bfloat16"}
LORAS_SPEEDUP = "SELECT speedup FROM speedups WHERE source = 'imported' AND baseline = 'peft'"
CONSOLE = """Loading checkpoint shards: 100%|███| 4/4 [00:08<00:00,  2.1s/it]
trainable params: 11,272,192 || all params: 1,247,086,592 || trainable%: 0.9039
***** Running training *****
  Instantaneous batch size per device = 2
  Total train batch size (w. parallel, distributed & accumulation) = 16
  Gradient Accumulation steps = 4
{'loss': '1.9', 'num_tokens': '4.096e+05', 'epoch': '0.5'}
  Batch size = 8
{'eval_loss': '1.2', 'eval_runtime': '5.1', 'eval_steps_per_second': '2.5', 'epoch': '0.5'}
{'loss': '1.7', 'num_tokens': '8.192e+05', 'epoch': '1'}
{'train_runtime': '250', 'train_samples_per_second': '12.8', 'train_steps_per_second': '0.8', 'epoch': '1'}
***** train metrics *****
  train_runtime            = 0:04:10.00
  train_steps_per_second   =        0.8
"""


def output_folder(folder, *, dora, model="meta-llama/Llama-3.2-1B", slowdown=1):
    state = json.loads((FIXTURES / "trainer_state.json").read_text())
    for entry in state["log_history"]:
        entry |= {key: value * slowdown for key, value in entry.items() if key == "train_runtime"}
        entry |= {key: value / slowdown for key, value in entry.items() if key.endswith("per_second")}
    adapter = {
        "peft_type": "LORA",
        "r": 16,
        "lora_dropout": 0.05,
        "target_modules": LINEARS,
        "use_dora": dora,
    }
    (folder / "checkpoint-10").mkdir(parents=True)
    files = {
        "trainer_state.json": state,
        "all_results.json": state["log_history"][-1],
        "checkpoint-10/trainer_state.json": state | {"log_history": state["log_history"][:1]},
        "adapter_config.json": adapter | {"base_model_name_or_path": model},
        "tokenizer_config.json": {},
    }
    for name, document in files.items():
        (folder / name).write_text(json.dumps(document))
    (folder / "training_args.bin").write_bytes(b"\x80\x04not to be opened")
    return folder


def test_the_console_output(read):
    with pytest.raises(InputError, match="--set implementation"):  # few trained weights may be LoRA or DoRA
        read(CONSOLE)
    (row,), _ = read(CONSOLE, ["method=lora"])
    assert cells([row], *FIGURES, "num_gpus", "batch", "seq_len") == [(1250, 1638.4, None, 2, 2, 256)]
    assert row["implementation"] == "lora" and "whole run's average" in row["message"]
    assert cells(read(CONSOLE + CONSOLE.replace("'0.8'", "'0.4'"), ["method=lora"])[0], "time_ms") == [
        1250,
        2500,
    ]


def test_a_folder_of_output_folders(tmp_path):
    output_folder(tmp_path / "runs" / "lora", dora=False)
    dora = output_folder(tmp_path / "runs" / "dora", dora=True, model="/models/mine", slowdown=2)
    four_bits = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    (dora / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": four_bits}))
    invoke("import", tmp_path / "runs", "--set", "gpu=L4")
    rows = stored("FROM throughput WHERE source = 'imported' ORDER BY implementation")
    assert cells(rows, "implementation", "model", "time_ms", "quantization", "precision") == [
        ("lora", "meta-llama/Llama-3.2-1B", 2000, None, None),
        ("peft", "/models/mine", 4000, "nf4", "bf16"),
    ]
    assert set(cells(rows, "rank", "dropout", "target_modules", "seq_len")) == {(16, 0.05, "all-linear", 512)}
    assert rows[1]["mfu"] > 0

    again = invoke("import", dora / "all_results.json", dora / "adapter_config.json", "--set", "gpu=L4")
    assert "1 already stored" in again.stderr


@pytest.mark.parametrize(
    ("stored_as", "name"),
    [({"quant_method": "gptq"}, "gptq"), ({"load_in_8bit": True}, "int8"), ({"load_in_4bit": True}, "fp4")],
)
def test_a_base_that_is_quantized_in_another_way_keeps_its_name(tmp_path, read, stored_as, name):
    folder = output_folder(tmp_path / "out", dora=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": stored_as}))
    assert cells(read(folder)[0], "quantization") == [name]


def test_a_checkpoint_alone_says_what_it_lacks(tmp_path, read):
    with pytest.raises(InputError, match=r"holds no time.*save_state"):
        read(json.dumps({"log_history": [{"loss": 1.0, "step": 10}, {"loss": 0.9, "step": 20}]}))
    folder = output_folder(tmp_path / "out", dora=True)
    with pytest.raises(InputError, match="pickle, which is never opened"):
        read(folder / "training_args.bin")
    with pytest.raises(InputError, match="not how fast"):
        read(folder / "adapter_config.json")


def test_a_resumed_run_counts_only_its_own_steps_and_tokens(read):
    totals = {"train_runtime": 100.0, "train_steps_per_second": 0.5, "train_tokens_per_second": 2000.0}
    state = {"log_history": [totals | {"step": 120, "num_input_tokens_seen": 480000}]}
    assert cells(read(json.dumps(state))[0], "time_ms", "tokens_per_s_per_gpu") == [(2000, 2000)]


@pytest.mark.parametrize(
    ("steps", "runtime", "rate"),
    [(12, 2.2768, 5.27), (12, 2.2769, 5.271), (1000, 123.5, 8.1), (1000, 123.4, 8.101), (100, 600.0, 0.167)],
)
def test_rounded_totals_are_neither_a_resume_nor_an_early_stop(read, steps, runtime, rate):
    totals = {"train_runtime": runtime, "train_steps_per_second": rate, "train_tokens_per_second": 2000.0}
    (row,), _ = read(json.dumps({"log_history": [totals | {"step": steps}]}))
    assert cells([row], "time_ms", "tokens_per_s_per_gpu") == [(pytest.approx(1000 * runtime / steps), 2000)]


def test_pefts_comparison_gives_the_workload_and_its_failures(read):
    document = json.loads((FIXTURES / "peft_method_comparison.json").read_text())
    (row,), _ = read(json.dumps(document))
    assert cells([row], "implementation", "rank", "gpu", "target_modules") == [
        ("lora", 16, "L4", "q_proj,v_proj")
    ]
    document["run_info"]["peft_config"]["use_dora"] = True
    document["run_info"]["error_msg"], document["train_info"]["metrics"] = "CUDA out of memory", []
    assert cells(read(json.dumps(document))[0], "implementation", "status") == [("peft", "oom")]


def test_tensorboards_events(tmp_path, read, monkeypatch):
    pytest.importorskip("tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    folder = output_folder(tmp_path / "out", dora=True)
    for path in folder.rglob("*_state.json"):
        path.write_text(json.dumps({"log_history": [{"loss": 1.0, "step": 10}]}))
    (folder / "all_results.json").unlink()
    with SummaryWriter(folder / "runs" / "today") as writer:
        writer.add_text("args", json.dumps({"per_device_train_batch_size": 2, "bf16": True}))
        for step in range(10, 70, 10):
            writer.add_scalar("train/loss", 1.0, step, walltime=1.8e9 + 1.25 * step)
            writer.add_scalar("train/num_tokens", 4000 * step, step, walltime=1.8e9 + 1.25 * step)
    (row,), _ = read(folder)
    assert cells([row], *FIGURES, "implementation", "batch", "precision") == [
        (1250, 3200, None, "peft", 2, "bf16")
    ]

    (events,) = folder.rglob("events.*")
    monkeypatch.setitem(sys.modules, "tensorboard.backend.event_processing.event_file_loader", None)
    with pytest.raises(InputError, match=r"dorabench\[tensorboard\]"):
        read(shutil.copy(events, tmp_path / "renamed"))


@pytest.mark.parametrize("line", ["// exported today", "```json"])
def test_json_behind_another_line_is_not_read_as_a_log(line, read):
    with pytest.raises(InputError, match="broken JSON"):
        read(f'{line}\n{{\n  "step": 1,\n  "loss": 2.0,\n  "tokens / sec": 6400\n}}\n')


def test_ms_swifts_folder_gives_its_settings(read):
    rows, _ = read(FIXTURES / "swift-run")
    columns = ("time_ms", "peak_mib", "implementation", "batch", "grad_accum", "checkpointing", "precision")
    assert cells(rows, *columns) == [(4000, 18944, "peft", 1, 16, True, "bf16")]


def test_the_rates_of_a_run_that_stopped_early_are_of_the_steps_that_ran(read):
    rows, _ = read(FIXTURES / "stopped-early-trainer_state.json")
    assert cells(rows, "time_ms", "samples_per_s", "global_batch") == [(2000, 4, 8)]


@pytest.mark.parametrize("commands", [[("lora", "dora")], [("lora",), ("dora",)]])
def test_a_run_id_pairs_folders(commands, tmp_path):
    output_folder(tmp_path / "lora", dora=False)
    output_folder(tmp_path / "dora", dora=True, slowdown=2)
    flags = ["--set", "gpu=L4", "--set", "run_id=mine"]
    for folders in commands:
        invoke("import", *(tmp_path / name for name in folders), *flags)
    assert stored(LORAS_SPEEDUP) == [{"speedup": 2}]
    with pytest.raises(InputError, match="two times or rates for peft"):
        invoke("import", output_folder(tmp_path / "again", dora=True, slowdown=3), *flags, "--replace")


def test_stored_folders_are_paired_by_replacing_them(tmp_path):
    folders = output_folder(tmp_path / "a", dora=False), output_folder(tmp_path / "b", dora=True, slowdown=2)
    invoke("import", *folders, "--set=gpu=L4")
    with pytest.raises(InputError, match="differs in run_id"):
        invoke("import", *folders, "--set=gpu=L4", "--set=run_id=mine")
    invoke("import", *folders, "--set=gpu=L4", "--set=run_id=mine", "--replace")
    assert stored(LORAS_SPEEDUP) == [{"speedup": 2}] and len(stored("FROM results WHERE gpu = 'L4'")) == 2


def test_states_that_differ_only_in_their_summary_are_different_runs(bring):
    state = json.loads((FIXTURES / "stopped-early-trainer_state.json").read_text())
    bring(json.dumps(state), flags=["--set=gpu=L4", "--set=model=m"])
    state["log_history"][-1] |= {"train_runtime": 900.0, "train_steps_per_second": 1.333}
    rows = bring(json.dumps(state), flags=["--set=gpu=L4", "--set=model=m"])
    assert sorted(cells(rows, "time_ms")) == [2000, 3000]
