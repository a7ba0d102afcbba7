"""What a column's header, or a name in a log, stands for, and in which unit."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from functools import lru_cache
from typing import NamedTuple

from perf.errors import InputError, close_names
from perf.importers.parsed import TAG_PREFIX
from perf.store.schema import SCHEMA
from perf.workload.settings import IMPLIED

TIME, MEMORY, TOKENS, TFLOPS = "time_ms", "peak_mib", "tokens_per_s_per_gpu", "reported_tflops_per_gpu"
FIGURES = (TIME, TOKENS, TFLOPS, "samples_per_s")
# What `completion` turns into the schema's columns. An unscoped rate may be one GPU's or the whole job's.
JOB_TOKENS, UNSCOPED_TOKENS, JOB_TFLOPS = "total_tokens_per_s", "unscoped_tokens_per_s", "total_tflops"
GPU_SAMPLES = "samples_per_s_per_gpu"
ANY_FIGURE = (*FIGURES, JOB_TOKENS, UNSCOPED_TOKENS, JOB_TFLOPS, GPU_SAMPLES)
TOKEN_RATES = (TOKENS, JOB_TOKENS, UNSCOPED_TOKENS)
METHOD, USES_DORA, IN_FOUR_BITS = "method", "use_dora", "load_in_4bit"
# What only a series of steps has. Its values tell whether a time or a count of tokens is cumulative.
STEP, ITERATION, EPOCH, TOKEN_COUNT = "step", "iteration", "epoch", "tokens"
CLOCK, INTERVAL, SOME_TIME = "clock", "interval", "some_time"
OF_STEPS = (STEP, ITERATION, EPOCH, TOKEN_COUNT, CLOCK, INTERVAL, SOME_TIME)
TIMESTAMPS = "its timestamps"  # the name that a log's dates and times of day go by
# The doubts of the less direct ways to a step's time. A rate of steps is often an average since the start.
BY_CLOCK, BY_RATE, BY_TIMESTAMPS = 6, 7, 8

STEPS_A_SECOND = "steps/s"
IN_MS = {"us": 1e-3, "ms": 1.0, "s": 1e3, "min": 6e4, "h": 3.6e6}
# GB and MB are read as GiB and MiB, which is what nearly every training script prints under those names.
IN_MIB = {"bytes": 2.0**-20, "KiB": 2.0**-10, "MiB": 1.0, "GiB": 1024.0, "MB": 1.0, "GB": 1024.0}
IN_MIB["10⁹ bytes"] = 1e9 / 2**20
FACTORS = IN_MS | IN_MIB | {"k": 1e3, "M": 1e6, "Ki": 1024.0}  # a length of 4k is 4096 tokens


class Meaning(NamedTuple):
    column: str
    unit: str | None = None
    doubt: int = 0  # of several names for a column, the least doubtful counts. 0 for an exact name


SET_BY_THE_STORE: tuple[str, ...] = ("schema_version", "source", "shipped", "stored_at", "import_id")
SET_BY_THE_STORE += ("workload_id", "tags", "content_id", "replaces", "step_checksums", "corrections")
SET_BY_THE_STORE += ("lengths", "padding")  # in other people's files these mean something else
COLUMNS = tuple(name for name in SCHEMA.names if name not in SET_BY_THE_STORE)
OTHER_EXACT_NAMES = {
    "model": ("model_size", "model_name"),
    "gpu": ("gpu_type", "gpu_name"),
    "precision": ("dtype", "params_dtype"),
    "num_gpus": ("world_size", "ngpus", "n_gpus", "gpus"),
    "seq_len": ("seq_length", "sequence_length", "seqlen"),
    "batch": ("micro_batch_size", "micro_batch"),
    "global_batch": ("global_batch_size",),
    "grad_accum": ("gradient_accumulation_steps",),
    "rank": ("lora_r", "lora_rank"),
    "checkpointing": ("checkpoint_activations", "gradient_checkpointing"),
    "status": ("state",),
    "created_at": ("created", "date"),
    TIME: ("mean_ms", "step_time_ms", "iteration_time_ms"),
    TFLOPS: ("throughput/tflops", "tflops", "tflops_per_gpu"),
    TOKENS: ("tokens_per_sec_per_gpu", "throughput/tokens_per_gpu_per_sec"),
    "samples_per_s": ("throughput/samples_per_sec", "samples_per_second"),
}
EXACT = {
    name: Meaning(column, {TIME: "ms", MEMORY: "MiB"}.get(column))
    for column in COLUMNS
    for name in (column, *OTHER_EXACT_NAMES.get(column, ()))
}
# In other people's configs these mean something else: `rank` is the process's, `layers` the model's depth.
ONLY_WHEN_MAPPED: tuple[str, ...] = (
    "rank",
    "layers",
    "shape",
    "command",
    "backend",
    "optimizer",
    "dropout",
    "n",
)
ONLY_WHEN_MAPPED += tuple(column for column in IMPLIED if column in COLUMNS)
BESIDE_A_METHOD = {"rank": "rank", "r": "rank", "dropout": "dropout", "quantization": "quantization"}
# The left sides that --map takes beside the columns' names.
TARGETS = {
    **{f"time_{unit}": Meaning(TIME, unit) for unit in IN_MS},
    **{f"peak_{unit.lower()}": Meaning(MEMORY, unit) for unit in ("bytes", "MiB", "GiB")},
    **{f"{kind}_{unit}": Meaning(kind, unit) for kind in (CLOCK, INTERVAL) for unit in ("s", "ms")},
    **{name: Meaning(name) for name in (JOB_TOKENS, JOB_TFLOPS, GPU_SAMPLES, METHOD, STEP)},
    "steps_per_s": Meaning(TIME, STEPS_A_SECOND),
}

# Names whose unit or scope only the tool's source tells.
BY_TOOL = {
    "iteration_time": Meaning(TIME, "s", 1),  # Megatron-LM and Megatron-Bridge, spelt with a hyphen
    "throughput/tokens_per_sec": Meaning(JOB_TOKENS, None, 1),  # Megatron-Bridge and Composer
    "memory/mem_max_allocated_gigabytes": Meaning(MEMORY, "10⁹ bytes", 1),  # Megatron-Bridge
    "time_metrics/end_to_end(s)": Meaning(TIME, "s", 1),  # torchtitan
    "throughput(tps)": Meaning(TOKENS, None, 1),
    "peak_memory_alloc": Meaning(MEMORY, "GiB", 1),  # torchtune
    "peak_memory_active": Meaning(MEMORY, "GiB", 2),
    "peak_memory_reserved": Meaning(MEMORY, "GiB", 6),
    "vram_allocated": Meaning(MEMORY, "GiB", 1),  # LLaMA-Factory
    "train_speed(s/it)": Meaning(TIME, "s", BY_RATE),  # ms-swift's mean since the start
    "train_runtime": Meaning(CLOCK, "s", BY_CLOCK - 1),  # transformers
    "train_batch_size": None,  # one GPU's to transformers, and the whole job's to DeepSpeed
    "_runtime": Meaning(CLOCK, "s", BY_CLOCK),  # W&B
    "_step": Meaning(STEP, None, 9),
    "tokens/train_per_sec_per_gpu": Meaning(TOKENS, None, 3),  # axolotl
    "its_timestamps": Meaning(CLOCK, "s", BY_TIMESTAMPS),
}
# Names that mean different things in different tools, each with a pattern of names that give the tool away.
BY_COMPANY = (
    ("throughput/tflops", "throughput/(tflops/)?device.*", Meaning(JOB_TFLOPS, None, 1)),  # Megatron-Bridge
    ("throughput", "current_steps|total_tokens", Meaning(JOB_TOKENS, None, 1)),  # LLaMA-Factory
    ("throughput", "iteration_time|lm_loss|loss_scale|grad_norm_vs_samples", Meaning(TFLOPS, None, 1)),
    ("elapsed_time", "remaining_time", Meaning(CLOCK, "s", BY_CLOCK)),  # and ms-swift
    ("tps", "mfu|tflops", Meaning(TOKENS, None, 1)),  # torchtitan, which once called it wps
    ("wps", "mfu", Meaning(TOKENS, None, 1)),
)

SYNONYMS = {
    other: word
    for word, others in {
        "s": "sec secs second seconds",
        "ms": "msec millis millisecond milliseconds",
        "us": "microseconds",
        "min": "mins minute minutes",
        "h": "hr hrs hour hours",
        "step": "steps it its iter iters iteration iterations",
        "tokens": "tok toks token",
        "samples": "sample examples sequences seqs",
        "tflops": "tflop",
        "memory": "mem vram",
        "gpu": "gpus device devices",
        "num": "n number #",
        "length": "len",
        "allocated": "alloc",
        "accum": "accumulation acc",
        "grad": "gradient",
        "gb": "gigabytes",
        "mb": "megabytes",
        "kib": "kb",
    }.items()
    for other in others.split()
}
FILLERS = {"train", "training", "avg", "average", "mean", "median", "in", "of", "speed", "throughput", "perf"}
SECTION = re.compile(r"^((args|config|params|metrics|summary|train|training|perf|performance|timing)[./])+")
PER = re.compile(r"/ *(?=(s|secs?|seconds?)(?![a-z])|(gpu|device|step|it|iter|iteration|batch)\b)")
# Each column's names as `_words` gives them, the surest first.
PHRASES = {
    "model": (
        "model name or path, base model name or path, peft config default base model name or path, "
        "base model, model id, name or path"
    ),
    "gpu": "gpu model, gpu name, accelerator, hardware",
    "num_gpus": "num gpu, gpu count, num gpu used",
    "precision": "mixed precision",
    "seq_len": "seq length, sequence length, context length, actual seqlen",
    "batch": (
        "per gpu batch size, instantaneous batch size per gpu, batch size per gpu, local batch size, "
        "micro batch size, mbs, batch size"
    ),
    "global_batch": (
        "global batch size, global batch, gbs, effective batch size, total batch size, "
        "total batch size w parallel distributed accum"
    ),
    "grad_accum": "grad accum step, grad accum, accum step",
    "rank": "lora r, lora rank, peft config default r, peft config r",
    "dropout": "lora dropout, peft config default lora dropout",
    "created_at": "start time, created at",
    METHOD: "method, finetuning type, peft method, fine tuning method, finetuning method, adapter",
    USES_DORA: "use dora, peft use dora, peft config default use dora",
    IN_FOUR_BITS: "load 4bit, quantization config load 4bit",
    STEP: "global step, current step, global step max step, step, update",
    EPOCH: "epoch",
    TOKEN_COUNT: (
        "num input tokens seen, total tokens, tokens seen, num tokens seen, trained tokens, consumed tokens, "
        "num tokens, tokens per step, step tokens, batch tokens, tokens"
    ),
}
BY_PHRASE = {
    phrase: Meaning(column, None, place)
    for column, phrases in PHRASES.items()
    for place, phrase in enumerate(phrases.split(", "), 1)
}
# For one GPU, for the whole job, and where the name does not say.
RATES = {
    "tokens per s|tps": (TOKENS, JOB_TOKENS, UNSCOPED_TOKENS),
    "tgs|tokens per s tgs": (TOKENS, TOKENS, TOKENS),
    "samples per s": (GPU_SAMPLES, "samples_per_s", "samples_per_s"),
    "(model )?tflops( per s)?": (TFLOPS, JOB_TFLOPS, TFLOPS),
}
WHOLE_JOB = re.compile(r"\b(total|global|overall|aggregate|cluster|job|all gpu)\b")
TIMES = {
    TIME: "(step|batch) (time|duration|latency|timing)|(elapsed )?(time |duration |latency )?per (step|batch)"
    "|latency|dt|time step",
    CLOCK: "total (elapsed )?time|wall ?(clock )?time|wall clock|runtime|timestamp|cumulative time",
    SOME_TIME: "time|elapsed( time)?|duration|took",
}
MEMORY_WORDS = re.compile("memory|peak|max|allocated|active|reserved|used|usage|gpu|cuda|per")


def listed(texts: Sequence[str], most: int = 30) -> str:
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + more


def plain(header: str) -> str:
    return re.sub(r"[\s-]+", "_", header.strip().lower())


def spellings(name: str) -> tuple[str, str]:
    """With and without the unit in square brackets, which a log's reader takes from the value."""
    return plain(name), plain(name.rpartition(" [")[0] or name)


