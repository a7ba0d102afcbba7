import json

import pytest

from perf.errors import InputError
from tests.importers.helpers import FIGURES, FIXTURES, cells


def log(line, steps=range(1, 9)):
    return "".join(f"{line(i)}\n" for i in steps)


@pytest.mark.parametrize(
    ("name", "figures"),
    [
        ("all_results.json", (1250, 3276.8, None)),
        ("trainer_state.json", (2000, 2048, None)),
        ("trainer_log.jsonl", (3200, 5120, None)),
        ("peft_method_comparison.json", (160, 6400, 9216)),
        ("torchtune.log", (None, 2750.5, 12800)),
        ("torchtitan.log", (2000, 8192, 41216)),
        ("step_times.jsonl", (640, 6400, 7300)),
        ("swift-run/logging.jsonl", (4000, None, 18944)),
        ("stopped-early-trainer_state.json", (2000, None, None)),
        ("resumed-trainer_log.jsonl", (12000, None, None)),
        ("axolotl-summary.log", (2000, None, 9728)),
    ],
)
def test_a_tools_file_is_one_result_however_it_is_saved(name, figures, read):
    text = (FIXTURES / name).read_text()
    for saved in (text, "\ufeff" + text.replace("\n", "\r\n"), text.rstrip("\n")):
        assert cells(read(saved)[0], *FIGURES) == [figures]


# fmt: off
LINES = {
    "nanoGPT": (lambda i: f"iter {i * 10}: loss 4.08, time 561.94ms, mfu 30.1%", (561.94, None, None)),
    "values before their units": (
        lambda i: f"step {i:4}/20 | loss 5.2 | lr 6.00e-04 | 120.50 ms | 50.1% bf16 MFU | 43000 tok/s",
        (120.5, 43000, None)),
    "names before their values": (
        lambda i: f"step {i} loss 2.41 lr 3e-4 tok/s 4000 step_ms 512 mem_gb 14.5", (512, 4000, 14848)),
    "LitGPT times a micro-batch": (
        lambda i: f"Epoch 1 | iter {i * 4} step {i} | loss train: 2.8, val: n/a | iter time: 100.00 ms",
        (400, None, None)),
    "MLX": (
        lambda i: f"Starting, iters: 100\nIter {i * 10}: Val loss 2.1, Val took 30.5s\n"
        f"Iter {i * 10}: Train loss 4.0, It/sec 1.250, Tokens/sec 67.5, Peak mem 5.5 GB",
        (800, 67.5, 5632)),
    "MaxText": (
        lambda i: f"completed step: {i}, seconds: 5.667, Tokens/s/device: 8672.7, loss: 10.3",
        (5667, 8672.7, None)),
    "ms-swift's rate is an average": (
        lambda i: str({"loss": 0.2, "memory(GiB)": 69.5, "train_speed(iter/s)": 0.01,
                       "global_step/max_steps": f"{i}/94",
                       "elapsed_time": f"{i * 80 // 60}m {i * 80 % 60}s"}),
        (80000, None, 71168)),
    "axolotl under a progress bar": (
        lambda i: f" {i}%|█ | {i}/100 [00:{2 * i:02}<03:00,  2.00s/it]\r{{'loss': 4.7, 'grad_norm': nan, "
        "'memory/max_allocated (GiB)': 25.5, 'memory/device_reserved (GiB)': 30.2, "
        "'tokens_per_second_per_gpu': 3000.5}",
        (2000, 3000.5, 26112)),
    "a dict of tensors": (
        lambda i: f"step {i}: {{'loss': tensor(1.5), 'step_time_ms': np.float64(512.0)}}", (512, None, None)),
    "a clock that starts again at a resume": (
        lambda i: f"step {i * 10} | loss 1.2 | elapsed {(i - 1) % 4 * 6.4 + 6.4:.1f}s", (640, None, None)),
    "other times beside the step's": (
        lambda i: f"INFO:trainer:step={i} data_time=0.1s step_time=0.75s eta=0:10:00 tokens/s=5,461",
        (750, 5461, None)),
    "a clock that began before the steps": (
        lambda i: f"[{i * 100}/1000] loss 1.2 elapsed {300 + i * 64:.1f}s", (640, None, None)),
    "a clock past midnight": (
        lambda i: f"[{(23 + (56 + i) // 60) % 24:02}:{(56 + i) % 60:02}:00] step {i * 20} loss 1.2",
        (3000, None, None)),
    "thousands as K": (
        lambda i: f"iteration: {i} / 20 | elapsed_time_per_iteration_ms: 3.01K | "
        "tokens_per_sec_per_gpu: 17.4K",
        (3010, 17400, None)),
    "nested JSON with a Unix clock": (
        lambda i: json.dumps({"step": i * 2, "time": 1.8e9 + i * 1.5,
                              "train": {"loss": 1, "tokens_seen": i * 3000}}),
        (750, 2000, None)),
}
# fmt: on


@pytest.mark.parametrize(("line", "figures"), LINES.values(), ids=LINES)
def test_other_logs_of_the_kind(line, figures, read):
    assert cells(read(log(line))[0], *FIGURES) == [figures]


def test_warm_up_an_evaluations_pause_and_a_cut_line_are_not_the_steady_state(read):
    clock = [40, 55, 65, 75, 135, 145, 155, 165]
    text = log(lambda i: f"step {i * 10} | loss 1.0 | elapsed {clock[i - 1] + 0.5}s")
    assert cells(read(text)[0], "time_ms") == [1000]
    text = log(lambda i: f"step {i} | loss 1.0 | step_ms {9000 if i == 1 else 512}")
    assert cells(read(f"{text}step 9 | loss 1.0 | step_ms 5")[0], "samples_ms") == [[512] * 7]


