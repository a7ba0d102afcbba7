"""The summary that transformers' Trainer gives of a whole run, in its state, its results and its output."""

import math
from collections.abc import Mapping

from perf.importers import names, steady
from perf.importers.parsed import Record

RATES = ("train_steps_per_second", "train_samples_per_second")
PRINTED_ALONE = ("train_runtime", "train_tokens_per_second", "num_input_tokens_seen")
KEYS = (*RATES, *PRINTED_ALONE, "train_loss", "step", "epoch")
# The same in each of a run's files, so that they count once.
TAG = "trainer_summary"
ROUNDING = 0.00051  # of its rates, which have three decimals


def among(fields: Mapping[str, float | str], has_some: bool) -> dict[str, float]:
    """The summary's values in an entry, if it is the summary. `log_metrics` prints one of them a line."""
    short = {name.removeprefix("train/").removesuffix(" [s]"): value for name, value in fields.items()}
    short.pop(steady.TIMESTAMPS, None)
    alone = {*PRINTED_ALONE, *["train_loss"] * has_some} if len(short) == 1 else set()
    if not short.keys() & {*RATES, "total_flos", *alone}:
        return {}
    return {key: value for key in KEYS if isinstance(value := short.get(key), float) and 0 < value < math.inf}


def steps(totals: Mapping[str, float]) -> float | None:
    """Of this run. After a resume, the last step's number counts the steps before it too."""
    runtime, rate, last = (totals.get(key, 0) for key in ("train_runtime", RATES[0], "step"))
    if runtime and last and abs(last / runtime - rate) <= ROUNDING:
        return last
    return runtime * rate or None


def complete(record: Record, totals: Mapping[str, float], summary: steady.Summary) -> None:
    """Fills what the logged steps did not give."""
    columns, runtime, count = record.columns, totals.get("train_runtime"), steps(totals)
    time_ms = 1000 * runtime / count if runtime and count else 1000 / totals.get(RATES[0], math.inf)
    samples = totals.get(RATES[1])
    if runtime and "train_loss" in totals:
        record.tags[TAG] = f"{runtime:.4g} s, loss {totals['train_loss']:.4g}"
    if samples and time_ms:
        _set_batch(record, samples * time_ms / 1000)
    if not columns.get("num_gpus") and all(map(columns.get, ("global_batch", "batch", "grad_accum"))):
        columns["num_gpus"] = columns["global_batch"] // (columns["batch"] * columns["grad_accum"]) or None

    if names.TIME not in columns and (time_ms or samples):
        columns |= {names.TIME: round(time_ms, 6) or None, "samples_per_s": samples}
        columns["message"] = "The time is the whole run's average, with its warm-up, evaluation and saving."
        summary.taken.append("time_ms from the whole run's train_runtime and steps")
    tokens_a_step = summary.tokens_a_step
    if not tokens_a_step and count and runtime and (tokens := _tokens(totals, summary)):
        tokens_a_step = tokens / count
    if not columns.keys() & set(steady.TOKEN_RATES):
        _set_token_rate(record, totals, summary, tokens_a_step)
    if tokens_a_step and totals and columns.get("global_batch"):
        record.assumed["seq_len"] = round(tokens_a_step / columns["global_batch"]) or None
        summary.taken.append("seq_len from the mean number of tokens in a sequence")


def _set_batch(record: Record, samples_a_step: float) -> None:
    """An epoch's last batch is short, so the mean lies a little under the setting."""
    unit = record.columns.get("batch") or 1
    nearest = unit * round(samples_a_step / unit)
    if abs(nearest - samples_a_step) <= 0.03 * nearest:
        record.columns.setdefault("global_batch", nearest)


def _tokens(totals: Mapping[str, float], summary: steady.Summary) -> float | None:
    """Of this run, on all GPUs."""
    seen = totals.get("num_input_tokens_seen") or (summary.tokens_an_epoch or 0) * totals.get("epoch", 0)
    by_rate = totals.get("train_tokens_per_second", 0) * totals["train_runtime"]
    # After a resume, the count includes the earlier tokens. A whole multiple is the number of GPUs instead.
    is_resumed = seen and by_rate and abs(seen / by_rate - round(seen / by_rate)) > 0.02
    return by_rate if is_resumed else seen


def _set_token_rate(
    record: Record, totals: Mapping[str, float], summary: steady.Summary, tokens_a_step: float | None
) -> None:
    if tokens_a_step and (time_ms := record.columns.get(names.TIME)):
        record.columns[names.JOB_TOKENS] = round(1000 * tokens_a_step / time_ms, 6)
        summary.taken.append(f"{names.JOB_TOKENS} from its count of tokens")
    elif rate := totals.get("train_tokens_per_second"):
        # Without a count it comes from the older include_tokens_per_second, which is one GPU's.
        record.columns[names.TOKENS] = rate
        summary.taken.append(f"{names.TOKENS} from train_tokens_per_second")
