"""Prints the tables of figures into the README and the manual: python -m scripts.print_tables.

Each stands between two comments that name it. The output of `plan` follows its command.
A test holds them to the shipped results and to the estimator.
"""

import io
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from tempfile import TemporaryDirectory

from typer.testing import CliRunner

from perf import paths
from perf.cli import app
from perf.estimate import accuracy
from perf.estimate.answer import answer
from perf.estimate.question import ask
from perf.formats import Format, print_rows
from perf.store import runs
from perf.store.database import Snapshot, Store
from perf.workload.lengths import FULL_LENGTH
from perf.workload.models import linear_features
from perf.workload.presets import SFT
from perf.workload.setting import Row
from perf.workload.settings import NF4, UNQUANTIZED, model_label

DOCUMENTS = [paths.ROOT / name for name in ("README.md", "docs/benchmarks.md", "docs/planning.md")]
TABLE = re.compile(r"(?ms)^(<!-- table: (\w+) -->\n).*?^(<!-- end of table -->)$")
PLAN = re.compile(r"(?ms)^(\$ dorabench (plan [^\n]*))\n.*?^(```)$")
AUTO, ADAPTER, REUSE, TUNED = "fused_auto", "fused_adapter_dropout", "fused_reuse", "lora_tuned"
USUAL_MODEL, SIZE_GRID_MODEL = "Llama-3.1-8B", "SmolLM2-135M"
Lines = Iterator[dict[str, object]]


@dataclass(frozen=True)
class Run:
    results: dict[str, Row]  # by implementation
    speedups: dict[tuple[str, str], Row]  # by implementation and baseline

    def __getitem__(self, column: str) -> object:
        return self.row[column]

    @property
    def row(self) -> Row:
        return next(iter(self.results.values()))

    @property
    def model(self) -> str:
        return model_label(self.row).rpartition("/")[2]

    @property
    def base(self) -> str:
        return str(self["precision"] if self["quantization"] == UNQUANTIZED else "NF4")

    @property
    def tokens(self) -> str:
        return (
            str(self["seq_len"]) if self["grad_accum"] == 1 else f"{self['seq_len']} × {self['grad_accum']}"
        )

    def over(self, baseline: str, ours: str) -> str:
        if not (pair := self.speedups.get((ours, baseline))):
            return ""
        ends = (
            f"{pair['speedup_low']:.2f}–{pair['speedup_high']:.2f}" if pair["speedup_low"] else "one sample"
        )
        return f"{pair['speedup']:.2f}× ({ends})"

    def share(self, baseline: str, ours: str) -> str:
        """Of the baseline's time."""
        if not (pair := self.speedups.get((baseline, ours))):
            return ""
        return f"{pair['speedup']:.2f} ({pair['speedup_low']:.2f}–{pair['speedup_high']:.2f})"

    @property
    def job(self) -> str:
        is_padded = self["lengths"] != FULL_LENGTH
        facts = {
            self.model.replace(" only)", ")"): True,
            "4-bit": self.base == "NF4",
            f"{self['lengths']}'s lengths": is_padded and self["lengths"] != SFT["lengths"],
            f"batch {self['batch']}": is_padded and self["batch"] != SFT["batch"],
            f"rank {self['rank']}": self["rank"] != SFT["rank"],
            "no dropout": not self["dropout"],
            f"{self.tokens} tokens": not is_padded,
        }
        return ", ".join(fact for fact, holds in facts.items() if holds)

    def peaks(self, *names: str) -> str:
        return " / ".join(f"{self.results[name]['peak_mib']:,.0f}" for name in names)


def shipped(store: Snapshot, keep: Callable[[Run], object]) -> list[Run]:
    results, speedups = runs.shipped(store)
    found = {row["run_id"]: Run({}, {}) for row in results}
    for row in results:
        found[row["run_id"]].results[row["implementation"]] = row
    for row in speedups:
        found[row["run_id"]].speedups[row["implementation"], row["baseline"]] = row
    return list(filter(keep, found.values()))


def real_jobs(store: Snapshot) -> list[Run]:
    return shipped(store, lambda run: AUTO in run.results and run["model"] != SIZE_GRID_MODEL)


def headline(store: Snapshot) -> Lines:
    for run in real_jobs(store):
        if run["model"] == USUAL_MODEL and "peft" in run.results:
            yield {
                "Measured on a CPU": run.job,
                "Padding": f"{run['padding']:.0%}",
                "Over PEFT's DoRA": run.over("peft", AUTO),
                "Over PEFT's LoRA": run.over("lora", AUTO),
                "Over LoRA tuned by hand": run.over(TUNED, AUTO),
            }


