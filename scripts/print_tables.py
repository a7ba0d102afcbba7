"""Prints the tables of figures into the README and the manual: python -m scripts.print_tables.

Each stands between two comments that name it. The output of `plan` follows its command.
A test holds them to the shipped results and to the estimator.
"""

import io
import os
import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from tempfile import TemporaryDirectory

from typer.testing import CliRunner

from perf import catalog, paths
from perf.cli import app
from perf.estimate import accuracy
from perf.estimate.answer import answer
from perf.estimate.estimator import estimate
from perf.estimate.job import Job
from perf.estimate.question import ask
from perf.formats import Format, print_rows
from perf.store import runs
from perf.store.database import Snapshot, Store
from perf.workload.implementations import DORA, LINEUPS, LORA, Lineup
from perf.workload.lengths import FULL_LENGTH
from perf.workload.presets import SFT
from perf.workload.setting import Row
from perf.workload.settings import NF4, Workload
from perf.workload.shape import known_shape

DOCUMENTS = [paths.ROOT / name for name in ("README.md", "docs/benchmarks.md", "docs/planning.md")]
TABLE = re.compile(r"(?ms)^(<!-- table: (\w+) -->\n).*?^(<!-- end of table -->)$")
PLAN = re.compile(r"(?ms)^(\$ dorabench (plan [^\n]*))\n.*?^(```)$")
AUTO, TUNED = LINEUPS[DORA].line, LINEUPS[LORA].tuned
USUAL_MODEL = "Llama-3.1-8B"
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
    def lineups(self) -> dict[str, Lineup]:
        """Of each method whose line it has timed, by title."""
        titles = {"DoRA": LINEUPS[DORA], "LoRA": LINEUPS[LORA]}
        return {title: lineup for title, lineup in titles.items() if lineup.line in self.results}

    @property
    def is_on_a_gpu(self) -> bool:
        return self["gpu"] in catalog.gpus()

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
            "4-bit": self["quantization"] == NF4,
            str(self["precision"]): True,
            f"{self['lengths']}'s lengths": is_padded and self["lengths"] != SFT["lengths"],
            f"batch {self['batch']}": is_padded and self["batch"] != SFT["batch"],
            f"rank {self['rank']}": self["rank"] != SFT["rank"],
            "no dropout": not self["dropout"],
            f"{self.tokens} tokens": not is_padded,
        }
        return ", ".join(fact for fact, holds in facts.items() if holds)


def shipped(store: Snapshot, keep: Callable[[Run], object]) -> list[Run]:
    results, speedups = runs.shipped(store)
    found = {row["run_id"]: Run({}, {}) for row in results}
    for row in results:
        found[row["run_id"]].results[row["implementation"]] = row
    for row in speedups:
        found[row["run_id"]].speedups[row["implementation"], row["baseline"]] = row
    return list(filter(keep, found.values()))


def real_jobs(store: Snapshot, on_a_gpu: bool) -> list[Run]:
    return shipped(
        store, lambda run: run.lineups and run["model"] == USUAL_MODEL and run.is_on_a_gpu == on_a_gpu
    )


def headline(store: Snapshot) -> Lines:
    for run in real_jobs(store, on_a_gpu=True):
        for method, lineup in run.lineups.items():
            yield {
                "Measured": f"{method}, {run.job}, {run['gpu']}",
                "Over PEFT's DoRA": run.over("peft", lineup.line) if lineup.line == AUTO else "",
                "Over PEFT's LoRA": run.over("lora", lineup.line),
                "Over LoRA tuned by hand": run.over(TUNED, lineup.line),
            }


def steps(store: Snapshot) -> Lines:
    for run in shipped(store, lambda run: run.is_on_a_gpu):
        for name, row in sorted(run.results.items(), key=lambda named: -named[1]["time_ms"]):
            shape = known_shape(row["model"])
            assert shape
            found = estimate(Job(shape, Workload.of(row), name), catalog.gpus()[row["gpu"]])
            is_papers = row["rank"] != SFT["rank"]
            yield {
                "Job": "paper" if is_papers else "sft, 4-bit" if row["quantization"] == NF4 else "sft",
                "Contender": name,
                "Step, ms": f"{row['time_ms']:,.0f}",
                "Estimated step": f"{found.step_ms:,.0f}",
                "GPU busy, ms": f"{sum(row['profile_ms'].values()):,.0f}" if row["profile_ms"] else "",
                "Estimated busy": f"{found.device_ms:,.0f}",
                "Peak, GiB": f"{row['peak_mib'] / 1024:.1f}",
            }


def estimated(_store: Snapshot) -> Lines:
    jobs = {
        "": {"preset": "sft"},
        ", 4-bit": {"preset": "sft", "quantization": NF4},
        ", no padding": {"preset": "typical"},
    }
    for (title, flags), gpu in product(jobs.items(), ("RTX 4090", "L4")):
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


def jobs(store: Snapshot) -> Lines:
    for run in real_jobs(store, on_a_gpu=False):
        for method, lineup in run.lineups.items():
            yield {
                "Job": f"{method}, {run.job}",
                "Padding": f"{run['padding']:.0%}",
                "PEFT's DoRA": run.share("lora", "peft"),
                "Bare callback": run.share("lora", lineup.bare),
                "Adapter-only dropout": run.share("lora", lineup.adapter_dropout),
                "Our line": run.share("lora", lineup.line),
                "Tuned LoRA": run.share("lora", TUNED),
                "Our line, of tuned LoRA": run.share(TUNED, lineup.line),
            }


def errors(_store: Snapshot) -> Lines:
    yield from accuracy.summary()


TABLES = {table.__name__: table for table in (headline, estimated, steps, jobs, errors)}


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
