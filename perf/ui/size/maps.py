"""Speedups as heat maps, which are HTML tables whose cells are links."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import NamedTuple

import polars as pl

from perf import catalog
from perf.errors import InputError
from perf.estimate import pricing
from perf.ui import comparisons, job, size
from perf.ui.kit import link, markup, report
from perf.workload.setting import Row
from perf.workload.settings import tokens_label

GAIN, LOSS = "20, 149, 140", "214, 69, 65"
FULL_COLOR_AT = 5.0
MAX_ROWS, MAX_COLUMNS = 20, 10


class Cell(NamedTuple):
    target: tuple[str, Row]
    figure: str = ""
    detail: str = ""  # a cell without one is a gap
    shade: str = "none"
    is_stored: bool = False


def draw_models_by_gpus(reading: job.Reading, linked: job.LinkedJob) -> list[Row]:
    """The job on other models and GPUs. A stored result takes its estimate's place. Returns what it drew."""
    work = linked.question.job.workload
    found = size.of_fusing(size.stored_results(reading, rank=[work.rank], seq_len=[work.seq_len]))
    stored = {(catalog.find(row["model"]), row["gpu"]): row for row in reversed(found)}
    names = {*job.POPULAR_GPUS, linked.hardware, *(gpu for _, gpu in stored)}
    gpus = [
        gpu.name for gpu in sorted(pricing.priced_gpus(), key=lambda g: g.memory_mib) if gpu.name in names
    ]
    jobs = {catalog.find(work.model) or work.model: linked}
    for model in [*job.POPULAR_MODELS, *(model for model, gpu in stored if gpu in catalog.gpus())]:
        with suppress(InputError):  # it lacks the job's layers
            if model and model not in jobs:
                jobs[model] = job.resolve(
                    {**linked.flags, "model": model}, None, linked.ours, linked.baseline
                )
    rows = {(model, row["gpu"]): row for model, each in jobs.items() for row in each.comparisons(gpus=gpus)}
    rows = {key: stored.get(key, estimated) for key, estimated in rows.items()}
    _draw("Model", {key: _cell(row) for key, row in rows.items()})
    return list(rows.values())


def draw_ranks_by_lengths(rows: Sequence[Row]) -> None:
    """Of one implementation's stored results, the newest first."""
    cells = {(row["rank"], row["seq_len"]): _cell(row) for row in reversed(rows)}
    ranks, lengths = (sorted(set(side)) for side in zip(*cells, strict=True))
    flags, pasted = job.of_row(rows[0])

    def gap(rank: int, seq_len: int) -> Cell:
        query = job.FORM.as_parameters(flags | {"rank": rank, "seq_len": seq_len})
        return Cell(("run", {**rows[0]["target"][1], **query, job.PASTED: pasted}))

    sizes = product(ranks[:MAX_ROWS], lengths[:MAX_COLUMNS])
    _draw("Rank", {(str(r), tokens_label(t)): cells.get((r, t)) or gap(r, t) for r, t in sizes})


def _cell(row: Row) -> Cell:
    """An estimate's moves the controls to it."""
    is_stored, speedup = "estimate" not in row, row["speedup"]
    cell = Cell(row["target"] if is_stored else ("size", row["target"][1]), is_stored=is_stored)
    if not speedup:
        only_fused = (row["status"], row["baseline_status"]) == ("ok", "oom")
        return cell._replace(detail="fits only when fused" if only_fused else comparisons.figure(row))
    strength = 0.12 + 0.45 * min(1, abs(math.log(speedup, FULL_COLOR_AT)))
    return cell._replace(
        figure=comparisons.figure(row),
        detail=", ".join(filter(None, [row["origin"], row["interval"]])),
        shade=f"rgba({GAIN if speedup >= 1 else LOSS}, {strength:.2f})",
    )


def _draw(corner: str, cells: Mapping[tuple[str, str], Cell]) -> None:
    """`cells` has one for every row and column, in their order."""
    rows, columns = (list(dict.fromkeys(side)) for side in zip(*cells, strict=True))
    plain = {column: [" ".join(cells[row, column][1:3]).strip() for row in rows] for column in columns}
    urls = dict(zip(cells, link.urls(cell.target for cell in cells.values()), strict=True))
    drawn = markup.templates.heat_map(corner, rows, columns, cells, urls)
    report.html(drawn, pl.DataFrame({corner: rows, **plain}))
