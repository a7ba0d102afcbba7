import re
import shlex
from itertools import pairwise

import pytest

from perf.errors import InputError
from perf.estimate.admission import admit
from perf.estimate.estimator import peak_mib
from perf.estimate.job import Job
from perf.workload.request import Device, Request, plan_for
from perf.workload.shape import known_shape

CPU = Device("cpu", "CPU (Test)", 16_000, "fp32")


def admitted(device=CPU, config=None, **flags):
    return admit(plan_for(Request(**flags), device), config)


def suggestion(**flags):
    with pytest.raises(InputError, match="cannot fit") as refusal:
        admitted(**flags)
    words = shlex.split(str(refusal.value).partition("Try: ")[2])
    return str(refusal.value), dict(pairwise(words))


def test_what_cannot_fit_is_refused_with_the_layers_that_can():
    flags = {"model": "Qwen3-VL-32B", "preset": "paper", "device": Device("cuda:0", "A10G", 24_000, "bf16")}
    message, command = suggestion(**flags)
    layers = int(re.search(r"(\d+) of its 64 layers would fit", message)[1])
    assert (command["--layers"], command["--seq-len"]) == (str(layers), "4096")
    workload = admitted(**flags, layers=layers).workload
    assert 0.75 < peak_mib(Job(known_shape("Qwen3-VL-32B"), workload, "peft")) / 24_000 <= 0.85


def test_where_no_layer_fits_the_suggestion_is_a_smaller_size():
    message, command = suggestion(model="Qwen3-VL-8B", preset="paper", batch=64)
    assert "Not even one layer" in message and int(command["--batch"]) < 64


def test_a_job_runs_as_long_as_one_implementation_fits():
    flags = {"model": "linear-16384x16384", "device": Device("cpu", "CPU (Test)", 2048, "fp32")}
    assert admitted(**flags, impl="peft,fused").implementations == ("peft", "fused")
    assert suggestion(**flags, impl="peft")[1]["--model"] == "linear-4096x4096"


@pytest.mark.parametrize("config", [None, {"model_type": "mamba", "num_hidden_layers": 30}])
def test_keeping_every_layer_is_the_whole_model(config):
    assert admitted(config=config, model="SmolLM2-135M", layers=30).workload.layers is None
    with pytest.raises(InputError, match="has 30 layers"):
        admitted(config=config, model="SmolLM2-135M", layers=31)


def test_four_bits_make_a_job_fit_and_a_tight_one_is_warned_of():
    flags = {"model": "Llama-3.1-8B", "device": Device("cuda:0", "T4", 15_360, "fp16")}
    assert "layers would fit" in suggestion(**flags, preset="typical")[0]
    assert admitted(**flags, preset="qlora").notes == ()
    (note,) = admitted(**flags, preset="qlora", seq_len=4096).notes
    assert "may run out of memory" in note


def test_a_cpu_says_when_it_would_emulate_or_take_long():
    emulation, length = admitted(model="SmolLM2-135M", preset="typical").notes
    assert "--precision fp32" in emulation and "--layers" in length and admitted().notes == ()
