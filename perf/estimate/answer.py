"""The answer of `plan` and the Plan page: a verdict, a row for each implementation, and what was assumed."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from perf import catalog
from perf.estimate import accuracy, search, wording
from perf.estimate.estimator import Estimate, estimate, estimate_on
from perf.estimate.job import BASELINE, DPO, LORA
from perf.estimate.question import Question
from perf.estimate.search import BY_MFU, ESTIMATED, Measurement, Row, Timer, Way
from perf.workload.implementations import IMPLEMENTATIONS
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
    timed: Estimate  # at the mean length
    on_stored_results: list[str]
    kernels_have_run: bool  # ours, on any GPU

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
            outcome = f"fits with {titles[True]}, but not with {titles[False]}"
        else:
            outcome = "fits" if job.shape.blocks else "may fit: its weights do"
        return f"Estimate: {model_label(vars(job.workload))} on {where} {outcome}."

    @property
    def summary(self) -> list[str]:
        """What the job costs today, and then what fusing saves."""
        is_dora, tokens = self.question.job.method.is_dora, self.question.tokens
        rows = [row for row in self.rows if IMPLEMENTATIONS[row.implementation].is_dora == is_dora]
        stock = next((row for row in rows if row.implementation in (BASELINE, LORA)), self.own)
        title, lines = IMPLEMENTATIONS[stock.implementation].title, []
        what = f"{wording.count(tokens)} tokens take" if tokens else "a step takes"
        if stock.step_ms and stock.fits:
            lines.append(f"With {title}, {what} {_spent(stock)}.")
        for row in rows:
            method = IMPLEMENTATIONS[row.implementation]
            if not (
                method.own_backend and method.reuses_norms and row.fits and row.step_ms and stock.step_ms
            ):
                continue
            callback = wording.callback(method.dropout == "adapter")
            if not stock.fits:
                lines.append(f"With {callback} it fits, and {what} {_spent(row)}.")
            elif row.step_ms < stock.step_ms:
                lines.append(
                    f"{callback} saves {_spent(stock, row)}: {stock.step_ms / row.step_ms:.1f}× as fast."
                )
            else:
                lines.append(f"{callback} saves no time here.")
        return lines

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
        if work.upcast and work.quantization == NF4:
            yield "This takes your script to call prepare_model_for_kbit_training. If not, give --no-upcast."
        if padding := work.lengths != FULL_LENGTH and work.examples.padding:
            yield f"{padding:.0%} of a batch is padding, which the fused rows skip. Tokens are the real ones."
        if job.objective == DPO:
            yield "DPO: a batch counts pairs, and the reference is the same model without its adapter."
        if work.rank and not job.can_fuse:
            needs = ["--zero 0, 1 or 2"] if job.layout.zero == 3 else []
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
        if self.own.step_range_ms is None:
            yield f"The times are from {self.time_basis}."
        elif any(wording.is_wide(row.step_range_ms) for row in self.rows):
            yield "Where a time is a range, the host's CPU may set the pace, and a larger batch is cheap."
        scaled = [row for row in self.rows if row.time_source == BY_MFU and row != self.own]
        if scaled or any(row.time_source == ESTIMATED for row in self.rows):
            yield accuracy.error_of(self.timed, self.kernels_have_run)

    @property
    def time_basis(self) -> str | None:
        if self.own.time_source == BY_MFU and self.question.mfu:
            return f"an MFU of {100 * self.question.mfu:g}%, as you set it. Estimates are scaled to it"
        if self.own.run_id:
            return f"run {self.own.run_id}, a stored result of this job. Estimates are scaled to it"
        return "arithmetic, priced by the data sheet" if self.own.step_ms else None

    def fields(self) -> dict[str, Any]:
        """Everything, for JSON."""
        question, own, job = self.question, self.own, self.question.job
        complete, fewest = bool(job.shape.blocks), search.fewest_gpus(question)
        parts, checked = estimate(job, question.gpu).memory_mib, accuracy.memory_checks(job)
        cards = sorted(catalog.gpus().values(), key=lambda gpu: (gpu.memory_mib, gpu.name))
        return {
            "kind": "estimate",
            **asdict(job.workload),
            "rank": job.workload.rank or None,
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
            "tflops_per_gpu": own.step_ms and self.timed.job.gflop / own.step_ms,
            "tokens": question.tokens,
            "mean_seq_len": question.mean_seq_len,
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


def answer(
    question: Question, measurements: Sequence[Measurement] = (), kernels_have_run: bool = False
) -> Answer:
    timer, taken = Timer(question, measurements), None
    ways, gpu = search.ways(question, timer), max(question.gpus, key=lambda gpu: gpu.memory_mib)
    if question.chooses and ways:
        gpu = catalog.gpus()[ways[0].row.gpu]
        # Settings that are best for one implementation would be unfair to the others.
        if not estimate(question.job, gpu).fits:
            question, taken = question.changed(ways[0].changes), ways[0]
    question = replace(question, job=question.job.on(gpu), gpus=(gpu,))
    rows = [row for each in question.job.side_by_side() for row in timer.rows(each, [gpu])]
    (own,), timed = timer.rows(question.job, [gpu]), estimate(question.at_mean_length(question.job), gpu)
    changes = search.changes(question, timer)
    return Answer(question, taken, own, rows, ways, changes, timed, sorted(timer.notes), kernels_have_run)


def _spent(row: Row, less: Row | None = None) -> str:
    """Time and money, or how much more of them than in another row."""

    def figure(name: str) -> float:
        return float((getattr(row, name) or 0) - (getattr(less, name, 0) or 0))

    time = wording.duration(3600 * figure("hours") or figure("step_ms") / 1000)
    return time if row.cost is None else f"{time} and {figure('cost'):,.2f} in GPU rent"
