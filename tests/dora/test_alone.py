"""`pip install --no-deps .`, beside torch, transformers and PEFT and nothing else."""

import os
import subprocess
import sys
from importlib.metadata import distribution

from packaging.requirements import Requirement

from perf import paths
from tests.dora.test_measure import runs_in

PROGRAM = """
from importlib.util import find_spec

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from perf.dora import FuseCallback, measure

assert not any(map(find_spec, ["streamlit", "altair", "duckdb", "polars", "pyarrow", "platformdirs"]))
shape = LlamaConfig(
    hidden_size=8, intermediate_size=12, num_attention_heads=2, num_hidden_layers=1, vocab_size=16
)
adapter = LoraConfig(r=2, use_dora=True, lora_dropout=0.1, target_modules="all-linear")
trainer = Trainer(
    get_peft_model(LlamaForCausalLM(shape), adapter),
    TrainingArguments("out", max_steps=2, use_cpu=True, save_strategy="no", report_to="none"),
    train_dataset=[{"input_ids": row, "labels": row} for row in torch.randint(16, (16, 4))],
    callbacks=[FuseCallback(dropout="adapter")],
)
print(measure(trainer, seconds=0))
trainer.train()
"""


def with_all_they_require(names):
    found, waiting = {}, list(names)
    while waiting:
        if (package := distribution(waiting.pop())).name not in found:
            found[package.name] = package
            required = map(Requirement, package.requires or ())
            waiting += [each.name for each in required if not each.marker or each.marker.evaluate()]
    return found.values()


def test_the_library_alone_measures_and_trains(tmp_path):
    site = tmp_path / "site-packages"
    offline = ["--no-index", "--no-build-isolation", "--no-compile"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--no-deps", *offline, "--target", site, paths.ROOT],
        check=True,
    )
    for package in with_all_they_require(["torch", "transformers", "peft"]):
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(package.locate_file(name))

    # -S leaves out this environment's own packages.
    command, environment = [sys.executable, "-S", "-c", PROGRAM], os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "7 of 7 DoRA layers ran fused" in done.stdout
    measured, trained = runs_in(tmp_path / "out")
    assert [result["status"] for result in measured["results"]] == ["ok"] * 3
    assert trained["results"][0]["fused"]