def _words(name: str) -> list[str]:
    text = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", unicodedata.normalize("NFKC", name).strip())
    text = PER.sub(" per ", SECTION.sub("", text.lower().replace("μ", "u")))
    return [SYNONYMS.get(word, word) for word in re.findall(r"[^\W_]+|[#%]", text) if word not in FILLERS]


@lru_cache(maxsize=2**14)
def meaning(name: str) -> Meaning | None:
    """By the name alone."""
    spelling = plain(name).removeprefix("args.").removeprefix("config.")
    if spelling in EXACT:
        return None if spelling in ONLY_WHEN_MAPPED else EXACT[spelling]
    if (spelling := SECTION.sub("", spelling)) in BY_TOOL and name.lower() != "iteration time":
        return BY_TOOL[spelling]
    if spelling in EXACT and spelling not in ONLY_WHEN_MAPPED:
        return EXACT[spelling]._replace(doubt=1)
    words = _words(name)
    if words == ["step"] and spelling.startswith("it"):
        return Meaning(ITERATION, None, 1)
    return BY_PHRASE.get(" ".join(words)) or _rate(" ".join(words)) or _time(words) or _memory(words)


def _rate(phrase: str) -> Meaning | None:
    if phrase in ("step per s", "batches per s"):
        return Meaning(TIME, STEPS_A_SECOND, BY_RATE)
    scope = 0 if "per gpu" in phrase else 1 if WHOLE_JOB.search(phrase) else 2
    rest = WHOLE_JOB.sub("", phrase.replace("per gpu", "")).split()
    rate, unit = " ".join(word for word in rest if word != "k"), "k" if "k" in rest else None
    column = next((kinds[scope] for form, kinds in RATES.items() if re.fullmatch(form, rate)), None)
    return Meaning(column, unit, 2) if column else None


