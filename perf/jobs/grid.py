"""A sweep's file, expanded into cells."""

import hashlib
import json
import math
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from perf import catalog, paths
from perf.errors import InputError, unknown_name
from perf.spec.request import SETTINGS, Device, Request, plan_for
from perf.spec.setting import flags_of

MAX_CELLS = 2000
KINDS = {name: setting.kind for name, setting in SETTINGS.items()} | {"gpu": str}
WANTED = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}
ANY_GPU = Device("cuda", "any", 80_000, "bf16")


@dataclass(frozen=True)
class Cell:
    sweep: str
    request: Request = field(hash=False)
    gpu: str | None = None  # None takes a machine's default device

    def arguments(self) -> list[str]:
        return flags_of(self.request)

    def label(self) -> str:
        return " ".join(self.arguments()) + (f" on {self.gpu}" if self.gpu else "")

    def file(self) -> Path:
        """Named after the cell, so it is finished exactly when this exists, and cannot be stored twice."""
        identity = json.dumps([self.sweep, self.request, self.gpu], sort_keys=True)
        return paths.results_dir() / f"sweep-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.parquet"


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(paths.SWEEPS.glob("*.toml"))}


def load(file: Path, name: str | None = None) -> list[Cell]:
    """`file` may be the name of a shipped sweep."""
    file = file if file.exists() else shipped().get(str(file), file)
    try:
        return parse(file.read_text(encoding="utf-8-sig"), file.stem, name)
    except OSError as error:
        raise InputError(
            f"{file} cannot be read: {error.strerror}. Shipped sweeps: {', '.join(shipped())}."
        ) from error
    except (UnicodeError, InputError) as error:
        raise InputError(f"{file} cannot be used: {error}") from error


def parse(text: str, default_name: str, name: str | None = None) -> list[Cell]:
    """Top-level keys hold for every [[grid]], which may override them. A list is an axis."""
    try:
        shared = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"It is not TOML: {error}") from error
    own_name, grids = shared.pop("name", default_name), shared.pop("grid", [{}])
    grids = [grids] if isinstance(grids, dict) else grids
    if not isinstance(grids, list) or not grids or not all(isinstance(grid, dict) for grid in grids):
        raise InputError("grid must be one or more [[grid]] tables.")
    axes = [_axes(shared) | _axes(grid) for grid in grids]
    if not all(axes):
        raise InputError('It sets nothing. Give at least a model, as in model = ["SmolLM2-135M"].')
    if (size := sum(math.prod(map(len, grid.values())) for grid in axes)) > MAX_CELLS:
        raise InputError(f"It has {size:,} cells, and the limit is {MAX_CELLS:,}.")
    return list(dict.fromkeys(cell for grid in axes for cell in _cells(name or str(own_name), grid)))


def _axes(table: Mapping[str, Any]) -> dict[str, list[Any]]:
    axes = {}
    for key, given in table.items():
        if (name := key.lower().replace("-", "_")) not in KINDS:
            raise unknown_name("setting", key, KINDS)
        values = given if isinstance(given, list) else [given]
        for value in values or [given]:
            if type(value) is not KINDS[name] and (type(value), KINDS[name]) != (int, float):
                raise InputError(f"{key} takes {WANTED[KINDS[name]]} or a list of them, not {value!r}.")
        # The implementations meet in every cell: that is what makes a speedup.
        axes[name] = [",".join(values)] if name == "impl" else values
    return axes


def _cells(sweep: str, axes: Mapping[str, list[Any]]) -> Iterator[Cell]:
    for values in product(*axes.values()):
        flags = dict(zip(axes, values, strict=True))
        gpu = flags.pop("gpu", None)
        try:
            request = Request(**flags)
            plan_for(request, ANY_GPU)
        except InputError as error:
            raise InputError(f"In the cell {' '.join(flags_of(flags))}: {error}") from error
        yield Cell(sweep, request, gpu and ("cpu" if gpu.lower() == "cpu" else catalog.gpu_name(gpu)))