def estimated(_store: Snapshot) -> Lines:
    jobs = {
        "": {"preset": "sft"},
        ", 4-bit": {"preset": "sft", "quantization": NF4},
        ", no padding": {"preset": "typical"},
    }
    for (title, flags), gpu in product(jobs.items(), ("RTX 4090", "H100")):
        rows = {
            row.implementation: row for row in answer(ask({"model": USUAL_MODEL, "gpu": gpu, **flags})).rows
        }
        peft, ours, lora, tuned = (rows[name] for name in ("peft", AUTO, "lora", TUNED))
        assert peft.step_ms and ours.step_ms and lora.step_ms and tuned.step_ms
        if peft.fits:
            yield {
                "Estimated, not measured": f"{USUAL_MODEL}{title}, {gpu}",
                "Over PEFT's DoRA": f"≈{peft.step_ms / ours.step_ms:.1f}×",
                "Over PEFT's LoRA": f"≈{lora.step_ms / ours.step_ms:.1f}×",
                "Over LoRA tuned by hand": f"≈{tuned.step_ms / ours.step_ms:.1f}×",
            }


def _both_formulas(run: Run) -> dict[str, object]:
    return {
        '"adapter" over peft': run.over("peft", ADAPTER),
        '"adapter" over lora': run.over("lora", ADAPTER),
        '"peft" over peft': run.over("peft", REUSE),
        'Peak MiB: "adapter" / peft / lora': run.peaks(ADAPTER, "peft", "lora"),
    }


def jobs(store: Snapshot) -> Lines:
    for run in real_jobs(store):
        yield {
            "Job": run.job,
            "Padding": f"{run['padding']:.0%}",
            **{name: run.share("lora", name) for name in ("peft", REUSE, ADAPTER, AUTO, TUNED)},
            f"{AUTO}, of {TUNED}": run.share(TUNED, AUTO),
        }


def peaks(store: Snapshot) -> Lines:
    names = "peft", "lora", TUNED, ADAPTER, AUTO
    for run in real_jobs(store):
        if run.results.keys() >= set(names):
            yield {"Peak MiB": run.job, **{name: run.peaks(name) for name in names}}


def _by_size(found: Iterable[Run]) -> list[Run]:
    return sorted(found, key=lambda run: (run["rank"], run["seq_len"]))


def sizes(store: Snapshot) -> Lines:
    grid = shipped(
        store, lambda run: ADAPTER in run.results and run["model"] == SIZE_GRID_MODEL and not run["padding"]
    )
    for run in _by_size(grid):
        yield {"Rank": run["rank"], "Tokens": run.tokens, **_both_formulas(run)}


def high_ranks(store: Snapshot) -> Lines:
    for run in shipped(
        store, lambda run: run["phase"] == "gradient" and not run["dropout"] and REUSE in run.results
    ):
        yield {
            "Model": run.model,
            "Rank": run["rank"],
            "Tokens": run.tokens,
            "Precision, back end": f"{run['precision']}, {run.results[REUSE]['backend']}",
            "Time (s)": f"{run.results[REUSE]['time_ms'] / 1000:.3g}",
            **{f"Over {baseline}": run.over(baseline, REUSE) for baseline in ("peft", "lora")},
            "Peak MiB: ours / peft / lora": run.peaks(REUSE, "peft", "lora"),
        }


def decoding(store: Snapshot) -> Lines:
    for run in shipped(store, lambda run: run["phase"] == "inference" and run["rank"] == 16):
        yield {
            "Precision": run["precision"],
            **{f"Over {baseline}": run.over(baseline, REUSE) for baseline in ("peft_cached", "lora")},
            "Peak MiB: ours / peft_cached": run.peaks(REUSE, "peft_cached"),
        }


def one_layer(store: Snapshot) -> Lines:
    for run in _by_size(
        shipped(store, lambda run: linear_features(run.model) and "peft_compiled" in run.results)
    ):
        baselines = ("peft", "peft_compiled", "lora")
        yield {
            "Rank": run["rank"],
            "Tokens": run.tokens,
            **{f"Over {name}": run.over(name, "fused") for name in baselines},
        }


def errors(_store: Snapshot) -> Lines:
    yield from accuracy.summary()


TABLES = {
    table.__name__: table
    for table in (headline, estimated, jobs, peaks, sizes, high_ranks, decoding, one_layer, errors)
}


def reprinted(document: str, store: Snapshot) -> str:
    def table(found: re.Match[str]) -> str:
        lines = list(TABLES[found[2]](store))
        print_rows(list(lines[0]), lines, Format.markdown, file := io.StringIO())
        return f"{found[1]}{file.getvalue()}{found[3]}"

    def output(found: re.Match[str]) -> str:
        lines = CliRunner().invoke(app, shlex.split(found[2]), catch_exceptions=False).stdout.splitlines()
        return "\n".join([found[1], *map(str.rstrip, lines), found[3]])

    return PLAN.sub(output, TABLE.sub(table, document))


def main() -> None:
    with TemporaryDirectory() as empty:
        os.environ["DORABENCH_DATA"] = empty  # a developer's own results stay out of the documents
        store = Store().at(None)
        for path in DOCUMENTS:
            path.write_text(reprinted(path.read_text(encoding="utf-8"), store), encoding="utf-8")


if __name__ == "__main__":
    main()
