"""Running a sweep's unfinished cells, and storing each as it ends."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from perf.bench.progress import Progress
from perf.errors import InputError
from perf.estimate.wording import counted
from perf.jobs import worker
from perf.jobs.finished import CellRun, finished
from perf.jobs.grid import Cell
from perf.store.files import write_run
from perf.workload.request import Device

Line = dict[str, Any]
Runner = Callable[[Sequence[Cell]], Iterable[tuple[Cell, worker.Outcome]]]
STORED, EARLIER, FAILED, WAITING = "stored", "stored earlier", "failed", "to run"


def listing(cells: Sequence[Cell]) -> list[Line]:
    runs = finished(cells)
    return [_line(cell, EARLIER, runs[cell]) if cell in runs else _line(cell, WAITING) for cell in cells]


def size(lines: Sequence[Line]) -> str:
    done = sum(line["outcome"] == EARLIER for line in lines)
    return f"{counted(len(lines), 'cell')}: {done} finished, {len(lines) - done} to run."


def run(cells: Sequence[Cell], runner: Runner, progress: Progress) -> list[Line]:
    """A line for each cell. One that stored nothing is tried again by the next call."""
    lines = dict(zip(cells, listing(cells), strict=True))
    todo = [cell for cell in cells if lines[cell]["outcome"] == WAITING]
    ended, progress.total = len(cells) - len(todo), len(cells)
    progress.advance(ended)
    progress.stage(f"{ended} of {len(cells)} cells have ended")
    for cell, outcome in runner(todo) if todo else ():
        lines[cell] = (
            _line(cell, FAILED, message=outcome) if isinstance(outcome, str) else _store(cell, outcome)
        )
        if lines[cell]["outcome"] == FAILED:
            progress.say(f"Failed: {cell.label()}: {lines[cell]['message']}")
        ended += 1
        progress.advance(1)
        progress.stage(f"{ended} of {len(cells)} cells have ended")
    return list(lines.values())


def locally(cells: Sequence[Cell]) -> Iterator[tuple[Cell, worker.Outcome]]:
    """A thread for each device. They are daemons, so that an interrupt does not wait for their cells."""
    devices, waiting, lock = worker.devices(), list(cells), threading.Lock()
    ended: queue.SimpleQueue[tuple[Cell, worker.Outcome]] = queue.SimpleQueue()

    def serve(device: Device) -> None:
        while True:
            with lock:
                cell = next((cell for cell in waiting if device in worker.suited(devices, cell.gpu)), None)
                if cell is None:
                    return
                waiting.remove(cell)
            ended.put((cell, worker.measure(cell.arguments(), device.name)))

    for cell in cells:
        if not worker.suited(devices, cell.gpu):
            ended.put((cell, worker.measure(cell.arguments(), cell.gpu)))  # which says so
    for device in devices:
        threading.Thread(target=serve, args=(device,), daemon=True).start()
    return (ended.get() for _ in cells)


def _store(cell: Cell, parquet: bytes) -> Line:
    table = pq.read_table(pa.BufferReader(parquet))
    tags = [[*(entries or []), ("sweep", cell.sweep)] for entries in table["tags"].to_pylist()]
    table = table.set_column(table.column_names.index("tags"), "tags", pa.array(tags, table["tags"].type))
    try:
        write_run(table, cell.file().parent, cell.file().stem)
    except OSError as error:
        raise InputError(
            f"A result could not be stored, so the sweep stops; it can resume: {error}"
        ) from error
    stored = CellRun.of(table.to_pylist())
    return _line(cell, FAILED if stored.troubles else STORED, stored)


def _line(cell: Cell, outcome: str, stored: CellRun | None = None, message: str | None = None) -> Line:
    return {
        "cell": cell.label(),
        "outcome": outcome,
        "run_id": stored and stored.run_id,
        "message": stored.troubles if stored else message,
    }
