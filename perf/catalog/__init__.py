"""The models and GPUs that are known by name, read from data/catalog."""

import csv
import tomllib
from dataclasses import dataclass
from functools import cache
from typing import Any

from perf import paths


@dataclass(frozen=True)
class CatalogModel:
    hub_id: str
    model_type: str
    config: dict[str, Any]
    dora_modules: int | None
    dora_params: int | None


@cache
def models() -> dict[str, CatalogModel]:
    entries = tomllib.loads((paths.CATALOG / "models.toml").read_text(encoding="utf-8"))
    return {
        name: CatalogModel(
            hub_id=entry.pop("hub_id"),
            model_type=entry.pop("model_type"),
            dora_modules=entry.pop("dora_modules", None),
            dora_params=entry.pop("dora_params", None),
            config=entry,
        )
        for name, entry in entries.items()
    }


def gpu_name(device_name: str) -> str:
    """The short name of what the driver calls `device_name`. Only an exact match counts: H20 is not H200."""
    with (paths.CATALOG / "gpus.csv").open(encoding="utf-8", newline="") as file:
        known = {row["device_name"]: row["gpu"] for row in csv.DictReader(file)}
    return known.get(device_name, device_name.removeprefix("NVIDIA ").removeprefix("GeForce "))
