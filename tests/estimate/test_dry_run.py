"""Fresh dry runs. They share two child processes, since starting one takes longer than a job does."""

import json
from dataclasses import replace

import pytest

from perf import catalog
from perf.bench.dry import dry_runs
from perf.estimate import jobs
from perf.estimate.memory import Scenario, peak_mib
from perf.estimate.record import ATTENTION, Job
from perf.store import estimates
from perf.workload.implementations import BASE_PRODUCTS
from perf.workload.request import Request
from perf.workload.settings import Workload
from perf.workload.shape import known_shape
from tests.bench.helpers import measure
from tests.helpers import printed_json, stored


def job(impl, **flags):
    request = Request(**{"model": "Llama-3.2-1B", "preset": "typical", "impl": impl} | flags)
    return jobs.jobs_for(request, catalog.gpus()["H100"])[0]


USUAL = job("fused_adapter_dropout", model="Llama-3.1-8B", preset="qlora")
ONE_BATCH = {"grad_accum": 1, "loss": "fused"}
OPTIONS = [
    job("peft", checkpointing=False, **ONE_BATCH),
    job("peft", model="Qwen2.5-1.5B", quantization="nf4", loss="chunked", grad_accum=1, batch=2),
    job("fused_reuse", phase="step", optimizer="adamw_8bit", rank=256, **ONE_BATCH),
    job("lora", phase="step", optimizer="adamw_bf16", rank=256, **ONE_BATCH),
    job("lora", model="Mistral-7B", seq_len=8192, quantization="nf4", targets="q_proj,v_proj", **ONE_BATCH),
]
SHIPPED = {record.job: record for record in estimates.records_of(estimates.read(estimates.SHIPPED))}


@pytest.fixture(scope="module")
def fresh():
    return {record.job: record for record in dry_runs([USUAL, *OPTIONS])}


def arithmetic(job):
    return peak_mib(Scenario(known_shape(job.workload.model), *job))


def test_the_shipped_estimates_are_not_stale(fresh):
    assert replace(fresh[USUAL], versions="") == replace(SHIPPED[USUAL], versions=""), "run make estimates"


def test_the_work_is_that_of_the_whole_model(fresh):
    """Forward, again under checkpointing but for `down`, and backward, where attention has five products."""
    shape, work, operations = known_shape("Llama-3.1-8B"), USUAL.workload, fresh[USUAL].operations
    weights = sum(m.inputs * m.outputs for block in shape.blocks for m in block.linears)
    base = sum(entry.work for entry in operations if entry.part == BASE_PRODUCTS)
    assert base == pytest.approx(2 * (3 * weights - 32 * 4096 * 14336) * work.tokens, rel=0.002)
    attention = sum(entry.work for entry in operations if entry.unit == ATTENTION)
    assert attention == (2 + 2 + 5) * 32 * work.tokens * work.seq_len * 4096
    assert {"triton", "bitsandbytes"} <= {entry.operator.partition(":")[0] for entry in operations}


@pytest.mark.parametrize("option", OPTIONS, ids=range(len(OPTIONS)))
def test_the_arithmetic_follows_the_dry_run_through_the_options(option, fresh):
    assert arithmetic(option) == pytest.approx(fresh[option].peak_mib, rel=0.05)


@pytest.mark.parametrize("model", catalog.models())
def test_the_arithmetic_follows_the_dry_run_over_the_catalog(model):
    own = {job: record.peak_mib for job, record in SHIPPED.items() if job.workload.model == model}
    assert own and {job: arithmetic(job) for job in own} == pytest.approx(own, rel=0.05)


def test_a_cpus_real_peak_is_the_dry_runs():
    flags = {"model": "SmolLM2-135M", "layers": 4, "seq_len": 48, "loss_tokens": 2, "dropout": 0.05}
    rows = measure(impl="peft,fused_adapter_dropout", repeats=1, **flags)
    for record in dry_runs([Job(Workload.of(row), name) for name, row in rows.items()], as_cuda=False):
        assert record.peak_mib == pytest.approx(rows[record.implementation]["peak_mib"], rel=0.03)


def test_the_command_prices_one_dry_run_for_each_gpu_and_stores_no_result(data_dir):
    flags = ["--model", "linear-256x256", "--rank", "8", "--impl", "fused", "--gpu", "T4,H100"]
    old, new = printed_json("estimate", *flags)
    assert [(row["gpu"], row["precision"]) for row in (old, new)] == [("T4", "fp16"), ("H100", "bf16")]
    assert old["operations"] == new["operations"] and old["peak_mib"] == new["peak_mib"] > 0
    assert new["time_ms"] == new["host_ms"] > new["device_ms"] and old["device_ms"] > new["device_ms"]
    assert stored("FROM estimates WHERE model = 'linear-256x256'") and not list(data_dir.rglob("*.parquet"))
    for view in ("results", "speedups", "throughput"):
        assert stored(f"FROM {view} WHERE model = 'linear-256x256'") == []
    assert json.loads(estimates.CHECKED_ERRORS.read_text()).items() <= new.items()
