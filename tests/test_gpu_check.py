import json
import subprocess
import sys

import pytest

from perf import paths
from perf.bench import machine, runner
from perf.estimate.admission import admit
from perf.workload.request import Device
from scripts import gpu_check
from tests.bench.helpers import measure
from tests.helpers import invoke

NOT_ON_A_GPU_NODE = ["streamlit", "altair", "duckdb", "polars", "platformdirs", "bitsandbytes"]


def test_every_stage_asks_for_what_an_h200_can_run(monkeypatch):
    plans = []

    def record(plan, *_):
        plans.append(admit(plan))
        raise SystemExit

    monkeypatch.setattr(machine, "find_device", lambda _: Device("cuda:0", "H200", 143_771, "bf16"))
    monkeypatch.setattr("perf.bench.hardware.likely_device", lambda _: None)
    monkeypatch.setattr(runner, "run", record)
    runs = [flags for stage in gpu_check.STAGES.values() for flags in stage]
    for flags in runs:
        invoke("run", *flags.split())
    assert len(plans) == len(runs) and not any(plan.notes for plan in plans)
    assert all({"lora", "fused_reuse"} <= set(plan.implementations) for plan in plans)
    raced = {(name, plan.workload.liger) for plan in plans for name in plan.implementations}
    assert {(name, liger) for name in ("fused_layers", "fused_lora") for liger in (False, True)} <= raced
    assert {plan.backend for plan in plans} == {"auto", "torch"}
    assert list(gpu_check.STAGES)[:6] == ["smoke", "sft", "typical", "paper", "qlora", "tests"]


@pytest.mark.parametrize(
    ("backend", "status", "passed"), [("triton", 0, True), ("torch", 0, False), ("triton", 1, False)]
)
def test_a_stage_passes_only_if_its_runs_do_on_the_kernels(backend, status, passed, monkeypatch):
    rows = measure(impl="peft,lora,fused_reuse")
    rows["fused_reuse"]["backend"] = backend
    ended = subprocess.CompletedProcess([], status, json.dumps(list(rows.values()), default=str))
    monkeypatch.setattr(gpu_check, "python_module", lambda *_, **__: ended)
    assert gpu_check.run_stage("smoke") is passed


def test_a_stage_is_stopped_at_its_limit(monkeypatch, capsys):
    assert gpu_check.STAGE_SECONDS < 8 * 60
    monkeypatch.setattr(gpu_check, "STAGE_SECONDS", 0)
    assert not gpu_check.run_stage("typical") and "Stopped" in capsys.readouterr().out


def test_the_script_and_the_gpu_tests_load_on_a_bare_node():
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({NOT_ON_A_GPU_NODE})); import pytest;"
        "from scripts.gpu_check import TESTS;"
        "sys.exit(pytest.main([*TESTS[1:], '--co', '--disable-plugin-autoload']))"
    )
    result = subprocess.run([sys.executable, "-c", program], cwd=paths.ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
