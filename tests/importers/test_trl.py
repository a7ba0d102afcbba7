"""What a finished script of the real TRL leaves behind: train(), save_model(), and its output in a file."""

import json
import time
from contextlib import redirect_stderr, redirect_stdout
from functools import partial

import pytest
from peft import LoraConfig
from transformers import TrainerCallback

from perf.errors import InputError
from tests.bench.helpers import saved_llama
from tests.dora.test_trl import sft as sft_on
from tests.dora.test_trl import tokenizer
from tests.helpers import invoke, stored
from tests.importers.helpers import cells

STEPS, TOKENS_A_STEP = 12, 12
sft = partial(sft_on, examples=[" w1 w2 w3 w4 w5"] * 12)


class Stopwatch(TrainerCallback):
    """Its pause makes each step long enough for the progress bar to show it."""

    def __init__(self):
        self.ends = []

    def on_step_end(self, *_, **__):
        time.sleep(0.12)
        self.ends.append(time.perf_counter())


def script(folder, **arguments):
    """Returns the trainer, and the shortest and the longest step in ms."""
    model, watch = saved_llama(folder / "model"), Stopwatch()
    arguments |= {"per_device_train_batch_size": 2, "num_train_epochs": 2, "logging_steps": 3, "bf16": False}
    with (folder / "train.log").open("w") as log, redirect_stdout(log), redirect_stderr(log):
        trainer = sft(
            {"output_dir": str(folder / "out"), "use_cpu": True, **arguments},
            model=model,
            processing_class=tokenizer(),
            peft_config=LoraConfig(use_dora=True),
            callbacks=[watch],
        )
        watch.ends.append(time.perf_counter())
        trainer.train()
        trainer.save_model()
    steps = [1000 * (end - start) for start, end in zip(watch.ends, watch.ends[1:], strict=False)]
    return trainer, min(steps), max(steps)


def test_the_output_has_the_times_and_the_folder_says_which_line_it_lacks(tmp_path, read):
    trainer, shortest, longest = script(tmp_path)
    (row,), said = read(tmp_path / "train.log")
    assert shortest <= row["time_ms"] <= longest and "progress bar" in said
    assert row["tokens_per_s_per_gpu"] == pytest.approx(1000 * TOKENS_A_STEP / row["time_ms"])

    with pytest.raises(InputError, match=r"holds no time.*trainer\.save_state\(\).*train\.log"):
        read(tmp_path / "out")
    (tmp_path / "train.log").rename(tmp_path / "out" / "train.log")
    assert cells(read(tmp_path / "out")[0], "time_ms", "implementation") == [(row["time_ms"], "peft")]

    (tmp_path / "out" / "train.log").unlink()
    trainer.save_state()
    runtime = trainer.state.log_history[-1]["train_runtime"]
    (row,), _ = read(tmp_path / "out")
    assert row["time_ms"] == pytest.approx(1000 * runtime / STEPS)
    assert cells([row], "implementation", "rank", "batch", "seq_len") == [("peft", 8, 2, 6)]


def test_a_checkpoint_with_the_trainers_clock_is_enough(tmp_path):
    script(tmp_path, include_num_input_tokens_seen=True)
    invoke("import", tmp_path / "out", "--set", "gpu=L4")
    state = json.loads((tmp_path / "out" / f"checkpoint-{STEPS}" / "trainer_state.json").read_text())
    clock = [entry["train_runtime"] for entry in state["log_history"]]
    (row,) = stored("FROM results WHERE source = 'imported'")
    assert row["samples_ms"][-1] == pytest.approx(1000 * (clock[-1] - clock[-2]) / 3)
