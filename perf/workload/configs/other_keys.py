"""Keys that no setting stands for: those that change speed or memory, those that do not, and the rest."""

import re
from itertools import product
from typing import Any, NamedTuple

from perf.errors import InputError
from perf.workload.configs.file import ConfigFile, Omission, is_on
from perf.workload.configs.sharding import OFFLOADED, ONE_DEVICE


class Effect(NamedTuple):
    keys: str  # a pattern
    instead: str  # what is measured
    harmless: tuple[Any, ...] = ()  # values that change nothing, beside being off
    in_a_plan: str = "noted"  # what could change whether the job fits is refused
    only: str = ".*"  # a pattern of the values that it is about

    def is_about(self, key: str, value: Any) -> bool:
        return bool(re.fullmatch(self.keys, key) and re.match(self.only, str(value).lower()))


NOT_NF4 = "only bitsandbytes' 4-bit linear layers are modelled, and no other quantized base is fused"
LESS_MEMORY = "it saves memory that is counted here, so leave it out to plan for the job without it"
EVERY_SCORE = "eager attention keeps every score, which is not counted"
# The first that matches a key decides.
EFFECTS = (
    Effect(
        r"load_in_8bit|gptq|fp8.*|qat\..*|quantizer\..*|quantize_moe_experts|model_quantization_config"
        r"|use_onebitllms",
        NOT_NF4,
        in_a_plan="refused",
    ),
    Effect(
        r"padding_free|batch_flattening|group_by_length|pad_to_(sequence_len|multiple_of)",
        "each micro-batch is padded to its longest example",
        ("auto",),
    ),
    Effect(r"eager_attention", EVERY_SCORE, in_a_plan="refused"),
    Effect(r"(\w+\.)?attn_impl\w*|flash_attn", EVERY_SCORE, in_a_plan="refused", only="eager|disabled"),
    Effect(
        r"(flash|flex|xformers|sage|s2)_att(ention|n).*|(\w+\.)?attn_impl\w*|shift_attn|sdp_attention",
        "attention is PyTorch's own",
        ("sdpa", "auto"),
    ),
    Effect(
        r"use_unsloth(_gc)?|tiled_mlp|optimizer_in_bwd|use_(galore|apollo|badam|kt)",
        LESS_MEMORY,
        in_a_plan="refused",
    ),
    Effect(r"tuner_backend", LESS_MEMORY, ("peft",), "refused"),
    Effect(
        r"selective_checkpointing.*|ac_mode",
        "either every block is recomputed or none",
        ("full",),
        "refused",
    ),
    Effect(
        r".*(liger|unsloth|cross_entropy).*|(model_init_kwargs\.)?use_kernels",
        "the layers and the loss are those that --liger and --loss name",
    ),
    Effect(r"(torch_)?compile(\.\w+)?", "nothing is compiled; --impl peft_compiled compiles PEFT's DoRA"),
    Effect(r".*offload(ing)?", OFFLOADED, in_a_plan="refused"),
    Effect(r"dp_replicate_size", "only FSDP's full sharding is modelled", (1,), "refused"),
    Effect(r"fsdp.*|.*_(parallel|shard)_(size|degree|dim)", ONE_DEVICE, (1,)),
    Effect(
        r"(lora_)?modules_to_save|additional_target|unfrozen_parameters|(lora_)?target_parameters"
        r"|(peft_)?trainable_token_indices.*|(lora_)?bias|model\.apply_lora_to_output",
        "only the adapters of the blocks' linear layers are trained",
        in_a_plan="refused",
    ),
    Effect(
        r"(lora_)?rank_pattern.*|(peft_)?layer_replication",
        "every block is adapted alike",
        in_a_plan="refused",
    ),
    Effect(r"(peft_)?layers_to_transform|exclude_modules|target_regex", "every block is adapted alike"),
    Effect(r"tf32|upcast_\w+", "PyTorch's and transformers' default dtypes are used", ("auto",)),
    Effect(r"torch_empty_cache_steps|gc_(collect_)?steps", "no memory is freed between steps"),
    Effect(r"alora_invocation_tokens|use_qalora", "the adapter is plain LoRA or DoRA"),
    Effect(r"teacher_model\._component_|ref_model", "there is no second model", in_a_plan="refused"),
    Effect(r"auto_find_batch_size|batch_size", "the batch is as it is listed here"),
)
# About data, the schedule, saving, logging or initial values: a step costs the same whatever they say.
NO_EFFECT = re.compile(
    r"""(.*[._])?(
        datasets?|data|dataloader|template|tokenizer|tokens?|prompt|inputs|shuffle|streaming|samples|preprocessing
        |collate|seed|epochs?|steps|learning|lr|warmup|decay|adam|norm|alpha|rslora|init|pissa|loftq|neftune
        |eval|evals|evaluation|val|save|saves|checkpoint|checkpointer|resume|output|overwrite|cache|hub|push
        |log|logging|logger|wandb|mlflow|comet|swanlab|tensorboard|report|run|plot|profiler|watchdog|metric|stopping
        |ddp|rank|revision|remote|type|version|mapping|strict|debug|device|columns|optimizer|reentrant|only
        |(do|to)_(train|sequence)|inference_mode|fan_in|megatron_core|qalora_group|layers_pattern|low_cpu|bnb
        |double_quantization|mixer|packing
    )([._].*)?""",
    re.VERBOSE,
)

# What a home-made script calls these settings.
OTHER_NAMES = {
    "rank": r"(lora_)?(r|rank)",
    "seq_len": r"(max_)?seq(uence)?_?len(gth)?|max_len(gth)?",
    "batch": r"(per_device_)?(train_|micro_)?batch(_size)?",
    "grad_accum": r"grad(ient)?_accum\w*",
}
NAME_THE_FLAGS = (
    "Without a config, give --model, --rank, --dropout, --targets, --seq-len, --batch and --grad-accum."
)


def note_other_keys(file: ConfigFile) -> None:
    for setting, key in product(sorted(OTHER_NAMES.keys() - file.stated.keys()), sorted(file.unread)):
        if re.fullmatch(OTHER_NAMES[setting], key.rpartition(".")[2]) and is_on(file.values[key]):
            raise InputError(
                f"{file.name} looks like a config of {file.tool}, which has no key {key}. {NAME_THE_FLAGS}"
            )
    strangers = []
    for key in [key for key, value in file.values.items() if key in file.unread and is_on(value)]:
        if effect := next((effect for effect in EFFECTS if effect.is_about(key, file.values[key])), None):
            if not any(
                file.values[key] == value and file.values[key] is not True for value in effect.harmless
            ):
                file.leave_out(key, effect.instead, effect.in_a_plan)
        elif not NO_EFFECT.fullmatch(key):
            strangers.append(key)
    if strangers:
        file.not_modelled.append(Omission(", ".join(strangers), "these keys are not understood"))
