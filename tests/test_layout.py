import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import torch
import typer.main

from perf import paths
from perf.bench import contenders
from perf.bench.models import find_blueprint
from perf.bench.subject import Subject
from perf.cli import app
from perf.jobs import grid
from perf.store.schema import SCHEMA
from perf.ui import navigation
from perf.workload.implementations import IMPLEMENTATIONS, RUNNABLE
from perf.workload.settings import WORKLOAD_SETTINGS
from tests.bench.helpers import small_plan


def test_imports_point_one_way():
    """pyproject.toml has the order."""
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    result = subprocess.run(command, cwd=paths.ROOT, capture_output=True, text=True)
    assert result.returncode == 0 and "0 broken" in result.stdout, result.stdout


def test_every_runnable_implementation_gives_an_output():
    workload = small_plan(phase="inference").workload
    subject = Subject(find_blueprint(workload), workload, torch.device("cpu"))
    for name in RUNNABLE:
        if IMPLEMENTATIONS[name].compiled or IMPLEMENTATIONS[name].needs_gpu:
            continue  # tests/bench runs those
        if (package := IMPLEMENTATIONS[name].package) and not find_spec(package):
            continue
        with contenders.install(name, subject, "torch") as contender:
            with subject.autocast(), contender.window():
                output, _ = subject.micro_batch(contender.forward)
            assert output.shape[:2] == subject.inputs.shape[:2] and output.isfinite().all(), name


def test_every_setting_is_a_flag_a_link_parameter_a_sweep_key_and_a_column():
    commands = typer.main.get_command(app).commands
    for name, setting in WORKLOAD_SETTINGS.items():
        assert all(name in {parameter.name for parameter in commands[c].params} for c in ("run", "plan"))
        assert {f"run_{name}", f"plan_{name}", f"sweep_{name}"} <= set(navigation.PARAMETERS)
        assert name in grid.KINDS and setting.column in SCHEMA.names
