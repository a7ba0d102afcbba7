from dataclasses import replace

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from perf import catalog
from perf.bench import machine, runner
from perf.bench.progress import Progress
from perf.workload.request import Request, plan_for

SMALL = {"model": "linear-96x64", "rank": 8, "seq_len": 24, "repeats": 2, "precision": "fp32"}
NARROW = {"hidden_size": 256, "intermediate_size": 64, "vocab_size": 200}
NARROW |= {"num_attention_heads": 2, "num_key_value_heads": 1}


def small_plan(device="cpu", **flags):
    return plan_for(Request(**SMALL | flags), machine.find_device(device))


def measure(device="cpu", **flags):
    """The rows of one small run, by implementation."""
    rows = runner.run(small_plan(device, **flags), Progress()).to_pylist(maps_as_pydicts="strict")
    return {row["implementation"]: row for row in rows}


def failures(rows):
    return {name: (row["status"], row["message"]) for name, row in rows.items() if row["status"] != "ok"}


def narrow(name, monkeypatch):
    """Makes a model of the catalog small, and keeps its architecture."""
    entry = catalog.models()[name]
    heads = {key: 2 for key in entry.config if key.startswith("linear_num")}
    config = entry.config | NARROW | heads | {"pad_token_id": None}  # Phi's default is beyond this vocabulary
    monkeypatch.setitem(catalog.models(), name, replace(entry, config=config))
    return catalog.models()[name]


def saved_llama(folder, layers=2, **more):
    torch.manual_seed(0)
    sizes = NARROW | {"hidden_size": 64, "max_position_embeddings": 4096}
    config = AutoConfig.for_model("llama", num_hidden_layers=layers, **sizes | more)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)
