"""The answer of `plan` and the Plan page: a verdict, a row for each implementation, and what was assumed."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from perf import catalog
from perf.estimate import accuracy, search, wording
from perf.estimate.estimator import Estimate, estimate, estimate_on
from perf.estimate.job import DPO
from perf.estimate.question import Question
from perf.estimate.search import BY_MFU, ESTIMATED, Measurement, Row, Way
from perf.workload.implementations import IMPLEMENTATIONS, LINEUPS
from perf.workload.lengths import FULL_LENGTH
from perf.workload.settings import NF4, model_label


@dataclass(frozen=True)
class Answer:
    question: Question  # on one GPU. Where there was a choice, it is that of the best way
    taken: Way | None  # that way, if the job fits there only with its settings
    own: Row
    rows: list[Row]
    ways: list[Way]
    changes: list[Way]
    timed: Estimate
    estimated: list[Row]  # as `rows`, all from the arithmetic
    chose: bool  # among several GPUs
    unfit: list[str]  # those of them on which no way fits
    on_stored_results: list[str]

    @property
    def verdict(self) -> str:
        job, gpu = self.question.job, self.question.gpu
        where = f"{gpu.name} ({gpu.memory_mib / 1024:,.1f} GiB)"
        if job.layout.num_gpus > 1:
            where += f", {job.layout.label()},"
        titles = {
            fits: wording.listed(IMPLEMENTATIONS[r.implementation].title for r in self.rows if r.fits is fits)
            for fits in (True, False)
        }
        if not titles[True]:
            outcome = (
                f"does not fit: it needs at least {min(r.needed_mib for r in self.rows) / 1024:,.1f} GiB"
            )
        elif titles[False]:
            fitting = job.contender.title if self.own.fits else titles[True]
            outcome = f"fits with {fitting}, but not with {titles[False]}"
        else:
            outcome = "fits" if job.shape.blocks else "may fit: its weights do"
        return f"Estimate: {model_label(vars(job.workload))} on {where} {outcome}."

    @property
    def summary(self) -> list[str]:
        """What the job costs today, and what the expert and the callback save. Each is from one source."""
        lineup, tokens = LINEUPS.get(self.question.job.contender.method), self.question.tokens
        by_name = {
            row.implementation: (row, twin) for row, twin in zip(self.rows, self.estimated, strict=True)
        }
        stocks = by_name.get(lineup.stock if lineup else "", (self.own, self.own))
        what, lines = f"{wording.count(float(f'{tokens:.4g}'))} tokens take" if tokens else "a step takes", []
        if stocks[0].step_ms and stocks[0].fits:
            lines.append(
                f"With {IMPLEMENTATIONS[stocks[0].implementation].title}, {what} {_spent(stocks[0])}."
            )
        for name in (name for name in lineup[1:] if name in by_name) if lineup else ():
            contender, is_alike = IMPLEMENTATIONS[name], stocks[0].time_source == by_name[name][0].time_source
            stock, row = (pair[0 if is_alike else 1] for pair in (stocks, by_name[name]))
            if not (row.fits and row.step_ms and stock.step_ms):
                continue
            how = "Tuning it by hand" if contender.tuned else contender.options.callback
            if not stock.fits:
                lines.append(f"{how} makes it fit, and {what} {_spent(row)}.")
            elif row.step_ms < stock.step_ms:
                gain = f"saves {_spent(stock, row)}:" if is_alike else "is estimated to be"
                lines.append(f"{how} {gain} {stock.step_ms / row.step_ms:.1f}× as fast.")
            else:
                lines.append(f"{how} saves no time here.")
        return lines

    @property
    def choice(self) -> str:
        """Where there were several GPUs."""
        if not (self.chose and self.ways):
            return ""
        (row, _, lines), is_priced = self.ways[0], self.ways[0].row.cost is not None
        spent = f": {_spent(row)}{'' if row.hours else ' a step'}" if row.step_ms else ""
        settings = "; ".join(lines) or "your settings"
        text = f"The {'cheapest' if is_priced else 'fastest'} is {row.gpu}{spent}, with {settings}."
        return f"{text} It does not fit on {wording.listed(self.unfit)}." if 0 < len(self.unfit) < 6 else text

    @property
    def assumptions(self) -> list[str]:
        return [*self.question.notes, *self._about_the_job(), *self._about_the_time()]

    def _about_the_job(self) -> Iterator[str]:
        question, job = self.question, self.question.job
        work, recipe = job.workload, question.recipe
        if not job.shape.blocks:
            yield "Only this model's parameter count is known, so adapters and activations are left out."
        if job.shape.has_vision_tower:
            yield "Its vision tower is left out: these figures are for the language model, on text."
        if question.gpu.is_before_ampere:
            yield (
                f"{question.gpu.name} has neither bf16 nor flash attention. Train in fp16 "
                "(fp16: true, bf16: false), as this plan does wherever bf16 was asked for."
            )
        if work.quantization == NF4 and "upcast" not in question.given:
            yield "If your script calls prepare_model_for_kbit_training, give --upcast: it needs more memory."
        if padding := work.lengths != FULL_LENGTH and work.examples.padding:
            yield f"{padding:.0%} of a batch is padding. Tokens are the real ones."
        if job.objective == DPO:
            yield "DPO: a batch counts pairs, and the reference is the same model without its adapter."
        if work.rank and not job.can_fuse:
            needs = ["--fsdp2, or --zero 0, 1 or 2"] if job.layout.zero == 3 and not job.layout.fsdp2 else []
            if job.layout.tp > 1:
                needs.append("--tp 1")
            remedy = wording.listed(needs)
            yield f"Nothing fuses under ZeRO-3, FSDP1 or tensor parallelism. Fusing needs {remedy}."
        if work.phase == "gradient":
            yield "The gradient phase has no optimizer state; the step phase adds it."
        if kinds := job.layout.kinds():
            yield f"Unchecked: no measured peak has {' with '.join(sorted(kinds))}."
        if job.layout.num_gpus > 1:
            yield "GPUs are taken to scale perfectly: their communication takes no time."
        if recipe:
            yield "The recipe is NVIDIA Megatron-Bridge's. By default, ZeRO-1 and checkpointing are assumed."
        if recipe and recipe["alias_of"]:
            yield f"It is an alias of {recipe['alias_of']}, and has no measurement on {recipe['gpu']}."

    def _about_the_time(self) -> Iterator[str]:
        yield from self.on_stored_results
        if not self.own.step_ms:
            yield wording.why_no_time(self.timed)
            return
        if self.own.time_source == BY_MFU:
            yield f"The time of {self.own.implementation} is from {self.time_basis}."
        if any(wording.is_wide(row.step_range_ms) for row in self.rows):
            yield "Where a time is a range, the host's CPU may set the pace, and a larger batch is cheap."
        if any(row.time_source == ESTIMATED for row in self.rows):
            yield accuracy.error_of(self.timed)

    @property
    def time_basis(self) -> str | None:
        if self.own.time_source == BY_MFU and self.question.mfu:
            return f"an MFU of {100 * self.question.mfu:g}%, as you set it"
        if self.own.run_id:
            return f"run {self.own.run_id}, a stored result of this job"
        return "arithmetic, priced by the data sheet" if self.own.step_ms else None

    def fields(self) -> dict[str, Any]:
        """Everything, for JSON."""
        question, own, job = self.question, self.own, self.question.job
        complete, fewest = bool(job.shape.blocks), search.fewest_gpus(question)
        parts, checked = self.timed.memory_mib, accuracy.memory_checks(job)
        cards = sorted(catalog.gpus().values(), key=lambda gpu: (gpu.memory_mib, gpu.name))
        return {
            "kind": "estimate",
            **asdict(job.workload),
            "rank": job.workload.rank or None,
            "method": job.contender.method,
            "objective": job.objective,
            **asdict(job.layout),
            "recipe": question.recipe and question.recipe["name"],
            "parameters": round(job.shape.params),
            **asdict(own),
            "peak_is_lower_bound": not complete,
            **{f"{part}_mib": mib if mib or complete else None for part, mib in parts.items()},
            "fewest_gpus": fewest and fewest.num_gpus,
            "fewest_gpus_layout": fewest and fewest.label(),
            "largest_rank": search.largest_setting(question, "rank")
            if complete and job.workload.rank
            else None,
            "longest_seq_len": search.largest_setting(question, "seq_len") if complete else None,
            "memory_checked": bool(checked),
            "memory_error": accuracy.spread(checked),
            "memory_checked_on": ", ".join(sorted({check.traits.gpu for check in checked})) or None,
            "tflops_per_gpu": own.step_ms and job.gflop / job.layout.sharers / own.step_ms,
            "tokens": question.tokens,
            "mean_seq_len": job.mean_seq_len,
            "gpu_hours": own.hours and own.hours * job.layout.num_gpus,
            "time_basis": self.time_basis,
            "time_basis_run_id": own.run_id,
            "time_basis_implementation": own.time_source and own.implementation,
            "time_error": own.step_range_ms and accuracy.spread(accuracy.like(self.timed)),
            "verdict": self.verdict,
            "notes": self.assumptions,
            "side_by_side": list(map(asdict, self.rows)),
            "fits_on": [found.gpu.name for found in estimate_on(job, cards) if found.fits],
            "ways": [asdict(way.row) | {"changes": way.changes, "lines": way.lines} for way in self.ways],
            "changes": [
                asdict(way.row) | {"changes": way.changes, "lines": way.lines} for way in self.changes
            ],
        }


def answer(question: Question, measurements: Sequence[Measurement] = ()) -> Answer:
    ways, chose, taken, notes = search.ways(question), question.chooses, None, set[str]()
    unfit = [gpu.name for gpu in question.gpus if all(way.row.gpu != gpu.name for way in ways)]
    gpu = max(question.gpus, key=lambda gpu: gpu.memory_mib)
    if chose and ways:
        gpu = catalog.gpus()[ways[0].row.gpu]
        # Settings that are best for one implementation would be unfair to the others.
        if not estimate(question.job, gpu).fits:
            question, taken = question.changed(ways[0].changes), ways[0]
    question = replace(question, job=question.job.on(gpu), gpus=(gpu,))
    timed, *sides = (estimate(job, gpu) for job in (question.job, *question.job.side_by_side()))
    own, *rows = (
        search.row_of(each, question, search.known_time(each, question, measurements, notes))
        for each in (timed, *sides)
    )
    estimated, changes = [search.row_of(each, question) for each in sides], search.changes(question)
    shown = ways[: search.WAYS_SHOWN]
    return Answer(question, taken, own, rows, shown, changes, timed, estimated, chose, unfit, sorted(notes))


def _spent(row: Row, less: Row | None = None) -> str:
    """Time and money, or how much more of them than in another row."""

    def figure(name: str) -> float:
        return float((getattr(row, name) or 0) - (getattr(less, name, 0) or 0))

    time = wording.duration(3600 * figure("hours") or figure("step_ms") / 1000)
    return time if row.cost is None else f"{time} and {figure('cost'):,.2f} in GPU rent"
