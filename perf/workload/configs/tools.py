"""Each tool's keys and defaults. docs/your-job.md names the versions that they are from."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

from perf import catalog
from perf.errors import InputError
from perf.workload.configs.file import Choice, ConfigFile, Omission, is_on
from perf.workload.configs.other_keys import NOT_NF4
from perf.workload.configs.sharding import OFFLOADED, has_fp32_weights, take_sharding
from perf.workload.models import folder_of
from perf.workload.settings import CHUNKED_LOSS, FUSED_LOSS, NF4, PLAIN_LOSS, SAME_AS_BASE
from perf.workload.shape import ALL_LINEAR

DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
WHOLE_LOGITS = "it computes whole logits, so it is taken for the plain loss, which needs more"
# By class: the nearest loss here, and how it differs. The last three came after torchtune 0.6.1.
TORCHTUNE_LOSSES = {
    "CrossEntropyLoss": (PLAIN_LOSS, ""),
    "CEWithChunkedOutputLoss": (PLAIN_LOSS, WHOLE_LOGITS),
    **dict.fromkeys(
        ("LinearCrossEntropyLoss", "ChunkedCrossEntropyLoss"),
        (CHUNKED_LOSS, "it recomputes no chunk, so it keeps up to 4 bytes a logit that are not counted"),
    ),
    "LigerLinearCrossEntropyLoss": (FUSED_LOSS, ""),
}


def _peft_targets(file: ConfigFile, key: str) -> None:
    if file.get(key):
        file.take_targets(key)
    else:
        file.assume("targets", "q_proj,v_proj", "PEFT's default for Llama, Qwen, Mistral and Gemma")


def _trainer_batches(file: ConfigFile) -> None:
    file.take("batch", "per_device_train_batch_size", default=8)
    file.take("grad_accum", "gradient_accumulation_steps", default=1)


def _trainer_optimizer(file: ConfigFile, key: str, loads_in_half: bool) -> None:
    file.take_optimizer(key)
    if loads_in_half and not has_fp32_weights(file):
        file.keep_no_fp32_weights(f"{file.tool} trains the weights in the dtype that it loads them in")


def _peft(file: ConfigFile) -> None:
    if (kind := file.word("peft_type", "lora")) != "lora":
        raise InputError(
            f"{file.name} describes an adapter of type {kind[:40]!r}, which is neither LoRA nor DoRA."
        )
    file.take_model("base_model_name_or_path")
    file.take("rank", "r", default=8)
    file.take("dropout", "lora_dropout", default=0.0)
    _peft_targets(file, "target_modules")
    if file.word("task_type", "causal_lm") != "causal_lm":
        file.leave_out("task_type", "a causal language model's loss is measured")
    file.take_method("use_dora")


def _axolotl(file: ConfigFile) -> None:
    file.take_model("base_model")
    file.take("rank", "lora_r")
    file.take("dropout", "lora_dropout", default=0.0)
    if file.is_on("lora_target_linear"):
        if file.get("lora_target_modules"):  # it may add the embeddings or the head
            file.take_targets("lora_target_modules")
        file.state("targets", ALL_LINEAR, "lora_target_linear")
    else:
        _peft_targets(file, "lora_target_modules")
    file.take("seq_len", "sequence_len", default=512)
    file.take("batch", "micro_batch_size", default=1)
    file.take("grad_accum", "gradient_accumulation_steps", default=1)
    file.take_packing("sample_packing")
    file.take("checkpointing", "gradient_checkpointing", default=False)
    if re.search("offload|unsloth", file.word("gradient_checkpointing")):
        file.state("checkpointing", True, "gradient_checkpointing")
        file.leave_out("gradient_checkpointing", OFFLOADED, "refused")

    # bf16 is auto by default, which is what the typical preset does too.
    automatic = file.word("bf16", "auto") == "auto"
    bf16 = ("bfloat16",) if automatic else ("bfloat16", "bf16")
    file.take_precision(bf16=bf16, fp16=("fp16", "float16"), fp32=("float32",))
    if not automatic and "precision" not in file.stated:
        file.state("precision", "fp32", "bf16")
    if file.get("peft_autocast_adapter_dtype") is False:
        file.state("adapter_precision", SAME_AS_BASE, "peft_autocast_adapter_dtype")

    adapter = file.require_method("adapter", "", "", "lora", "qlora")
    if adapter == "qlora":
        file.get("load_in_4bit")
        kind, double = (f"bnb_config_kwargs.bnb_4bit_{key}" for key in ("quant_type", "use_double_quant"))
        file.take_four_bits("adapter", kind, double, double_by_default=True)
    elif file.is_on("load_in_4bit"):
        file.leave_out("load_in_4bit", "axolotl quantizes only with adapter: qlora")
    if any(file.get(f"lora_{part}_kernel") is not False for part in ("mlp", "qkv", "o")):
        why = "the baselines here are PEFT's own LoRA and DoRA"
        file.not_modelled.append(Omission("axolotl's LoRA kernels", why))
    if file.is_on("rl"):
        file.take_objective("rl", file.word("rl"))
    _axolotl_kernels(file)
    file.assume("upcast", False, "axolotl casts norms and embeddings back to the model's dtype")
    file.take_method("peft_use_dora", has_adapter=adapter in ("lora", "qlora"))
    take_sharding(file)
    _trainer_optimizer(file, "optimizer", loads_in_half=True)


def _axolotl_kernels(file: ConfigFile) -> None:
    """A plug-in's keys do nothing unless it is listed."""
    plugins = {path.rpartition(".")[2] for path in _texts(file.get("plugins"))}
    if others := plugins - {"CutCrossEntropyPlugin", "LigerPlugin"}:
        file.not_modelled.append(Omission(", ".join(sorted(others)), "these plug-ins are not understood"))
    if file.is_on("chunked_cross_entropy"):
        file.leave_out("chunked_cross_entropy", WHOLE_LOGITS)
    if "objective" in file.planned:  # it has a loss of its own
        return
    if "CutCrossEntropyPlugin" in plugins and is_on(file.get("cut_cross_entropy", True)):
        file.state("loss", FUSED_LOSS, "the Cut Cross Entropy plug-in")
    if "LigerPlugin" in plugins and file.is_on("liger_fused_linear_cross_entropy"):
        file.state("loss", FUSED_LOSS, "liger_fused_linear_cross_entropy")
    if "LigerPlugin" in plugins and "loss" in file.stated and file.is_on("liger_rms_norm"):
        file.get("liger_rope")
        file.state("liger", True, "liger_rms_norm")


