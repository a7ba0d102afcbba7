"""Logs of Megatron-LM, Megatron-DeepSpeed and Megatron-Bridge, read as a stream."""

import math
import re
import statistics
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

from perf.importers.formats import megatron_config
from perf.importers.parsed import ParsedFile, Record, frame_of
from perf.importers.steady import MAX_SAMPLES, first_steady, timing

NUMBER = r"(\d+(?:\.\d+)?(?:[eE][-+]?\d+)?)"
ITERATION = re.compile(r"iteration +(\d+)/ *\d+ *\|")
# A field counts only with its closing bar: a line that was cut off may end in half a number.
FIELDS = {
    "time_ms": r"elapsed time per iteration \(ms\):",
    "seconds": r"elapsed time per iteration \(s\):",
    "megatron_tflops": r"\(TFLOP/s/GPU\):",
    "deepspeed_tflops": "TFLOPs:",
    "tokens_per_s_per_gpu": r"(?:tokens/sec/GPU|tokens per gpu per second \(tgs\)):",
    "global_batch": "global batch size:",
    "seq_len": "actual seqlen:",
}
RATES = ("megatron_tflops", "deepspeed_tflops", "tokens_per_s_per_gpu")
SETTINGS = ("global_batch", "seq_len")
FIELD_PATTERNS = {name: re.compile(rf"{label} *{NUMBER} *\|") for name, label in FIELDS.items()}
STEP = re.compile(rf"Step Time *: *{NUMBER}s(?: +GPU utilization: *{NUMBER} *(?:MODEL_)?TFLOP)?")
ARGUMENT = re.compile(r"(?<!\w)(\w+) \.{3,} (\[[\d, ]*\]|\S+)")
SUMMARY_ENTRY = re.compile(r"(?<!\S)(\w+): (\[.*?\]|\S+)")
REMARKS = {
    "padded_vocab_size": re.compile(r"padded vocab .{0,80}new size: (\d+)\)"),
    "micro_batches": re.compile(r"setting number of micro-?batches to constant (\d+)"),
}
# With the MiB in each one's unit.
PEAKS = {
    re.compile(rf"max allocated: {NUMBER} \|"): 1.0,
    re.compile(rf"max-allocated-gigabytes: {NUMBER} \|"): 1e9 / 2**20,
}
FAILURES = {"out of memory": "oom", "Traceback (most recent call last)": "error"}

Step = dict[str, float]


class _Steps:
    """In arrays, since a log may have millions. A rate that a step lacks is 0."""

    def __init__(self) -> None:
        self.times_ms = array("d")
        self.rates = {name: array("d") for name in RATES}
        self.settings: dict[str, int] = {}  # the latest

    def add(self, time_ms: float, others: Step) -> None:
        self.times_ms.append(time_ms)
        for name, values in self.rates.items():
            values.append(others.get(name, 0))
        self.settings |= {name: int(others[name]) for name in SETTINGS if others.get(name)}


@dataclass
class _Run:
    arguments: dict[str, str] = field(default_factory=dict)
    identifying: dict[str, str] = field(default_factory=dict)  # the arguments as the first release read them
    block: re.Pattern[str] | None = None  # of the configuration that is being read
    bridge: bool = False
    iterations: _Steps = field(default_factory=_Steps)
    steps: _Steps = field(default_factory=_Steps)
    last_iteration: int = -1
    peak_mib: float = 0.0
    failure: str | None = None

    def has_started(self) -> bool:
        return bool(self.iterations.times_ms or self.steps.times_ms)


def read(lines: Iterable[str]) -> ParsedFile | None:
    """None for a text that is not such a log."""
    runs = [_Run()]
    for line in lines:
        run = runs[-1]
        if "iteration" in line and "|" in line:
            _read_iterations(line, runs)
        if "Step Time" in line and ("Step Time :" in line or "GPU util" in line or run.bridge):
            run.block, run.bridge = None, True
            for seconds, tflops in STEP.findall(line):
                run.steps.add(1000 * float(seconds), {"megatron_tflops": float(tflops)} if tflops else {})
        elif "-- arguments --" in line or "Configuration Summary" in line:
            bridge = "Summary" in line
            runs.append(_Run(block=SUMMARY_ENTRY if bridge else ARGUMENT, bridge=bridge))
        elif "end of arguments" in line or "Starting training loop" in line:
            run.block = None
            if run.has_started() and "Starting" in line:
                runs.append(_Run())
        else:
            _read_other(line, run)
    # Several ranks may each print the arguments before the one run starts.
    echoes = [run.arguments == following.arguments for run, following in pairwise(runs)] + [False]
    kept = [
        run
        for run, is_echo in zip(runs, echoes, strict=True)
        if run.has_started() or (run.arguments and (run.failure or not is_echo))
    ]
    records = [_record(run, f"run {place}") for place, run in enumerate(kept, 1)]
    return ParsedFile("a Megatron log", frame_of(records), released_ids=True) if records else None


