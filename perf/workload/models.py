"""What a model's name stands for: one layer, a catalog entry, a folder or a Hugging Face id."""

import json
import os
import re
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, wait
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import Any

from perf import catalog
from perf.errors import InputError, unknown_name

MODEL_HINT = "A model is a catalog name, linear-<in>x<out>, a Hugging Face id or a folder."
ANY_OTHER_MODEL = (
    "For any other model, give --model its whole Hugging Face id, as in Qwen/Qwen3-8B, or a folder that "
    "holds its config.json. No weights are needed."
)
HUB_ID = r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}"
MAX_CONFIG_BYTES = 2**22
HUB_SECONDS = 8


def linear_features(model: str) -> tuple[int, int] | None:
    """(in, out) if the model is a single layer, `linear-<in>x<out>`."""
    match = re.fullmatch(r"linear-([1-9][0-9]*)x([1-9][0-9]*)", model)
    return (int(match[1]), int(match[2])) if match else None


def folder_of(model: str) -> Path | None:
    path = os.path.expanduser(model)  # noqa: PTH111  (pathlib raises on odd names)
    return Path(path) if os.path.isdir(path) else None  # noqa: PTH112


def runnable_name(text: str) -> str:
    """The name as it is stored. What may be a Hugging Face id is left for the hub to judge."""
    name, known = text.strip(), {known.lower(): known for known in catalog.models()}
    if folder_of(name):
        return name.rstrip("/") or name
    if name.lower() in known:
        return known[name.lower()]
    if catalog.model_name(name) in catalog.configs().keys() - known.values():
        raise InputError(f"{name} can be planned for but not run. Choose from {', '.join(known.values())}.")
    if linear_features(name.lower()):
        return name.lower()
    if catalog.find(name):
        return name
    if "/" in name and not re.fullmatch(HUB_ID, name):
        raise InputError(f"There is no folder {name!r} on this machine. {MODEL_HINT}")
    misspelt = "/" not in name and (
        name.lower().startswith("linear") or get_close_matches(name.lower(), known)
    )
    if misspelt or not re.fullmatch(HUB_ID, name):
        raise unknown_model(name)
    return name


def unknown_model(name: str, detail: str = "") -> InputError:
    hint = MODEL_HINT if name.lower().startswith("linear") else ANY_OTHER_MODEL
    return unknown_name("model", name, [*catalog.models(), "linear-4096x4096"], f"{hint} {detail}")


def own_config(model: str) -> Any:
    """None for a model whose name gives its shape."""
    named = linear_features(model) or catalog.config_of(model)
    return None if named and not folder_of(model) else _read_config(model)


def own_quantization(config: Mapping[str, Any] | None) -> str | None:
    """How a model's weights are stored, if its config says that they are quantized: nf4, or another name."""
    stored = (config or {}).get("quantization_config")
    if not isinstance(stored, Mapping):
        return None
    if stored.get("load_in_4bit") or stored.get("_load_in_4bit"):
        return str(stored.get("bnb_4bit_quant_type", "fp4"))
    return "int8" if stored.get("load_in_8bit") else str(stored.get("quant_method", "an unknown format"))


def _read_config(model: str) -> Any:
    """The config.json of a folder or a Hugging Face id, or that file itself, as plain JSON."""
    path = os.path.expanduser(model)  # noqa: PTH111
    file = Path(path if os.path.exists(path) else _download_config(model))  # noqa: PTH110
    file = file / "config.json" if file.is_dir() else file
    try:
        with file.open(encoding="utf-8-sig") as opened:
            return parse_config(opened.read(MAX_CONFIG_BYTES))
    except (OSError, UnicodeError) as error:
        raise InputError(f"{file} cannot be read: {error}") from error


def parse_config(text: str) -> Any:
    try:
        config = json.loads(text.removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        raise InputError(f"The model's config is not JSON: {error}") from error
    if not isinstance(config, dict):
        raise InputError("A model's config must be a JSON object.")
    return config


def _download_config(name: str) -> str:
    if not re.fullmatch(HUB_ID, name):
        raise unknown_name("model", name, catalog.configs(), ANY_OTHER_MODEL)
    download = _hub_download(name, int(time.monotonic() // 60))
    if not download.done():
        raise InputError(f"Hugging Face gave no answer about {name} in {HUB_SECONDS} s. Try again soon.")
    if error := download.exception():
        cause = str(error).strip().partition("\n")[0]
        if type(error).__name__ == "GatedRepoError":
            raise InputError(
                f"{name} is gated. Accept its terms, and log in with `hf auth login`."
            ) from error
        detail = f"{ANY_OTHER_MODEL} Hugging Face says: {cause}"
        raise unknown_name("model", name, catalog.configs(), detail) from error
    return download.result()


@lru_cache(maxsize=64)
def _hub_download(name: str, _minute: int) -> Future[str]:
    """A hub that hangs holds its client for minutes. This waits a few seconds, and only once a minute."""
    from huggingface_hub import hf_hub_download

    download: Future[str] = Future()

    def fetch() -> None:
        try:
            download.set_result(hf_hub_download(name, "config.json"))
        except Exception as error:  # its HTTP client's errors have no common base
            download.set_exception(error)

    threading.Thread(target=fetch, daemon=True).start()
    wait([download], HUB_SECONDS)
    return download
