import json

import pytest

from perf import catalog
from perf.dora import FuseCallback, measure
from perf.errors import InputError
from perf.workload import configs
from perf.workload.shape import shape_of
from tests.dora.helpers import dora_llama
from tests.dora.test_trainer import trainer_of

JOB = {
    "model": "Qwen/Qwen3-8B",
    "depth": 36,
    "precision": "bf16",
    "autocast": True,
    "upcast": False,
    "adapter_precision": "fp32",
    "quantization": "nf4",
    "is_dora": False,
    "rank": 32,
    "dropout": 0.0,
    "target_modules": ["q_proj", "v_proj"],
    "checkpointing": False,
    "loss": "chunked",
    "liger": False,
    "grad_accum": 4,
    "optim": "paged_adamw_8bit",
    "sharding": None,
    "num_gpus": 2,
    "steps": 100,
    "batch": 3,
    "seq_len": 300,
}
PADDED = JOB | {"longest": 900, "padding": 0.5, "lengths": [300, 100, 50]}


def read(*jobs, for_plan=True, **flags):
    config = catalog.configs()["Qwen3-8B"]
    runs = [{"started": f"2026-01-0{day}", "job": job, "config": config} for day, job in enumerate(jobs, 1)]
    record = json.dumps({"dorabench_record": 1, "runs": runs[::-1]}).encode()
    return configs.apply([configs.parse("dorabench.json", record)], flags, for_plan)


def test_the_latest_run_is_the_whole_job():
    reading = read(JOB | {"rank": 4}, PADDED)
    same = "precision autocast upcast adapter_precision quantization rank dropout checkpointing loss liger"
    assert reading.flags == {
        name: JOB[name] for name in [*same.split(), "grad_accum", "num_gpus", "batch"]
    } | {
        "preset": "typical",
        "phase": "step",
        "model": "Qwen3-8B",
        "method": "lora",
        "targets": "q_proj,v_proj",
        "optimizer": "adamw_8bit",
        "seq_len": 900,
        "lengths": "300,100,50",
        "longest_is_seq_len": True,
        "tokens": 100 * 4 * 2 * 450,
    }
    assert reading.model_config is None and not reading.lines(configs.NOT_MODELLED)


def test_a_measurement_is_of_the_jobs_own_accumulation_and_depth():
    flags = read(PADDED | {"grad_accum": 2, "accumulation": 16, "depth": 4}).flags
    assert (flags["grad_accum"], flags["layers"], flags["tokens"]) == (16, 4, 100 * 16 * 2 * 450)


def test_a_record_without_padding_is_planned_at_its_length_and_says_so():
    reading = read(JOB)
    assert (reading.flags["seq_len"], reading.flags["lengths"]) == (300, "full")
    assert reading.flags["tokens"] == 100 * 4 * 2 * 900
    assert "padding, which is not recorded" in reading.in_brief()


def test_flags_replace_the_budget_and_the_model():
    assert "tokens" not in read(PADDED, examples=1000).flags
    assert read(PADDED | {"model": "mine"}).model_config
    assert read(PADDED | {"model": "mine"}, model="Qwen3-4B").model_config is None


def test_a_benchmark_gets_no_flag_that_only_a_plan_has():
    only_planned = read(PADDED).flags.keys() - read(PADDED, for_plan=False, phase="step").flags.keys()
    assert only_planned == {"tokens", "num_gpus", "longest_is_seq_len"}


@pytest.mark.parametrize(
    ("jobs", "cause"),
    [
        ([], "holds no whole job"),
        ([{name: value for name, value in JOB.items() if name != "seq_len"}], "holds no whole job"),
        ([PADDED | {"lengths": 3}], "holds no whole job"),
        ([PADDED | {"quantization": "int8"}], "quantization: int8"),
        ([PADDED | {"sharding": "deepspeed"}], "Give --zero"),
    ],
)
def test_a_record_that_cannot_be_planned_for_says_why(jobs, cause):
    with pytest.raises(InputError, match=cause):
        read(*jobs)


def test_the_folder_that_the_library_writes_is_read(tmp_path):
    trainer = trainer_of(dora_llama(lora_dropout=0.05), tmp_path, FuseCallback(dropout="adapter"))
    measure(trainer, seconds=0)
    measured = configs.apply(configs.load([tmp_path]), {}, for_plan=True)
    trainer.train()
    trainer.save_model()
    trained = configs.apply(configs.load([tmp_path]), {}, for_plan=True)
    assert measured.flags == trained.flags
    assert trained.flags.items() >= {"method": "dora", "rank": 4, "batch": 2, "seq_len": 9}.items()
    assert shape_of(json.loads(trained.model_config)).hidden == 32
