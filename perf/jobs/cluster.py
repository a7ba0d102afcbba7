"""A sweep on Dask distributed. Workers offer their devices as resources, and Dask places the cells."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from perf.errors import InputError
from perf.jobs import worker
from perf.jobs.grid import Cell

try:
    import dask
    import distributed
except ImportError as error:
    raise InputError("--scheduler needs Dask, the cluster extra: pip install distributed") from error

POLL_SECONDS = 0.5
CONNECT_SECONDS = 10
# Every cell takes one of these too, so a worker never runs more cells than it has devices.
ANY_DEVICE = "dorabench device"


def _resource(gpu: str | None) -> str:
    return ANY_DEVICE if gpu is None else f"dorabench {gpu}"


def _offer() -> dict[str, int]:
    """Runs on a worker."""
    own = worker.suited(worker.devices(), None)
    names = [name for device in own for name in (None, device.gpu, *["cpu"] * (device.name == "cpu"))]
    return dict(Counter(map(_resource, names)))


def _measure(arguments: list[str], gpu: str | None) -> worker.Outcome:
    """Runs on a worker. Dask's nanny holds numerical libraries to one thread, but a cell has the machine."""
    nannys = dask.config.get("distributed.nanny.pre-spawn-environ") if distributed.get_worker().nanny else {}
    limits = [name for name, value in nannys.items() if name.endswith("_NUM_THREADS") and str(value) == "1"]
    return worker.measure(arguments, gpu, unset=limits)


async def _advertise(dask_worker: Any) -> dict[str, int]:
    offer = await asyncio.to_thread(_offer)  # the worker must go on answering its scheduler
    await dask_worker.set_resources(**offer)
    return offer


def on_cluster(
    address: str, wait_seconds: float, cells: Sequence[Cell]
) -> Iterator[tuple[Cell, worker.Outcome]]:
    """Cells go out only as devices come free, so that workers which join later get their share.

    This polls, where `as_completed` would wait for ever: Dask does not look at a waiting task again when a
    worker that is already there offers a resource.
    """
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address}: {error}") from error
    offers: dict[str, Any] = {}
    waiting, running = list(cells), dict[Cell, Any]()
    last_served = dict.fromkeys((cell.gpu for cell in cells), time.monotonic())
    with client:
        while waiting or running:
            earlier = set(offers)
            capacity = _census(client, offers, address)
            # Dask moves a dead worker's cell only to one that had already said what it offers.
            placed = set(chain(*client.processing().values())) if earlier - offers.keys() else None
            for cell, future in list(running.items()):
                if future.done():
                    del running[cell]
                    yield cell, _outcome(future)
                elif placed is not None and future.key not in placed:
                    running.pop(cell).cancel()
                    waiting.insert(0, cell)

            last_served |= {gpu: time.monotonic() for gpu in last_served if capacity[_resource(gpu)]}
            for cell in list(waiting):
                needs = dict.fromkeys((ANY_DEVICE, _resource(cell.gpu)), 1)
                if sum(other.gpu == cell.gpu for other in running) < capacity[_resource(cell.gpu)]:
                    running[cell] = client.submit(
                        _measure, cell.arguments(), cell.gpu, resources=needs, pure=False
                    )
                    waiting.remove(cell)
                elif (
                    not capacity[_resource(cell.gpu)]
                    and time.monotonic() - last_served[cell.gpu] >= wait_seconds
                ):
                    waiting.remove(cell)
                    yield cell, _unserved(cell, offers, wait_seconds)
            time.sleep(POLL_SECONDS)


def _census(client: Any, offers: dict[str, Any], address: str) -> Counter[str]:
    """Brings `offers` up to date: each worker's resources, or the error that it gave."""
    try:
        present = client.nthreads()
    except (OSError, RuntimeError, AttributeError) as error:
        raise InputError(f"The scheduler at {address} is gone. Run the sweep again to resume it.") from error
    for gone in offers.keys() - present.keys():
        del offers[gone]
    if joined := [name for name in present if name not in offers]:
        with suppress(OSError):  # one left again; the others are asked in the next round
            offers |= client.run(_advertise, workers=joined, on_error="return")
    return sum((Counter(offer) for offer in offers.values() if isinstance(offer, dict)), Counter())


def _outcome(future: Any) -> worker.Outcome:
    try:
        return future.result()
    except Exception as error:  # whatever a worker or Dask raised is this cell's failure alone
        return f"{type(error).__name__}: {error}"


def _unserved(cell: Cell, offers: dict[str, Any], wait_seconds: float) -> str:
    usable = [offer for offer in offers.values() if isinstance(offer, dict)]
    kinds = sorted({name.partition(" ")[2] for offer in usable for name in offer if name != ANY_DEVICE})
    errors = sorted({repr(offer) for offer in offers.values() if not isinstance(offer, dict)})
    return (
        f"No worker offered {cell.gpu or 'a device'} within {wait_seconds:g} s. "
        "Workers have: "
        f"{', '.join(kinds) or 'nothing'}.{''.join(f' A worker failed with {e}.' for e in errors)}"
    )
