"""A sweep's file, expanded into cells."""

import hashlib
import json
import math
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from perf import catalog, paths
from perf.errors import InputError, unknown_name
from perf.workload import configs
from perf.workload.configs.file import ConfigFile
from perf.workload.request import ANY_GPU, SETTINGS, Request, plan_for
from perf.workload.setting import KIND_IN_WORDS, flags_of

MAX_CELLS = 2000
FILE_PREFIX = "sweep-"
KINDS = {name: setting.kind for name, setting in SETTINGS.items()} | {"gpu": str, "config": str}


@dataclass(frozen=True)
class Cell:
    sweep: str
    request: Request
    gpu: str | None = None  # None takes a machine's default device
    reading: str | None = field(default=None, compare=False)  # what its training configs gave

    def __hash__(self) -> int:
        return hash((self.sweep, self.gpu, frozenset(self.request.items())))

    def arguments(self) -> list[str]:
        return flags_of(self.request)

    def label(self) -> str:
        return " ".join(self.arguments()) + (f" on {self.gpu}" if self.gpu else "")

    def file(self) -> Path:
        """Named after the cell, so that it cannot be stored twice."""
        identity = json.dumps([self.sweep, self.request, _gpu_in_id(self.gpu)], sort_keys=True)
        digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
        return paths.results_dir() / f"{FILE_PREFIX}{digest}.parquet"


def _gpu_in_id(gpu: str | None) -> str | None:
    """Cells finished on Tesla cards before the catalog gave those a short name, and must stay finished."""
    known = catalog.gpus().get(gpu or "")
    return known.device_name if known and known.device_name.startswith("Tesla") else gpu


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(paths.SWEEPS.glob("*.toml"))}


def load(file: Path, name: str | None = None, config_files: Sequence[Path] = ()) -> list[Cell]:
    """`file` may be the name of a shipped sweep. The training configs fill in every cell."""
    shared = configs.load(config_files)
    file = file if file.exists() else shipped().get(str(file), file)
    try:
        return parse(file.read_text(encoding="utf-8-sig"), file.stem, name, shared, file.parent)
    except OSError as error:
        raise InputError(
            f"{file} cannot be read: {error.strerror}. Shipped sweeps: {', '.join(shipped())}."
        ) from error
    except (UnicodeError, InputError) as error:
        raise InputError(f"{file} cannot be used: {error}") from error


def parse(
    text: str,
    default_name: str,
    name: str | None = None,
    shared_configs: Sequence[ConfigFile] = (),
    folder: Path = Path(),
) -> list[Cell]:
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
    if not all(axes) and not shared_configs:
        raise InputError('It sets nothing. Give at least a model, as in model = ["SmolLM2-135M"].')
    if (size := sum(math.prod(map(len, grid.values())) for grid in axes)) > MAX_CELLS:
        raise InputError(f"It has {size:,} cells, and the limit is {MAX_CELLS:,}.")
    # As flags, a config is part of a cell's identity, and a worker does not need the file.
    named = {path: configs.load([folder / path]) for grid in axes for path in grid.get("config", [])}
    combinations = (
        dict(zip(grid, values, strict=True)) for grid in axes for values in product(*grid.values())
    )
    cells = (
        _cell(name or str(own_name), flags, [*shared_configs, *named.get(flags.pop("config", None), [])])
        for flags in combinations
    )
    return list(dict.fromkeys(cells))


def _axes(table: Mapping[str, Any]) -> dict[str, list[Any]]:
    axes = {}
    for key, given in table.items():
        if (name := key.lower().replace("-", "_")) not in KINDS:
            raise unknown_name("setting", key, KINDS)
        values = given if isinstance(given, list) else [given]
        for value in values or [given]:
            if type(value) is not KINDS[name] and (type(value), KINDS[name]) != (int, float):
                raise InputError(
                    f"{key} takes {KIND_IN_WORDS[KINDS[name]]} or a list of them, not {value!r}."
                )
        # The implementations meet in every cell: that is what makes a speedup.
        axes[name] = [",".join(values)] if name in SETTINGS and SETTINGS[name].several else values
    return axes


def _cell(sweep: str, flags: dict[str, Any], files: Sequence[ConfigFile]) -> Cell:
    gpu = flags.pop("gpu", None)
    try:
        reading = configs.apply(files, flags) if files else None
        request = Request(**(reading.flags if reading else flags))
        plan_for(request, ANY_GPU)
    except InputError as error:
        raise InputError(f"In the cell {' '.join(flags_of(flags))}: {error}") from error
    gpu = gpu and ("cpu" if gpu.lower() == "cpu" else catalog.gpu_name(gpu))
    return Cell(sweep, request, gpu, str(reading) if reading else None)