def _read_iterations(line: str, runs: list[_Run]) -> None:
    _, *pieces = ITERATION.split(line)
    for number, text in zip(map(int, pieces[::2]), pieces[1::2], strict=True):
        step = {name: float(m[1]) for name, pattern in FIELD_PATTERNS.items() if (m := pattern.search(text))}
        time_ms = step.pop("time_ms", 0) or 1000 * step.pop("seconds", 0)
        if not time_ms or number == runs[-1].last_iteration:  # cut off, or printed by another rank too
            continue
        if number < runs[-1].last_iteration:
            runs.append(_Run())
        run = runs[-1]
        run.last_iteration, run.block = number, None
        run.iterations.add(time_ms, step)


def _read_other(line: str, run: _Run) -> None:
    if run.block and (entry := run.block.search(line)) and entry[1] in megatron_config.WANTED:
        run.arguments.setdefault(entry[1], entry[2].strip("'"))
        if entry[1] not in megatron_config.NOT_IDENTIFYING:
            first_word = entry[2] if run.block is SUMMARY_ENTRY else entry[2].split()[0]
            run.identifying.setdefault(entry[1], first_word.strip("'"))
    if "padded vocab" in line or "batches to constant" in line:
        remarks = {name: m[1] for name, pattern in REMARKS.items() if (m := pattern.search(line))}
        run.arguments |= remarks
        run.identifying |= remarks
    if "allocated" in line:
        peaks = [float(m[1]) * unit for pattern, unit in PEAKS.items() if (m := pattern.search(line))]
        run.peak_mib = max([run.peak_mib, *peaks])
    for sign, status in FAILURES.items():
        if sign in line and run.failure != "oom":
            run.failure = status


def _record(run: _Run, where: str) -> Record:
    steps = run.iterations if run.iterations.times_ms else run.steps
    record = megatron_config.describe(run.arguments, where)
    record.identity = (sorted(run.identifying.items()), list(steps.times_ms[:2]))
    deepspeed = any(steps.rates["deepspeed_tflops"]) or "deepspeed" in run.arguments
    backend = "megatron-bridge" if run.bridge else "megatron-deepspeed" if deepspeed else "megatron-lm"
    record.columns |= {"backend": backend, "peak_mib": run.peak_mib or None}
    record.columns |= steps.settings

    start = first_steady(steps.times_ms)
    if start == len(steps.times_ms):
        logged = "only its first, warm-up iteration" if start else "no iteration"
        record.columns |= {"status": run.failure or "error", "message": f"The log has {logged}."}
        return record

    stride = math.ceil((len(steps.times_ms) - start) / MAX_SAMPLES)
    thinned = f" Of the others, one in {stride} is kept." * (stride > 1)

    def steady(name: str) -> float | None:
        # By default Bridge prints its TFLOP/s only on the Step Time line beside each iteration's.
        own = steps if any(steps.rates[name]) else run.steps
        first = start if own is steps else first_steady(own.times_ms)
        values = [value for value in own.rates[name][first::stride] if value]
        return statistics.median(values) if values else None

    ending = {"oom": " It ran out of memory later.", "error": " The log has a traceback.", None: ""}[
        run.failure
    ]
    record.columns |= timing(steps.times_ms[start::stride]) | {
        "reported_tflops_per_gpu": steady("megatron_tflops") or steady("deepspeed_tflops"),
        "flops_convention": "megatron" if steady("megatron_tflops") else None,
        "tokens_per_s_per_gpu": steady("tokens_per_s_per_gpu"),
        "message": f"The first {start} of {len(steps.times_ms)} logged steps are left out as "
        f"warm-up.{thinned}{ending}",
    }
    return record
