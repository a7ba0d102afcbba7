"""What each tool does with a config, as its source has it, and the lines that advice gives in its words."""

import pytest
import yaml

from perf.errors import InputError
from perf.workload import configs
from perf.workload.configs.lines import change_without_logits, config_lines

MODEL = "Qwen/Qwen3-8B"
AXOLOTL = {"base_model": MODEL, "adapter": "lora"}
FACTORY = {"model_name_or_path": MODEL, "finetuning_type": "lora", "bf16": True}
TRL = {"model_name_or_path": MODEL, "use_peft": True}
SWIFT = {"model": MODEL, "tuner_type": "lora"}
TORCHTUNE = {"model": {"_component_": "torchtune.models.llama3_2.lora_llama3_2_1b"}}
FULL_AXOLOTL, FULL_FACTORY = {"base_model": MODEL}, FACTORY | {"finetuning_type": "full"}
FULL_TORCHTUNE = {"model": {"_component_": "torchtune.models.llama3_2.llama3_2_1b"}, "dtype": "bf16"}
CUT = {"plugins": ["axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin"]}
LIGER = {"plugins": ["axolotl.integrations.liger.LigerPlugin"], "liger_fused_linear_cross_entropy": True}


def read(document, for_plan=True, **flags):
    return configs.apply([configs.parse("job.yaml", yaml.safe_dump(document).encode())], flags, for_plan)


def tune_loss(name):
    return TORCHTUNE | {"loss": {"_component_": f"torchtune.modules.loss.{name}"}}


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        (AXOLOTL | CUT, {"loss": "fused", "liger": None}),
        (AXOLOTL | CUT | {"cut_cross_entropy": False}, {"loss": None}),
        (AXOLOTL | {"cut_cross_entropy": True}, {"loss": None}),
        (AXOLOTL | CUT | {"rl": "dpo"}, {"loss": None, "objective": "dpo"}),
        (AXOLOTL | {"chunked_cross_entropy": True}, {"loss": None}),
        (AXOLOTL | LIGER, {"loss": "fused", "liger": None}),
        (AXOLOTL | LIGER | {"liger_rms_norm": True}, {"loss": "fused", "liger": True}),
        (TRL | {"use_liger_kernel": True}, {"loss": "fused", "liger": True}),
        (SWIFT | {"use_liger_kernel": True}, {"loss": "fused", "liger": True}),
        (FACTORY | {"enable_liger_kernel": True}, {"loss": "fused", "liger": True}),
        (FACTORY | {"enable_liger_kernel": True, "stage": "dpo"}, {"loss": None, "liger": None}),
        (tune_loss("LinearCrossEntropyLoss"), {"loss": "chunked"}),
        (tune_loss("LigerLinearCrossEntropyLoss"), {"loss": "fused"}),
        (tune_loss("CEWithChunkedOutputLoss"), {"loss": "plain"}),
        (AXOLOTL | {"adapter": "qlora", "load_in_4bit": True}, {"quantization": "nf4", "upcast": False}),
        (SWIFT | {"quant_bits": 4}, {"quantization": "nf4", "upcast": False}),
        (TRL | {"load_in_4bit": True}, {"upcast": True, "adapter_precision": "base"}),
        (TRL | {"load_in_4bit": True, "fp16": True}, {"adapter_precision": None}),
        (TRL | {"dtype": "auto"}, {"upcast": False}),
        (TRL | {"model_init_kwargs": {"dtype": "bfloat16"}}, {"upcast": False}),
        (TRL | {"dtype": "bfloat16", "bf16": False}, {"precision": "bf16", "autocast": False}),
        (FACTORY | {"bf16": False}, {"autocast": False}),
        (FACTORY | {"flash_attn": True}, {"model": MODEL}),
        (
            SWIFT | {"per_device_train_batch_size": 2, "global_world_size": 4},
            {"grad_accum": 2, "num_gpus": 4},
        ),
        (FULL_AXOLOTL, {"method": "full", "optimizer": "adamw_bf16", "dropout": None}),
        (FULL_AXOLOTL | {"deepspeed": "zero2.json"}, {"optimizer": None}),
        (FULL_AXOLOTL | {"optimizer": "adamw_bnb_8bit"}, {"optimizer": "adamw_8bit"}),
        (FULL_FACTORY, {"optimizer": None}),
        (FULL_FACTORY | {"pure_bf16": True}, {"optimizer": "adamw_bf16"}),
        (FULL_TORCHTUNE, {"optimizer": "adamw_bf16"}),
        (FULL_TORCHTUNE | {"dtype": "fp32"}, {"optimizer": None}),
        (AXOLOTL, {"method": "lora", "optimizer": None}),
        (TRL | {"use_dora": True}, {"method": "dora"}),
    ],
)
def test_a_config_is_the_job_that_its_tool_runs(document, expected):
    flags = read(document).flags
    assert {name: flags.get(name) for name in expected} == expected


def test_a_benchmark_gets_the_method_unless_it_is_full_training():
    assert read(AXOLOTL, for_plan=False).flags["method"] == "lora"
    full = read(FULL_AXOLOTL, for_plan=False)
    assert not full.flags.keys() & {"method", "optimizer"} and "full training" in full.in_brief()


