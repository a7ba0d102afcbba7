import json
import re
import statistics
import subprocess
import sys
import time
from datetime import datetime

from typer.testing import CliRunner

from perf import paths
from perf.cli import app
from perf.store.database import Store
from perf.store.files import write_run
from perf.store.schema import to_table

EXAMPLE_CONFIGS = paths.ROOT / "examples" / "configs"
WORKLOAD = {
    "model": "linear-64x32",
    "num_gpus": 1,
    "precision": "fp32",
    "adapter_precision": "fp32",
    "phase": "gradient",
    "rank": 8,
    "seq_len": 16,
    "batch": 1,
    "grad_accum": 1,
    "dropout": 0.0,
    "checkpointing": False,
}


def made_up_run(run_id, samples, **columns):
    """One row per key of `samples`: a list of times, or a status."""
    shared = {
        "run_id": run_id,
        "created_at": datetime(2026, 6, 1),
        "source": "measured",
        "gpu": "Test GPU",
        "machine_id": "test",
        **WORKLOAD,
        **columns,
    }
    rows = []
    for implementation, times in samples.items():
        outcome = {"status": times}
        if not isinstance(times, str):
            outcome = {
                "status": "ok",
                "samples_ms": times,
                "time_ms": statistics.median(times),
                "std_ms": statistics.stdev(times) if len(times) > 1 else None,
                "n": len(times),
                "peak_mib": 100.0,
            }
        rows.append({"implementation": implementation, "backend": "torch", **shared, **outcome})
    return to_table(rows)


def store_run(run_id, samples, **columns):
    return write_run(made_up_run(run_id, samples, **columns), paths.results_dir())


def small_config(name, folder):
    """One of the example configs, for a tiny model and 16 tokens."""
    from tests.bench.helpers import saved_llama  # most processes that use these helpers need no torch

    text, model = (EXAMPLE_CONFIGS / name).read_text(), saved_llama(folder / "tiny")
    text = re.sub(r"(?m)(meta-llama|Qwen|HuggingFaceTB)/[\w.-]+|\./weights$", model, text)
    (file := folder / name).write_text(re.sub(r"(_len|_length): \d+", r"\1: 16", text))
    return file


def invoke(*arguments):
    """The command in this process. Bad input raises InputError."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def printed_json(*arguments):
    return json.loads(invoke(*arguments, "--format", "json").stdout)


def stored(sql):
    return Store().at(None).rows(sql)


def eventually(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return outcome


def dorabench(*arguments, without=()):
    """The command in a process of its own, in which the packages `without` cannot be imported."""
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({list(without)})); from perf.cli import main; main()"
    )
    return subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True, cwd=paths.PACKAGE.parent
    )
