"""The arithmetic against dry runs of the real code, which share one child process."""

import random
from dataclasses import replace

import pytest

from perf import catalog
from perf.bench.dry import dry_runs
from perf.estimate.estimator import Estimate, estimate
from perf.estimate.job import Job
from perf.estimate.pricing import ATTENTION
from perf.estimate.question import ask
from perf.workload.implementations import BASE_PRODUCTS
from perf.workload.request import inapplicable
from perf.workload.settings import Workload
from tests.bench.helpers import measure
from tests.helpers import printed_json, stored

MODELS = ["Llama-3.2-1B", "Qwen2.5-1.5B", "Qwen3-4B", "Mistral-7B", "Gemma-3-4B", "Phi-4-mini", "Llama-2-7B"]
METHODS = ["peft", "lora", "fused_reuse", "fused_adapter_dropout", "fused_lora", "fused_layers"]
SEEDS = range(14)


def drawn(seed):
    """Models and methods take turns, and the settings are random."""
    choice = random.Random(seed).choice
    flags = {
        "model": MODELS[seed % len(MODELS)],
        "impl": METHODS[seed % len(METHODS)],
        "phase": choice(["gradient", "step", "step", "step", "inference"]),
        "rank": choice([8, 16, 64, 384]),
        "seq_len": choice([64, 512, 2048, 4608]),
        "batch": choice([1, 2]),
        "grad_accum": choice([1, 2]),
        "dropout": choice([0.0, 0.05, 0.05]),
        "checkpointing": choice([True, True, False]),
        "quantization": choice(["none", "nf4"]),
        "upcast": choice([False, False, True]),
        "adapter_precision": choice(["fp32", "fp32", "base"]),
        "optimizer": choice(["adamw", "adamw_8bit"]),
        "loss": choice(["plain", "chunked", "fused"]),
    }
    if flags["loss"] != "plain":  # a dry run of each chunk takes time
        flags["loss_tokens"] = min(512, flags["seq_len"])
    if flags["model"] != "Phi-4-mini":
        flags["targets"] = choice(["all-linear", "all-linear", "q_proj,v_proj"])
    return ask({name: value for name, value in flags.items() if name not in inapplicable(flags)}).job


USUAL = ask({"model": "Llama-3.1-8B", "preset": "qlora", "impl": "fused_adapter_dropout", "upcast": True}).job
JOBS = [USUAL, *map(drawn, SEEDS)]


@pytest.fixture(scope="module")
def records():
    return list(dry_runs([(job.workload, job.implementation) for job in JOBS]))


def figures(found: Estimate):
    return {name: getattr(found, name) for name in ("device_ms", "step_ms", "launches", "peak_mib")}


def arithmetic(job: Job, gpu):
    """A dry run takes a recent card with memory to spare."""
    return estimate(job, replace(gpu, memory_mib=2**30), flash_attention=True)


@pytest.mark.parametrize("index", range(len(JOBS)))
def test_time_peak_and_launches_are_the_dry_runs(index, records):
    for gpu in (catalog.gpus()["H100"], catalog.gpus()["L4"]):
        expected, found = figures(records[index].on(gpu)), figures(arithmetic(JOBS[index], gpu))
        assert found == pytest.approx(expected, rel=0.1), JOBS[index].workload
        assert found["peak_mib"] == pytest.approx(expected["peak_mib"], rel=0.03), JOBS[index].workload


def test_the_usual_jobs_time_has_the_dry_runs_parts(records):
    gpu = catalog.gpus()["RTX 4090"]
    assert arithmetic(USUAL, gpu).profile_ms == pytest.approx(records[0].on(gpu).profile_ms, rel=0.1, abs=2)


def test_the_work_is_that_of_the_whole_model(records):
    """Forward, again under checkpointing but for `down`, and backward, where attention has five products."""
    work, operations = USUAL.workload, records[0].operations
    weights = sum(m.inputs * m.outputs for block in USUAL.shape.blocks for m in block.linears)
    base = sum(entry.work for entry in operations if entry.part == BASE_PRODUCTS and "products" in entry.unit)
    assert base == pytest.approx(2 * (3 * weights - 32 * 4096 * 14336) * work.tokens, rel=0.002)
    attention = sum(entry.work for entry in operations if entry.unit == ATTENTION)
    assert attention == (2 + 2 + 5) * 32 * work.tokens * work.seq_len * 4096
    assert {"triton::norm_kernel", "triton::nf4_kernel"} <= {entry.operator for entry in operations}


def test_a_cpus_real_peak_is_the_dry_runs():
    flags = {"model": "SmolLM2-135M", "layers": 4, "seq_len": 48, "loss_tokens": 2, "dropout": 0.05}
    rows = measure(impl="peft,fused_adapter_dropout", repeats=1, **flags)
    for record in dry_runs([(Workload.of(row), name) for name, row in rows.items()], as_cuda=False):
        assert record.peak_mib == pytest.approx(rows[record.implementation]["peak_mib"], rel=0.03)


def test_the_command_prices_one_dry_run_for_each_gpu_and_stores_no_result(data_dir):
    """Its FLOPs are beyond 2^53, where a float no longer holds every whole number."""
    size = ["--model", "linear-16384x16384", "--seq-len", "4096", "--batch", "1024", "--grad-accum", "4"]
    old, new = printed_json("estimate", *size, "--rank", "8", "--impl", "fused", "--gpu", "T4,H100")
    assert [(row["gpu"], row["precision"]) for row in (old, new)] == [("T4", "fp16"), ("H100", "bf16")]
    assert old["operations"] == new["operations"] and old["peak_mib"] == new["peak_mib"] > 0
    assert old["time_ms"] > new["time_ms"] == new["device_ms"] > new["host_ms"]
    (listed,) = stored("FROM stored_estimates WHERE gpu = 'H100' AND precision = 'bf16'")
    assert listed["time_ms"] == pytest.approx(new["time_ms"]) and new["time_error_percent"] > 0
    assert not list(data_dir.rglob("*.parquet")) and not stored(
        "FROM results WHERE model LIKE 'linear-16384%'"
    )
