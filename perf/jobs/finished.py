"""Which cells of a sweep the store already holds."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from perf import catalog, paths
from perf.errors import InputError
from perf.estimate.admission import admit
from perf.jobs import worker
from perf.jobs.grid import FILE_PREFIX, Cell
from perf.store import folder
from perf.workload.request import Device, gpu_device, plan_for

COLUMNS = ["file", "run_id", "command", "gpu", "tags", "implementation", "status"]


class CellRun(NamedTuple):
    """What a cell stored."""

    run_id: str
    sweep: str | None
    gpu: str
    command: str
    troubles: str | None  # its implementations that gave no time, with their statuses

    @classmethod
    def of(cls, rows: Sequence[dict[str, Any]]) -> "CellRun":
        troubles = [f"{row['implementation']}: {row['status']}" for row in rows if row["status"] != "ok"]
        first = rows[0]
        return cls(
            first["run_id"],
            dict(first["tags"] or ()).get("sweep"),
            first["gpu"] or "",
            first["command"] or "",
            ", ".join(troubles) or None,
        )


def finished(cells: Sequence[Cell]) -> dict[Cell, CellRun]:
    """A cell's own file, if it can be read; or else a run of the same sweep that measured the same thing.

    A file is named after the settings as they were written, so naming a default leads to another name.
    """
    store = paths.results_dir()
    runs = dict(_cell_runs(store, frozenset(folder.find(store).items())))
    found = {cell: runs.pop(file) for cell in cells if (file := cell.file()) in runs}
    sweeps = {cell.sweep for cell in cells}
    spare = {(run.sweep, run.gpu, _meaning(run.command)): run for run in runs.values() if run.sweep in sweeps}
    if spare and (unfound := [cell for cell in cells if cell not in found]):
        devices = [_device(gpu) for gpu in sorted({run.gpu for run in spare.values()})]
        for cell in unfound:
            keys = ((cell.sweep, gpu, _meaning(command)) for gpu, command in _commands(cell, devices))
            if run := next(filter(None, map(spare.get, keys)), None):
                found[cell] = run
    return found


@lru_cache(maxsize=1)
def _cell_runs(store: Path, stamps: frozenset[tuple[str, str]]) -> dict[Path, CellRun]:
    """By file. Those in subfolders are other people's."""
    names = [file for file, _ in stamps if file.startswith(str(store / FILE_PREFIX))]
    tables = folder.read(names, {})
    if len(names) >= folder.FILES_WORTH_CACHING:
        tables = folder.read_through_cache(dict(stamps), store / folder.CACHE_NAME, {})
    by_file: dict[str, list[dict[str, Any]]] = {}
    for table in tables:
        wanted = pc.is_in(table["file"], pa.array(names))
        for row in table.select(COLUMNS).filter(wanted).to_pylist():
            by_file.setdefault(row["file"], []).append(row)
    return {Path(file): CellRun.of(rows) for file, rows in by_file.items() if Path(file).parent == store}


def _meaning(command: str) -> tuple[str, ...]:
    """Without what does not change a measurement: the order of lists, a card's number, and 0.0 for 0."""
    words = f"{command.partition(' --device ')[0]} ".replace(" 0.0 ", " 0 ").split()
    return tuple(",".join(sorted(word.split(","))) for word in words)


def _device(gpu: str) -> Device | None:
    """None if its defaults are not known, as for another machine's CPU."""
    if gpu in catalog.gpus():
        return gpu_device(gpu)
    return next((device for device in _local_devices() if device.gpu == gpu), None)


def _local_devices() -> list[Device]:
    try:
        return worker.devices()
    except InputError:  # a machine that only hands out cells needs no PyTorch
        return []


def _commands(cell: Cell, devices: Sequence[Device | None]) -> Iterator[tuple[str, str]]:
    """What the cell would run, with every setting spelled out, on each device that it may go to."""
    for device in filter(None, devices):
        rivals = _local_devices() if device.name == "cpu" else []  # a CPU is the default only without a GPU
        if device in worker.suited([device, *rivals], cell.gpu):
            with suppress(InputError):
                yield device.gpu, admit(plan_for(cell.request, device)).command()
