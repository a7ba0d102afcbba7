"""Logs of Megatron-LM, Megatron-DeepSpeed and Megatron-Bridge, read as a stream."""

import re
from collections import defaultdict
from collections.abc import Iterable

from perf.importers import names
from perf.importers.formats import megatron_config
from perf.importers.formats.entries import Log, Run
from perf.importers.parsed import Options, ParsedFile

NUMBER = r"(\d+(?:\.\d+)?(?:[eE][-+]?\d+)?)"
ITERATION = re.compile(r"iteration +(\d+)/ *\d+ *\|")
LABELS = (
    r"elapsed time per iteration \(m?s\)|TFLOP/s/GPU|TFLOPs|tokens/sec/GPU|tokens per gpu per second \(tgs\)"
    "|global batch size|actual seqlen"
)
# A field counts only with its closing bar: a line that was cut off may end in half a number.
FIELD = re.compile(rf"({LABELS})\)?: *{NUMBER} *\|")
BRIDGES_STEP = re.compile(rf"Step Time(?= :|.*GPU util) *: *{NUMBER}s(?: +GPU utilization: *{NUMBER})?")
ARGUMENT = re.compile(r"(?<!\w)(\w+) \.{3,} (\[[\d, ]*\]|\S+)")
SUMMARY_ENTRY = re.compile(r"(?<!\S)(\w+): (\[[^\[\]]*\]|\S+)")
REMARKS = {
    "padded_vocab_size": re.compile(r"padded vocab .{0,80}new size: (\d+)\)"),
    "micro_batches": re.compile(r"setting number of micro-?batches to constant (\d+)"),
}
PEAK = re.compile(rf"max( allocated|-allocated-gigabytes): {NUMBER} \|")


def read(lines: Iterable[str]) -> ParsedFile | None:
    """None for a text that is not such a log."""
    log, arguments = Log(Options()), defaultdict[Run, dict[str, str]](dict)
    block, last = None, -1
    for line in lines:
        _, *pieces = ITERATION.split(line) if "iteration" in line else [line]
        for number, text in zip(map(int, pieces[::2]), pieces[1::2], strict=True):
            fields = {label: float(value) for label, value in FIELD.findall(text)}
            if number != last and any("time" in label for label in fields):  # not another rank's, nor cut off
                if number < last and log.run.count:
                    log.start_run()
                _add(log, {names.STEP: number, **fields})
                block, last = None, number
        for seconds, tflops in BRIDGES_STEP.findall(line) if "Step Time" in line else ():
            _add(log, {"Step Time (s)": float(seconds), "TFLOP/s/GPU": float(tflops or 0)})
            block, log.run.stated["backend"] = None, "megatron-bridge"
        if "-- arguments --" in line or "Configuration Summary" in line:
            log.start_run()
            block, last = SUMMARY_ENTRY if "Summary" in line else ARGUMENT, -1
        elif "end of arguments" in line or "Starting training loop" in line:
            block = None
            if log.run.count and "Starting" in line:
                log.start_run()
        elif block and (entry := block.search(line)):
            arguments[log.run].setdefault(entry[1], entry[2].strip("'"))
        elif "padded vocab" in line or "batches to constant" in line:
            arguments[log.run] |= {name: m[1] for name, form in REMARKS.items() if (m := form.search(line))}
        _read_remarks(line, log.run)
    for run, given in arguments.items():
        run.stated = megatron_config.describe(given) | run.stated
    is_megatron = any(run.count or (run.failure and "shape" in run.stated) for run in log.runs)
    return log.result("a Megatron log") if is_megatron else None


def _add(log: Log, fields: dict[str, float]) -> None:
    """Megatron-DeepSpeed's TFLOPs are counted in one of several ways."""
    log.add(fields)
    log.run.stated.setdefault("backend", "megatron-deepspeed" if "TFLOPs" in fields else "megatron-lm")
    if fields.get("TFLOP/s/GPU"):
        log.run.stated["flops_convention"] = "megatron"


def _read_remarks(line: str, run: Run) -> None:
    if "allocated" in line and (peak := PEAK.search(line)):
        peak_mib = float(peak[2]) * (1e9 / 2**20 if "giga" in peak[1] else 1)
        run.stated[names.MEMORY] = max(run.stated.get(names.MEMORY, 0), peak_mib)
    elif "out of memory" in line:
        run.failure = "oom"
    elif "Traceback (most recent call last)" in line:
        run.failure = run.failure or "error"