def _time(words: list[str]) -> Meaning | None:
    unit = next((word for word in words if word in IN_MS), None)
    phrase = " ".join(word for word in words if word != unit)
    if unit and phrase in ("step", ""):
        return Meaning(TIME if phrase else SOME_TIME, unit, 3)
    kind = next((kind for kind, form in TIMES.items() if re.fullmatch(form, phrase)), None)
    return Meaning(kind, unit, BY_CLOCK if kind == CLOCK else 2) if kind else None


def _memory(words: list[str]) -> Meaning | None:
    unit = next((unit for unit in IN_MIB if unit.lower() in words), None)
    rest = set(words) - {(unit or "").lower()}
    if not (all(map(MEMORY_WORDS.fullmatch, rest)) and ("memory" in rest or (unit and "peak" in rest))):
        return None
    kind = 0 if "allocated" in rest else 4 if "reserved" in rest else 1
    return Meaning(MEMORY, unit, 2 + kind + (0 if rest & {"peak", "max"} else 5))


def unit_in(text: str, column: str) -> str | None:
    """The unit of a time or a memory that a header or a cell names, whatever else it says."""
    words = _words(text)
    if column == MEMORY:
        return next((unit for unit in IN_MIB if unit.lower() in words), None)
    if re.search(r"\b(step|batches) per s\b", " ".join(words)):
        return STEPS_A_SECOND
    units = [word for before, word in zip(["", *words], words, strict=False) if before != "per"]
    return next((word for word in reversed(units) if word in IN_MS), None)


