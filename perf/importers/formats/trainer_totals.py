"""The summary that transformers' Trainer gives of a whole run, in its state, its results and its output."""

import math
from collections.abc import Collection, Mapping

from perf.importers import names, steady
from perf.importers.parsed import TAG_PREFIX, Record, assumed

RUNTIME, STEP_RATE, SAMPLE_RATE = "train_runtime", "train_steps_per_second", "train_samples_per_second"
TOKEN_RATE, TOKENS_SEEN = "train_tokens_per_second", "num_input_tokens_seen"
KEYS = (RUNTIME, STEP_RATE, SAMPLE_RATE, TOKEN_RATE, TOKENS_SEEN, "train_loss", "step", "epoch")
# The same in each of a run's files, so that they count once.
TAG = "trainer_summary"


def is_closing(logged: Collection[str]) -> bool:
    """Whether an entry with these names is the summary. `log_metrics` prints one of its values a line."""
    alone = {RUNTIME, TOKEN_RATE, TOKENS_SEEN} if len(logged) == 1 else set()
    return any(name.removeprefix("train/") in {STEP_RATE, SAMPLE_RATE, *alone} for name in logged)


def among(fields: Mapping[str, float]) -> dict[str, float]:
    short = {name.removeprefix("train/"): value for name, value in fields.items()}
    last_step = short.get("global_step") or short.get("global_step/max_steps", 0)  # W&B, ms-swift
    short.setdefault("step", last_step)
    return {key: short[key] for key in KEYS if 0 < short.get(key, 0) < math.inf}


def share_that_ran(runtime: float, step_rate: float, last_step: float) -> float:
    """The rates of a run that stopped early may be over the steps that were planned."""
    # Its rates have three decimals, and its console output has four digits of both the rate and the runtime.
    is_early = runtime and last_step and last_step / runtime < 0.999 * step_rate - 0.0005
    return last_step / runtime / step_rate if is_early else 1


def complete(summary: steady.Summary, totals: Mapping[str, float]) -> None:
    """Fills what the logged steps did not give."""
    columns = summary.columns
    runtime, step_rate, last = (totals.get(key, 0) for key in (RUNTIME, STEP_RATE, "step"))
    if runtime and "train_loss" in totals:
        columns[TAG_PREFIX + TAG] = f"{runtime:.4g} s, loss {totals['train_loss']:.4g}"
    # The count is more exact than the rate, but after a resume it includes the earlier steps.
    by_count = last / runtime if runtime else 0
    is_resumed = step_rate and by_count > 1.001 * step_rate + 0.0005
    steps_per_s = step_rate if is_resumed or not by_count else by_count
    share = share_that_ran(runtime, step_rate, last)
    samples_per_s = share * totals.get(SAMPLE_RATE, 0)
    _set_batch(columns, samples_per_s / (steps_per_s or math.inf))
    if names.TIME not in columns and (steps_per_s or samples_per_s):
        average = {names.TIME: round(1000 / steps_per_s, 6)} if steps_per_s else {}
        summary.take("the whole run's train_runtime", average | {"samples_per_s": samples_per_s or None})
        columns["message"] = "The time is the whole run's average, with its warm-up, evaluation and saving."
    if tokens := summary.tokens_a_step or _tokens_a_step(summary, totals, round(runtime * steps_per_s)):
        summary.tokens_a_step = tokens
        if columns.get("global_batch"):
            mean_length = round(tokens / columns["global_batch"]) or None
            summary.take("the mean number of tokens in a sequence", assumed(seq_len=mean_length))
    elif TOKEN_RATE in totals and not columns.keys() & set(names.TOKEN_RATES):
        # Without a count it comes from the older include_tokens_per_second, which is one GPU's.
        summary.take(TOKEN_RATE, {names.TOKENS: share * totals[TOKEN_RATE]})


def _set_batch(columns: Record, samples_a_step: float) -> None:
    """An epoch's last batch is short, so the mean lies a little under the setting."""
    unit = columns.get("batch") or 1
    nearest = unit * round(samples_a_step / unit)
    if nearest and abs(nearest - samples_a_step) <= 0.03 * nearest:
        columns.setdefault("global_batch", nearest)
    if not columns.get("num_gpus") and all(map(columns.get, ("global_batch", "batch", "grad_accum"))):
        columns["num_gpus"] = columns["global_batch"] // (unit * columns["grad_accum"]) or None


def _tokens_a_step(summary: steady.Summary, totals: Mapping[str, float], steps: float) -> float | None:
    """On all GPUs. After a resume, the counts of tokens and steps both include the earlier part."""
    seen, by_rate = totals.get(TOKENS_SEEN), totals.get(TOKEN_RATE, 0) * totals.get(RUNTIME, 0)
    count, epoch = summary.name(names.TOKEN_COUNT), summary.name(names.EPOCH)
    if not seen and count and epoch:  # TRL's own count is in the steps' entries, and not in the summary
        for tokens, epochs in summary.steps.select(count, epoch).drop_nulls().tail(1).rows():
            seen = tokens * totals.get("epoch", 0) / epochs if epochs else None
    # The rate is of this part alone. A whole multiple of it is the number of GPUs instead.
    if seen and by_rate and "step" not in totals and abs(seen / by_rate - round(seen / by_rate)) > 0.02:
        seen = by_rate
    return seen / totals.get("step", steps) if seen and steps else None
