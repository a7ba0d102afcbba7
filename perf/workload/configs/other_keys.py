"""Keys that no setting stands for: those that change speed or memory, those that do not, and the rest."""

import re
from itertools import product
from typing import Any, NamedTuple

from perf.errors import InputError
from perf.workload.configs.file import Choice, ConfigFile, Omission, is_on


class Effect(NamedTuple):
    keys: str  # a pattern
    instead: str  # what is measured
    harmless: tuple[Any, ...] = ()  # values that change nothing, beside being off
    in_a_plan: str = "noted"  # what would need more memory than is counted is refused


NOT_NF4 = "only bitsandbytes' 4 bits are modelled, and no other quantized base is fused"
ADAMW = ("adamw_torch", "adamw_torch_fused", "torch.optim.AdamW")
EFFECTS = (
    Effect(r"load_in_8bit|gptq|fp8.*|qat\..*|quantizer\..*", NOT_NF4, in_a_plan="refused"),
    Effect(
        r"(sample_|neat_|dataset\.)?pack(ing|ed)|padding_free|batch_flattening|group_by_length",
        "every sequence is one text of the full length",
    ),
    Effect(
        r"(flash|flex|xformers|eager|sage|s2)_att(ention|n).*|attn_implementation|shift_attn",
        "attention is PyTorch's own",
        ("sdpa", "auto"),
    ),
    Effect(
        r".*(liger|unsloth|cross_entropy).*|plugins|tiled_mlp|(model_init_kwargs\.)?use_kernels|loss\._component_",
        "transformers' own layers run, with the loss that --loss names",
        ("torch.nn.CrossEntropyLoss",),
    ),
    Effect(r"(torch_)?compile(\.\w+)?", "nothing is compiled; --impl peft_compiled compiles PEFT's DoRA"),
    Effect(
        r"deepspeed.*|fsdp.*|.*_(parallel|shard|replicate)_(size|degree|dim)", "one device is measured", (1,)
    ),
    Effect(r".*offload(ing)?|lora_on_cpu", "everything stays on the device"),
    Effect(r"optim|optimizer(\._component_)?", "the step phase uses AdamW", ADAMW),
    Effect(r"use_(galore|apollo|badam|adam_mini|muon)", "the step phase uses AdamW"),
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
    Effect(r"(peft_)?layers_to_transform|exclude_modules", "every block is adapted alike"),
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
        |double_quantization|mixer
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
    # FSDP1 shards as ZeRO-3 does.
    fsdp_version = file.values.get("fsdp_version") or file.values.get("fsdp_config.fsdp_version")
    if re.search(r"(zero|z|stage)_?3", str(file.values.get("deepspeed"))):
        file.planned["zero"] = Choice(3, "deepspeed")
    elif is_on(file.values.get("fsdp")) and str(fsdp_version) != "2":
        file.planned["zero"] = Choice(3, "fsdp")
    strangers = []
    for key in [key for key, value in file.values.items() if key in file.unread and is_on(value)]:
        if effect := next((effect for effect in EFFECTS if re.fullmatch(effect.keys, key)), None):
            if not any(
                file.values[key] == value and file.values[key] is not True for value in effect.harmless
            ):
                file.leave_out(key, effect.instead, effect.in_a_plan)
        elif not NO_EFFECT.fullmatch(key):
            strangers.append(key)
    if strangers:
        file.not_modelled.append(Omission(", ".join(strangers), "these keys are not understood"))