def _llama_factory(file: ConfigFile) -> None:
    file.take_model("model_name_or_path")
    file.take("rank", "lora_rank", default=8)
    file.take("dropout", "lora_dropout", default=0.0)
    if file.get("lora_target"):
        file.take_targets("lora_target")
    else:
        file.assume("targets", ALL_LINEAR)
    file.take("seq_len", "cutoff_len", default=2048)
    _trainer_batches(file)
    file.get("gradient_checkpointing")  # it turns checkpointing on by itself, whatever the Trainer is told
    if key := file.first("disable_gradient_checkpointing"):
        file.state("checkpointing", not file.is_on(key), key)
    else:
        file.assume("checkpointing", True)
    file.take_precision(bf16=("bf16", "pure_bf16"), fp16=("fp16",))
    if file.is_on("pure_bf16"):
        file.state("adapter_precision", SAME_AS_BASE, "pure_bf16")
    elif "precision" not in file.stated:
        file.assume("autocast", False, "neither bf16 nor fp16 is on")

    by_bitsandbytes = file.word("quantization_method", "bnb") in ("bnb", "bitsandbytes")
    if file.word("quantization_bit") == "4" and by_bitsandbytes:
        file.take_four_bits(
            "quantization_bit", "quantization_type", "double_quantization", double_by_default=True
        )
    elif file.is_on("quantization_bit"):
        file.leave_out("quantization_bit", NOT_NF4, "refused")
    if file.word("stage", "sft") not in ("sft", "pt"):
        file.take_objective("stage", file.word("stage"))
    packs_by_default = file.word("stage") == "pt" and file.get("packing") is None
    file.take_packing("stage" if packs_by_default else "packing", "neat_packing")
    file.take_liger("enable_liger_kernel")
    file.assume("upcast", False)
    file.take_method("use_dora", file.require_method("finetuning_type", "lora", "lora", "full") == "lora")
    take_sharding(file)
    _trainer_optimizer(file, "optim", loads_in_half=file.is_on("pure_bf16"))
    for key in filter(file.is_on, ("use_adam_mini", "use_muon")):
        file.leave_out_optimizer(key)