def meanings(names: Sequence[str], mapping: Mapping[str, str]) -> dict[str, Meaning]:
    """Of those of a file's names that have one. --map comes first, then what the names tell of their tool."""
    by_plain = {spelling: name for name in reversed(names) for spelling in spellings(name)}
    found = {name: known for name in names if (known := meaning(name))}
    for spelling, companions, known in reversed(BY_COMPANY):
        if spelling in by_plain and any(re.fullmatch(companions, other) for other in by_plain):
            found[by_plain[spelling]] = known
    for left, source in mapping.items():
        if (name := source if source in names else by_plain.get(plain(source))) is None:
            offered = listed(close_names(source, names) or names)
            raise InputError(f"it has no {source!r} for --map. It has {offered}")
        found[name] = _mapped(left, name, found.get(name))
    return found


def _mapped(left: str, name: str, own: Meaning | None) -> Meaning:
    """A unit or a scope that the name itself states is part of its numbers, whatever --map calls them."""
    wanted = TARGETS.get(left) or EXACT.get(left) or Meaning(left)
    if wanted.column in (TIME, MEMORY, CLOCK, INTERVAL):
        unit = (own and own.column == wanted.column and own.unit) or unit_in(name, wanted.column)
        return Meaning(wanted.column, unit or wanted.unit, -1)
    phrase = " ".join(_words(name))
    if WHOLE_JOB.search(phrase) and "per gpu" not in phrase:
        wanted = Meaning({TOKENS: JOB_TOKENS, TFLOPS: JOB_TFLOPS}.get(wanted.column, wanted.column))
    elif "per gpu" in phrase and wanted.column == "samples_per_s":
        wanted = Meaning(GPU_SAMPLES)
    return Meaning(wanted.column, "k" if wanted.column in ANY_FIGURE and "k" in phrase.split() else None, -1)


