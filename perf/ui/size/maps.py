"""Speedups as heat maps, which are HTML tables whose cells are links."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import polars as pl

from perf import catalog
from perf.errors import InputError
from perf.estimate import pricing
from perf.ui import comparisons, job, size
from perf.ui.kit import link, markup, report
from perf.ui.kit.text import interval
from perf.workload.setting import Row
from perf.workload.settings import tokens_label

GAIN, LOSS = "20, 149, 140", "214, 69, 65"
FULL_COLOR_AT = 5.0
MAX_ROWS, MAX_COLUMNS = 20, 10


class Cell(NamedTuple):
    url: str
    figure: str = ""
    detail: str = ""  # a cell with neither is a gap
    shade: str = "none"
    is_stored: bool = False


def draw_models_by_gpus(reading: job.Reading, linked: job.LinkedJob) -> list[Row]:
    """The job on other models and GPUs. A stored result takes its estimate's place. Returns what it drew."""
    work = linked.question.job.workload
    stored = size.ours(size.stored_results(reading, rank=[work.rank], seq_len=[work.seq_len]))
    rows = {
        (catalog.find(r["model"]) or r["model"], r["gpu"]): r
        for r in reversed(stored)
        if r["gpu"] in catalog.gpus()
    }
    names = {*job.POPULAR_GPUS, linked.hardware, *(gpu for _, gpu in rows)}
    gpus = sorted((gpu for gpu in pricing.priced_gpus() if gpu.name in names), key=lambda gpu: gpu.memory_mib)
    jobs = {catalog.find(work.model) or work.model: linked}
    for model in dict.fromkeys(
        [*job.POPULAR_MODELS, *(model for model, _ in rows if model in catalog.configs())]
    ):
        with suppress(InputError):  # it lacks the job's layers
            if model not in jobs:
                flags = {**linked.flags, "model": model}
                jobs[model] = job.resolve(flags, "adapter", None, [linked.ours or ""], linked.baseline)
    estimated = {
        (model, row["gpu"]): row for model, each in jobs.items() for row in each.comparisons(gpus=gpus)
    }
    rows = {key: rows.get(key, row) for key, row in estimated.items()}
    # An estimate's cell moves the controls to it.
    targets = [("size", r["target"][1]) if "estimate" in r else r["target"] for r in rows.values()]
    _draw(
        "Model",
        {key: _cell(row, url) for (key, row), url in zip(rows.items(), link.urls(targets), strict=True)},
    )
    return list(rows.values())


def draw_ranks_by_lengths(rows: Sequence[Row]) -> None:
    """Of one implementation's stored results, the newest first."""
    by_size = {(row["rank"], row["seq_len"]): row for row in reversed(rows)}
    ranks, lengths = (sorted(set(side)) for side in zip(*by_size, strict=True))
    flags, pasted = job.of_row(rows[0])
    pair = {name: rows[0][name] for name in ("implementation", "baseline")}
    cells = {}
    for rank in ranks[:MAX_ROWS]:
        for seq_len in lengths[:MAX_COLUMNS]:
            row = by_size.get((rank, seq_len))
            gap = job.FORM.as_parameters(flags | {"rank": rank, "seq_len": seq_len}) | {job.PASTED: pasted}
            (url,) = link.urls([row["target"] if row else ("run", gap | pair)])
            cells[str(rank), tokens_label(seq_len)] = _cell(row, url) if row else Cell(url)
    _draw("Rank", cells)


def _cell(row: Row, url: str) -> Cell:
    is_stored, speedup = "estimate" not in row, row["speedup"]
    if not speedup:
        only_fused = (row["status"], row["baseline_status"]) == ("ok", "oom")
        return Cell(
            url, "", "fits only when fused" if only_fused else comparisons.figure(row), "none", is_stored
        )
    strength = 0.12 + 0.45 * min(1, abs(math.log(speedup, FULL_COLOR_AT)))
    detail = ", ".join(filter(None, [row["origin"], interval(row["speedup_low"], row["speedup_high"])]))
    return Cell(
        url,
        comparisons.figure(row),
        detail,
        f"rgba({GAIN if speedup >= 1 else LOSS}, {strength:.2f})",
        is_stored,
    )


def _draw(corner: str, cells: Mapping[tuple[str, str], Cell]) -> None:
    """`cells` has one for every row and column, in their order."""
    rows, columns = (list(dict.fromkeys(side)) for side in zip(*cells, strict=True))
    plain = {column: [" ".join(cells[row, column][1:3]).strip() for row in rows] for column in columns}
    report.html(
        markup.templates.heat_map(corner, rows, columns, cells), pl.DataFrame({corner: rows, **plain})
    )