def _trl(file: ConfigFile) -> None:
    file.take_model("model_name_or_path")
    file.take("rank", "lora_r", default=16)
    file.take("dropout", "lora_dropout", default=0.05)
    _peft_targets(file, "lora_target_modules")
    file.take("seq_len", "max_length", "max_seq_length", default=1024)
    _trainer_batches(file)
    file.take("checkpointing", "activation_checkpointing", "gradient_checkpointing", default=True)
    if file.has("max_length") and file.get("max_length") is None:
        file.leave_out("max_length", "without one, no example is cut", "refused", "seq_len")
    file.take_packing("packing")
    file.take_method("use_dora", has_adapter=file.is_on("use_peft"))

    dtype_key = file.first("model_init_kwargs.dtype", "dtype", "torch_dtype")
    stored = DTYPES.get(file.word(dtype_key)) if dtype_key else "fp32"  # auto is taken for half precision
    file.take_precision(bf16=("bf16",), fp16=("fp16",))
    if "precision" not in file.stated and file.get("bf16") is None:
        file.assume("precision", "bf16")
    elif "precision" not in file.stated:  # it computes as it is stored
        file.state("precision", stored or "bf16", "bf16 and dtype")
        file.state("autocast", False, "bf16")
    if dtype_key:
        file.state("upcast", stored == "fp32", dtype_key)
    else:
        file.assume("upcast", True, "TRL loads a model in fp32")

    if file.is_on("load_in_4bit"):
        file.take_four_bits(
            "load_in_4bit", "bnb_4bit_quant_type", "use_bnb_nested_quant", double_by_default=False
        )
        # DoRA's magnitude stays in fp32, and that decides what its step needs.
        if file.method.value == "lora" and "autocast" not in file.stated and not file.is_on("fp16"):
            file.assume("adapter_precision", SAME_AS_BASE, "TRL casts a 4-bit base's adapters to bf16")
    if key := file.first("num_generations", "max_completion_length", "desirable_weight", "cpo_alpha"):
        file.take_objective(key, "another")
    elif key := file.first("beta", "max_prompt_length"):
        file.take_objective(key, "dpo")
    elif re.search("sigmoid|hinge|ipo", file.word("loss_type")):
        file.take_objective("loss_type", "dpo")
    else:
        file.assume("loss", CHUNKED_LOSS, "TRL never holds whole logits")
    if "objective" in file.planned:
        why = "it holds no whole logits, but is planned for as if it did"
        file.not_modelled.append(Omission("TRL's loss for pairs", why))
    # With Liger's layers TRL keeps its own loss, which holds no whole logits either.
    file.take_liger("use_liger_kernel")
    take_sharding(file)
    _trainer_optimizer(file, "optim", loads_in_half=stored != "fp32")


