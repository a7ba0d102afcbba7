"""A training config is planned for as the job that it describes, or refused with the cause."""

import json

import pytest
import yaml

from perf.errors import InputError
from perf.estimate.answer import answer
from perf.estimate.question import ask
from perf.workload import configs
from perf.workload.implementations import IMPLEMENTATIONS

MODEL = "Qwen/Qwen2.5-7B"
AXOLOTL = {"base_model": MODEL, "adapter": "lora", "peft_use_dora": True, "lora_r": 16, "lora_dropout": 0.05}
FACTORY = {"model_name_or_path": MODEL, "finetuning_type": "lora", "use_dora": True, "cutoff_len": 1024}
TRL = {"model_name_or_path": MODEL, "use_peft": True, "use_dora": True, "dtype": "bfloat16"}
SWIFT = {"model": MODEL, "train_type": "lora", "use_dora": True, "lora_rank": 16.0, "max_length": 1024}


def question(document, name="job.yaml", **flags):
    text = json.dumps(document) if name.endswith("json") else yaml.safe_dump(document)
    reading = configs.apply([configs.parse(name, text.encode())], {"gpu": "RTX 4090"} | flags, for_plan=True)
    return ask(reading.flags, tool=reading.tool)


def test_a_config_describes_whole_steps():
    assert question(AXOLOTL).job.workload.optimizer == "adamw"
    assert question(TRL | {"optim": "paged_adamw_8bit"}).job.workload.optimizer == "adamw_8bit"


def test_a_full_fine_tune_is_planned_as_one():
    found = answer(question(FACTORY | {"finetuning_type": "full", "per_device_train_batch_size": 1}))
    assert found.own.implementation == "full" and found.own.peak_mib / 1024 == pytest.approx(116, abs=1)


def test_a_plain_lora_is_told_what_fusing_lora_saves():
    found = answer(question(AXOLOTL | {"peft_use_dora": False}))
    assert found.own.implementation == "fused_lora_auto"
    assert {IMPLEMENTATIONS[row.implementation].method for row in found.rows} == {"lora"}
    assert found.summary[0].startswith("With plain LoRA") and 'recompute="auto") saves' in found.summary[-1]


def test_each_implementation_has_its_own_verdict():
    job = {"base_model": "Qwen/Qwen2.5-1.5B", "lora_target_linear": True, "sequence_len": 1024}
    verdict = answer(question(AXOLOTL | job | {"micro_batch_size": 4})).verdict
    assert "fits with fused DoRA that recomputes as needed, but not with PEFT's DoRA" in verdict


@pytest.mark.parametrize(
    "document",
    [AXOLOTL | {"rl": "dpo"}, FACTORY | {"stage": "dpo"}, TRL | {"beta": 0.1}, SWIFT | {"rlhf_type": "dpo"}],
)
def test_dpo_is_planned_as_dpo(document):
    assert question(document).job.objective == "dpo"


@pytest.mark.parametrize(
    ("keys", "fuses"),
    [
        ({"deepspeed": "configs/zero3_bf16.json"}, False),
        ({"fsdp": ["full_shard"]}, False),
        ({"deepspeed": "configs/zero2.json"}, True),
    ],
)
def test_sharding_decides_whether_anything_fuses(keys, fuses):
    assert question(AXOLOTL | keys).job.can_fuse is fuses


def test_trl_keeps_the_magnitude_in_fp32_and_by_default_the_base():
    four_bit = question(TRL | {"load_in_4bit": True}).job.workload
    assert (four_bit.adapter_precision, four_bit.upcast) == ("fp32", False)
    assert question({key: value for key, value in TRL.items() if key != "dtype"}).job.workload.upcast


def test_swifts_arguments_are_read_and_its_changes_are_in_its_words():
    asked = question(SWIFT | {"gradient_accumulation_steps": 4}, "args.json", gpu="RTX 3060")
    work = asked.job.workload
    assert (work.rank, work.seq_len, work.batch, work.grad_accum, work.dropout) == (16, 1024, 1, 4, 0.05)
    assert answer(asked).changes[1].lines == ["quant_method: bnb", "quant_bits: 4"]


@pytest.mark.parametrize("document", [AXOLOTL, FACTORY, TRL, TRL | {"dtype": "float32"}, SWIFT])
def test_a_config_with_the_lines_of_a_way_is_planned_as_that_way(document):
    found = answer(question(document, gpu="H200"))
    assert found.ways and found.changes
    for way in found.ways + found.changes:
        edited = document | (yaml.safe_load("\n".join(way.lines)) or {})
        assert answer(question(edited, gpu="H200")).own == way.row, way.lines


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (AXOLOTL | {"load_in_8bit": True}, "load_in_8bit.*no other quantized base is fused"),
        (FACTORY | {"quantization_bit": 8}, "quantization_bit"),
        (AXOLOTL | {"rl": "grpo"}, "rl: grpo"),
        (TRL | {"num_generations": 8, "beta": 0.04}, "num_generations"),
        (FACTORY | {"finetuning_type": "freeze"}, "finetuning_type: freeze"),
        (AXOLOTL | {"lora_modules_to_save": ["lm_head"]}, "lora_modules_to_save"),
        (TRL | {"lora_target_modules": ["q_proj", "lm_head"]}, "lm_head"),
        ({"base_model": MODEL, "lora": {"r": 64}, "training": {"batch_size": 4}}, "has no key.*give --model"),
        ({"base_model": MODEL, "lora_r": 64, "max_seq_len": 4096}, "has no key max_seq_len"),
    ],
)
def test_what_is_not_modelled_is_refused(document, cause):
    with pytest.raises(InputError, match=cause):
        question(document)


def test_a_shell_script_is_pointed_to_the_arguments_that_it_leaves():
    with pytest.raises(InputError, match=r"shell script.*args\.json"):
        configs.parse("train.sh", b"swift sft --model Qwen/Qwen3-8B --train_type lora")