def test_a_flag_replaces_what_follows_from_the_setting_that_it_overrides():
    assert "optimizer" not in read(FULL_AXOLOTL, method="lora").flags
    assert "rank" not in read(TRL, method="full").flags
    assert "liger" not in read(TRL | {"use_liger_kernel": True}, loss="plain").flags
    assert "loss" not in read(TRL, liger=True).flags
    assert "fsdp2" not in read(TRL | {"fsdp": True}, zero=2).flags


@pytest.mark.parametrize(
    "document",
    [
        *(tool | {"packing": True} for tool in (TRL, SWIFT, FACTORY)),
        FACTORY | {"stage": "pt"},
        AXOLOTL | {"sample_packing": True},
        TORCHTUNE | {"dataset": {"packed": True}},
    ],
)
def test_packing_fills_every_sequence_whatever_the_examples_lengths(document):
    assert read(document, preset="sft").flags["lengths"] == "full"
    assert read(document, lengths="alpaca").flags["lengths"] == "full"
    with pytest.raises(InputError, match="budget as --tokens"):
        read(document, lengths="alpaca", examples=1000)


@pytest.mark.parametrize(
    ("document", "sharding"),
    [
        (TRL, {}),
        (TRL | {"fsdp": "full_shard"}, {"fsdp2": True}),
        (TRL | {"fsdp": True, "fsdp_config": {"fsdp_version": 2}}, {"fsdp2": True}),
        (TRL | {"fsdp": True, "fsdp_config": {"version": 1}}, {"zero": 3}),
        (TRL | {"fsdp_config": {"version": 2}}, {}),
        (AXOLOTL | {"fsdp_config": {"reshard_after_forward": True}}, {"fsdp2": True}),
        (AXOLOTL | {"fsdp": ["full_shard"]}, {"zero": 3}),
        (AXOLOTL | {"fsdp": ["full_shard"], "fsdp_version": 2}, {"fsdp2": True}),
        (AXOLOTL | {"deepspeed": "deepspeed_configs/zero1.json"}, {"zero": 1}),
        (AXOLOTL | {"tensor_parallel_size": 2}, {"tp": 2}),
        (FACTORY | {"deepspeed": "examples/deepspeed/ds_z2_config.json"}, {"zero": 2}),
        (SWIFT | {"deepspeed": {"zero_optimization": {"stage": 3}}}, {"zero": 3}),
        (SWIFT | {"fsdp": "fsdp2"}, {"fsdp2": True}),
        (TORCHTUNE, {"fsdp2": True}),
    ],
)
def test_sharding_is_planned_by_its_kind_and_is_no_flag_of_a_benchmark(document, sharding):
    flags = read(document, num_gpus=2).flags
    assert {name: flags[name] for name in flags.keys() & {"zero", "fsdp2", "tp"}} == sharding
    assert not read(document, for_plan=False).flags.keys() & sharding.keys()


def test_fsdp_may_turn_checkpointing_on():
    assert read(AXOLOTL | {"fsdp_config": {"activation_checkpointing": True}}).flags["checkpointing"]


@pytest.mark.parametrize(
    ("document", "cause", "remedy"),
    [
        (AXOLOTL | {"quantize_moe_experts": True}, "quantize_moe_experts", None),
        (AXOLOTL | {"activation_offloading": True}, "activation_offloading", None),
        (AXOLOTL | {"fsdp_config": {"offload_params": True}}, "offload_params", None),
        (AXOLOTL | {"tiled_mlp": True}, "tiled_mlp", None),
        (FACTORY | {"deepspeed": "ds_z3_offload_config.json"}, "DeepSpeed's offloading", None),
        (FACTORY | {"use_unsloth": True}, "use_unsloth", None),
        (TRL | {"attn_implementation": "eager"}, "every score", None),
        (FACTORY | {"deepspeed": "mine.json"}, "ZeRO stage. Give --zero", {"zero": 2}),
        (TRL | {"fsdp": "shard_grad_op"}, "full sharding.*Give --zero", {"zero": 2}),
        (TRL | {"max_length": None}, "Give --seq-len", {"seq_len": 512}),
        (FULL_FACTORY | {"optim": "adafactor"}, "Give --optimizer", {"optimizer": "adamw_8bit"}),
        (tune_loss("MyOwnLoss"), "Give --loss", {"loss": "plain"}),
    ],
)
def test_what_could_change_the_verdict_is_refused_until_a_flag_settles_it(document, cause, remedy):
    with pytest.raises(InputError, match=cause):
        read(document)
    assert read(document, for_plan=False).lines(configs.NOT_MODELLED)
    if remedy:
        assert read(document, **remedy).flags.items() >= remedy.items()


@pytest.mark.parametrize("document", [AXOLOTL, FACTORY, TRL, SWIFT])
def test_a_tools_lines_are_read_back_as_the_change(document):
    tool = read(document).tool
    for change in (change_without_logits(tool), {"upcast": False}, {"precision": "fp16"}):
        edited = document | (yaml.safe_load("\n".join(config_lines(tool, change))) or {})
        assert read(edited).flags.items() >= change.items()


def test_trl_is_told_its_dtype_and_nothing_deprecated():
    assert config_lines("TRL", {"upcast": False}) == ["dtype: bfloat16"]
    assert "dtype: float16" in config_lines("TRL", {"upcast": False, "precision": "fp16"})
    assert "liger" not in " ".join(config_lines("TRL", change_without_logits("TRL")))