def _swift(file: ConfigFile) -> None:
    file.take_model("model")
    file.take("rank", "lora_rank", default=8)
    file.take("dropout", "lora_dropout", default=0.05)
    if file.get("target_modules"):
        file.take_targets("target_modules")
    file.take("seq_len", "max_length")
    file.take("batch", "per_device_train_batch_size", default=1)
    counts = [file.word(key) for key in ("per_device_train_batch_size", "global_world_size")]
    at_once = math.prod(int(count) for count in counts if count.isdecimal()) or 1
    file.take("grad_accum", "gradient_accumulation_steps", default=math.ceil(16 / at_once))
    file.take_packing("packing")
    file.take("checkpointing", "gradient_checkpointing", default=True)
    if stored := DTYPES.get(file.word("torch_dtype").removeprefix("torch.")):
        file.state("precision", stored, "torch_dtype")
    if file.word("quant_bits") == "4" and file.word("quant_method", "bnb") == "bnb":
        file.take_four_bits("quant_bits", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant", True)
    elif file.is_on("quant_bits"):
        file.leave_out("quant_bits", NOT_NF4, "refused")
    if file.word("lora_dtype") == "bfloat16":  # it casts fp16 back to fp32
        file.state("adapter_precision", SAME_AS_BASE, "lora_dtype")
    file.assume("upcast", False)
    if file.is_on("rlhf_type"):
        file.take_objective("rlhf_type", file.word("rlhf_type"))
    file.take_liger("use_liger_kernel")
    key = file.first("tuner_type", "train_type") or "train_type"
    file.take_method("use_dora", file.require_method(key, "lora", "lora", "full") == "lora")
    take_sharding(file)
    _trainer_optimizer(file, "optim", loads_in_half=True)


def _torchtune(file: ConfigFile) -> None:
    # The component is a function that torchtune would import and call. Here it is only a name.
    builder = str(file.get("model._component_")).rpartition(".")[2]
    method, _, architecture = builder.partition("_")
    has_adapter = method in ("lora", "qlora")
    folder = folder_of(str(file.get("checkpointer.checkpoint_dir")))
    known = catalog.resembling(architecture if has_adapter else builder)
    if known and not (folder and (folder / "config.json").exists()):
        file.state("model", known, "model._component_")
    else:
        file.take_model("checkpointer.checkpoint_dir")

    file.take("rank", "model.lora_rank", default=8)
    file.take("dropout", "model.lora_dropout", default=0.0)
    attention = file.get("model.lora_attn_modules", [])
    names = [{"output_proj": "o_proj"}.get(name, name) for name in _texts(attention)]
    if file.is_on("model.apply_lora_to_mlp"):
        names += ["gate_proj", "up_proj", "down_proj"]
    if names:
        file.state("targets", ",".join(sorted(names)), "model.lora_attn_modules and apply_lora_to_mlp")
    file.take("seq_len", "tokenizer.max_seq_len", "dataset.max_seq_len")
    file.take("batch", "batch_size")
    file.take("grad_accum", "gradient_accumulation_steps")
    file.take("checkpointing", "enable_activation_checkpointing", default=False)
    file.take("precision", "dtype")
    file.take_packing("dataset.packed")
    file.assume("adapter_precision", SAME_AS_BASE, "torchtune keeps adapters in the base's dtype")
    file.assume("upcast", False)
    if file.has("loss._component_"):
        _torchtune_loss(file, "loss._component_")
    if method == "qlora" or file.is_on("model.quantize_base"):
        file.state("quantization", NF4, "model._component_" if method == "qlora" else "model.quantize_base")
    file.not_modelled.append(
        Omission(
            "torchtune's own layers",
            "transformers' model, PEFT's adapters and bitsandbytes' NF4 are measured",
        )
    )
    file.take_method("model.use_dora", has_adapter)
    file.take_optimizer("optimizer._component_")
    file.keep_no_fp32_weights("torchtune trains the weights in its dtype")
    take_sharding(file)
    why = "torchtune's distributed recipes"
    file.planned["fsdp2"] = Choice(True, why, lambda flags: flags.get("num_gpus", 1) > flags.get("tp", 1))


def _torchtune_loss(file: ConfigFile, key: str) -> None:
    name = str(file.get(key)).rpartition(".")[2]
    if re.search("DPO|GRPO|PPO|RSO", name):
        file.take_objective(key, "dpo" if "DPO" in name else "another")
    elif name in TORCHTUNE_LOSSES:
        loss, difference = TORCHTUNE_LOSSES[name]
        file.state("loss", loss, key)
        if difference:
            file.leave_out(key, difference)
    else:
        file.leave_out(key, "what this loss keeps is not known", "refused", "loss")


def _texts(value: object) -> list[str]:
    return [entry for entry in (value if isinstance(value, list) else [value]) if isinstance(entry, str)]


class Tool(NamedTuple):
    title: str
    wrote: Callable[[ConfigFile], bool]
    read: Callable[[ConfigFile], None]


LLAMA_FACTORYS_KEYS = ("stage", "cutoff_len", "template", "lora_rank", "lora_target", "quantization_bit")
TRLS_KEYS = ("dataset_name", "datasets", "dataset_mixer", "max_length", "lora_r", "load_in_4bit")
# The first that recognises a file reads it.
TOOLS = (
    Tool("PEFT", lambda f: f.has("peft_type") or (f.has("r") and f.has("target_modules")), _peft),
    Tool("torchtune", lambda f: f.has("model._component_"), _torchtune),
    Tool("ms-swift", lambda f: f.has("model") and f.has("train_type", "tuner_type"), _swift),
    Tool("axolotl", lambda f: f.has("base_model"), _axolotl),
    Tool(
        "LLaMA-Factory",
        lambda f: f.has("finetuning_type") or (f.has("model_name_or_path") and f.has(*LLAMA_FACTORYS_KEYS)),
        _llama_factory,
    ),
    Tool("TRL", lambda f: f.has("use_peft") or (f.has("model_name_or_path") and f.has(*TRLS_KEYS)), _trl),
)