def test_a_clock_of_whole_seconds_still_times_fast_steps(read):
    text = log(
        lambda i: f"step {i} loss 1.0 elapsed 0:{int(i * 0.3) // 60:02}:{int(i * 0.3) % 60:02}",
        range(1, 2000),
    )
    assert read(text)[0][0]["time_ms"] == pytest.approx(300, rel=0.01)


def test_steps_that_start_again_are_another_run_unless_the_epoch_rose(read):
    two = log(lambda i: f"Step {i % 6 + 1} | Step Time: {0.64 if i < 6 else 0.8}s", range(12))
    epochs = log(lambda i: f"Epoch {i // 6 + 1} | Step {i % 6 + 1} | Step Time: 0.64s", range(12))
    assert cells(read(two)[0], "time_ms") == [640, 800] and cells(read(epochs)[0], "n") == [11]


@pytest.mark.parametrize(
    ("line", "asked", "answer", "time_ms"),
    [
        (lambda i: json.dumps({"step": i, "step_time": 0.5}), "unit of 'step_time'", "time_s=step_time", 500),
        (lambda i: f"step {i * 100} | loss 1 | time 64.0s", "Which time is", "interval_s=time", 640),
        (lambda i: f"step {i} | loss 1 | Dauer 0.5s", "It has step, loss, Dauer", "time_ms=Dauer", 500),
    ],
)
def test_what_a_log_leaves_open_is_asked(line, asked, answer, time_ms, read):
    with pytest.raises(InputError, match=asked):
        read(log(line))
    assert cells(read(log(line), mapping=[answer])[0], "time_ms") == [time_ms]


def test_a_whole_jobs_rate_is_divided_by_its_gpus(read):
    assert cells(read(FIXTURES / "trainer_log.jsonl", ["gpu=4x L4"])[0], "tokens_per_s_per_gpu") == [1280]
    assert "one is assumed" in read(FIXTURES / "trainer_log.jsonl")[1]
    ranks = log(lambda i: "\n".join(f"[rank{r}] step {i} loss 1 total tokens/s 8000" for r in (0, 1)))
    with pytest.raises(InputError, match="does not give num_gpus"):
        read(ranks)
    with pytest.raises(InputError, match="one GPU's rate, or the whole job's"):
        read(ranks.replace("total ", ""), ["num_gpus=2"])


def test_a_run_that_ran_out_of_memory_at_once(read):
    text = "step 1 | loss 2.0 | step time 9.1s\ntorch.OutOfMemoryError: CUDA out of memory.\n"
    assert cells(read(text)[0], "status", "time_ms") == [("oom", None)]


def test_a_table_of_steps_is_one_result(read):
    text = "step,loss,step_time_s,peak_memory_mib\n" + log(lambda i: f"{i},1.2,{0.64 if i > 1 else 3},7300")
    assert cells(read(text)[0], *FIGURES) == [(640, None, 7300)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ((FIXTURES / "prediction-trainer_log.jsonl").read_text(), "no line of it has a training loss"),
        (log(lambda i: f"step {i} | loss 1.0 | tok/s 0"), "without a time or a rate"),
        (
            log(lambda i: f"step {i} | loss 1.0 | step time soon") + "CUDA out of memory\n",
            "nothing in it is known",
        ),
        ("step 1 | loss 2.0 | step time 9.1s\n", "beyond the warm-up"),
    ],
)
def test_what_is_not_understood_is_refused_and_not_stored_as_a_failure(text, cause, read):
    with pytest.raises(InputError, match=cause):
        read(text)


@pytest.mark.parametrize("filler", [" ", "1", "-", "|", "[", "{", "1:", "%|", "a ", "1m "])
def test_a_very_long_line_does_no_harm(filler, read):
    """A pattern that is quadratic in a line's length would not end."""
    text = log(lambda i: f"step {i} loss 1.0 step_ms 512\n" + filler * (20_000 if i % 2 else 100_000))
    assert cells(read(text)[0], "time_ms") == [512]


def test_a_line_of_prose_is_no_header_and_a_list_of_steps_is_a_log(read):
    text = "Logging loss, step time, memory\n" + log(lambda i: f"step {i}, loss 1.2, step time 0.5s")
    steps = [json.loads(line) for line in (FIXTURES / "trainer_log.jsonl").read_text().splitlines()]
    assert [read(content)[0][0]["time_ms"] for content in (text, json.dumps(steps))] == [500, 3200]


@pytest.mark.parametrize("header", ["step,step_time_s", "Step,mine - step_time_s"])
def test_a_word_among_the_times_of_a_table_of_steps_is_refused_and_an_empty_cell_is_not(header, read):
    table = header + "\n1,9\n2,2\n3,{}\n4,2\n5,2\n"
    for empty in ("", "NaN", "n/a"):
        assert cells(read(table.format(empty))[0], "time_ms") == [2000]
    with pytest.raises(InputError, match=r"line 4, column step_time_s: '2\.O' is not a number"):
        read(table.format("2.O"))


def test_a_table_of_steps_with_decimal_commas_and_a_resume(read):
    rows = log(lambda i: f"{i};1,2;{(i - 1) % 4 * 0.5 + 0.5};Qwen2.5".replace(".", ",", 1))
    rows, _ = read(f"step;loss;elapsed (s);model\n{rows}")
    assert cells(rows, "model", "time_ms") == [("Qwen2.5", 500)]


def test_a_log_that_changes_its_unit_between_lines_is_read_whole(read):
    def line(step):
        time, memory = ("900ms", "900MiB") if step < 4 else ("1.2s", "1.5GiB")
        return f"step {step} | loss 2.0 | step time: {time} | peak memory: {memory}"

    assert cells(read(log(line))[0], *FIGURES) == [(1200, None, 1536)]
