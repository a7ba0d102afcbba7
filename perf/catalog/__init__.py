"""The models, GPUs and recipes that are known by name, read from data/catalog."""

import csv
import re
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from perf import paths

PEAK_COLUMNS = {
    "bf16": "bf16_tflops",
    "fp16": "bf16_tflops",
    "fp32": "fp32_tflops",
    **dict.fromkeys(("fp8", "fp8-cs", "fp8-mx"), "fp8_tflops"),
}


@dataclass(frozen=True)
class CatalogModel:
    hub_id: str
    also_named: list[str]
    model_type: str
    config: dict[str, Any]
    dora_modules: int | None
    dora_params: int | None


@cache
def models() -> dict[str, CatalogModel]:
    """Those that `run` can build."""
    entries = _tables("popular_models.toml") | _tables("models.toml")
    return {
        name: CatalogModel(
            hub_id=entry.pop("hub_id"),
            also_named=entry.pop("also_named", []),
            model_type=entry.pop("model_type"),
            dora_modules=entry.pop("dora_modules", None),
            dora_params=entry.pop("dora_params", None),
            config=entry,
        )
        for name, entry in entries.items()
    }


@cache
def configs() -> dict[str, dict[str, Any]]:
    """Every model whose size is known, runnable or not, as a Hugging Face config."""
    found = {name: {"model_type": entry.model_type, **entry.config} for name, entry in models().items()}
    for name, config in _tables("large_models.toml").items():
        found |= dict.fromkeys([name, *config.pop("also_named", [])], config)
    return found


@dataclass(frozen=True)
class Lengths:
    """Of a public data set's examples, in tokens."""

    percentiles: list[int]
    longest: int


@cache
def lengths() -> dict[str, Lengths]:
    return {
        row["data"]: Lengths(list(map(int, row["percentiles_5_to_95"].split())), int(row["longest"]))
        for row in csv_rows(paths.CATALOG / "lengths.csv")
    }


def find(text: str) -> str | None:
    """The entry with the shape of this name or Hugging Face id. An -Instruct model has its base's shape."""
    names = {name: name for name in configs()}
    names |= {other: name for name, entry in models().items() for other in (entry.hub_id, *entry.also_named)}
    return {_untuned(other): name for other, name in names.items()}.get(_untuned(text))


def config_of(text: str) -> dict[str, Any] | None:
    """As `find`, and also by the Hugging Face id of a model that `run` cannot build without the hub."""
    by_id = {_untuned(config["hub_id"]): config for config in configs().values() if "hub_id" in config}
    return configs().get(find(text) or "") or by_id.get(_untuned(text))


def _untuned(name: str) -> str:
    return name.strip().lower().replace("-instruct", "")


def resembling(text: str) -> str | None:
    """The runnable model that a folder or a function seems to be named after, whatever its punctuation."""

    def letters(name: str) -> str:
        return re.sub(r"instruct|meta|base|hf|[\W_]", "", name.rstrip("/").rpartition("/")[2].lower())

    known = {letters(other): name for name, entry in models().items() for other in (name, entry.hub_id)}
    return known.get(letters(text))


def model_name(text: str) -> str:
    """The name under which an import is stored, so that it meets the published rows of its model."""
    return stored_names().get(text.strip().lower(), text.strip())


@cache
def stored_names() -> dict[str, str]:
    """By lowercase spelling. The popular models are left out: a name is part of a workload's id, and theirs
    have been stored as users spelt them.
    """
    popular = _tables("popular_models.toml")
    spellings = {entry.hub_id: name for name, entry in models().items()} | {name: name for name in configs()}
    return {spelling.lower(): name for spelling, name in spellings.items() if name not in popular}


@dataclass(frozen=True)
class Gpu:
    name: str
    device_name: str
    memory_mib: int  # as the driver shows it, or else the nominal size
    bandwidth_gb_s: float  # 0 where it is unknown
    peak_tflops: dict[str, float]  # dense, by precision; only those that are known
    half_precision: str  # that it trains in
    sustained_clock: float  # as a share of the clock at which the peaks are quoted
    note: str

    @property
    def is_before_ampere(self) -> bool:
        """Such a card has neither bf16 nor flash attention."""
        return self.half_precision == "fp16"


@cache
def gpus() -> dict[str, Gpu]:
    return {
        row["gpu"]: Gpu(
            row["gpu"],
            row["device_name"],
            int(row["memory_mib"] or 1024 * int(row["memory_gb"])),
            float(row["bandwidth_gb_s"] or 0),
            {
                precision: float(row[column])
                for precision, column in PEAK_COLUMNS.items()
                if row[column] and precision != row["lacks"]
            },
            "fp16" if row["lacks"] == "bf16" else "bf16",
            float(row["sustained_clock"] or 1),
            row["note"],
        )
        for row in csv_rows(paths.CATALOG / "gpus.csv")
    }


def gpu_name(device_name: str) -> str:
    """The short name of a device. Only the very same words count: H20 is not H200, nor H100 PCIe H100."""
    known = {
        _words(text): gpu.name for gpu in gpus().values() for text in (gpu.device_name, gpu.name) if text
    }
    return known.get(
        _words(device_name), device_name.strip().removeprefix("NVIDIA ").removeprefix("GeForce ")
    )


def cpu_name(device_name: str) -> str:
    """Its family, as results name it in place of a GPU."""
    family = re.sub(r"\((R|TM)\)|@.*|\b(CPU|Processor|[\d.]+GHz|\d+-Core)\b", " ", device_name)
    return f"CPU ({' '.join(family.split())})"


def _words(name: str) -> str:
    return re.sub(r"nvidia|geforce|amd|instinct|[\W_]", "", name.lower())


@cache
def recipes() -> dict[str, dict[str, str]]:
    """NVIDIA Megatron-Bridge's, at commit 067f987d. An alias has its target's settings, on its own GPU."""
    rows = {row["name"]: row for row in csv_rows(paths.CATALOG / "recipes.csv")}
    return {
        name: {**rows[row["alias_of"] or name], "name": name, "gpu": row["gpu"], "alias_of": row["alias_of"]}
        for name, row in rows.items()
    }


def _tables(file_name: str) -> dict[str, Any]:
    return tomllib.loads((paths.CATALOG / file_name).read_text(encoding="utf-8"))


def csv_rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