def best(found: Mapping[str, Meaning], column: str) -> list[str]:
    """The least doubtful names for a column. There may be a tie."""
    doubts = {name: known.doubt for name, known in found.items() if known.column == column}
    return [name for name, doubt in doubts.items() if doubt == min(doubts.values())]


def conversion(units: Collection[str | None]) -> str:
    """For the preview: what was done to numbers in these units."""
    said = {unit: f"{unit} × {factor:.7g}" for unit, factor in FACTORS.items()}
    said |= {"GB": "GB, read as GiB, × 1024", "MB": "MB, read as MiB", STEPS_A_SECOND: "1000 ÷ steps/s"}
    steps = [text for unit, text in said.items() if unit in units and unit not in ("ms", "MiB")]
    return f" ({'; '.join(steps)})" if steps else ""


def columns_note(taken: Mapping[str, str]) -> str:
    """`taken` says where each column is from."""
    sources = [f"{re.sub('unscoped_|assumed:', '', column)} from {taken[column]}" for column in taken]
    return f"Columns: {', '.join(sources)}." if taken else ""


def target(name: str, flag: str) -> str:
    """What the left side of --set or --map stands for: a column, one of `TARGETS`, or tag:<name>."""
    if name.startswith(TAG_PREFIX):
        return name
    if name.startswith("-"):
        raise InputError(f"{flag} takes column=value, without the flag's own name.")
    spelling = plain(name)
    if spelling in EXACT:
        return EXACT[spelling].column
    if spelling in (TARGETS if flag == "--map" else (METHOD,)):
        return spelling
    if spelling in SET_BY_THE_STORE:
        raise InputError(f"{flag} cannot give {name}, which the store sets itself.")
    if close := get_close_matches(spelling, EXACT, 1, cutoff=0.8):
        raise InputError(f"{flag} names no column {name!r}. Did you mean {close[0]}, or {TAG_PREFIX}{name}?")
    return TAG_PREFIX + name
