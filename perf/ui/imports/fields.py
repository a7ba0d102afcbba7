"""The Import page's fields. Each gives a value of --set, as text."""

from typing import Any

import streamlit as st

from perf import catalog
from perf.errors import InputError
from perf.importers import staging, values
from perf.importers.parsed import Options
from perf.ui.kit.text import caution
from perf.workload import numbers
from perf.workload.implementations import FULL_TRAINING
from perf.workload.settings import NUM_GPUS, WORKLOAD_SETTINGS

METHOD = "implementation"
# What a fine-tuner would call the run, with the columns that this gives.
METHODS: dict[str, dict[str, str]] = {
    "LoRA": {"method": "lora"},
    "QLoRA": {"method": "qlora"},
    "PEFT's DoRA": {"method": "dora", METHOD: "peft"},
    "PEFT's DoRA, 4-bit": {"method": "qdora", METHOD: "peft"},
    "Fused DoRA": {"method": "dora", METHOD: "fused_reuse"},
    "Fused DoRA, 4-bit": {"method": "qdora", METHOD: "fused_reuse"},
    "Another tool's DoRA": {"method": "dora"},
    "Full training": {"method": FULL_TRAINING},
}
OF_ANY_RUN = ("model", "gpu", "num_gpus", "precision", "seq_len", "batch", "grad_accum", "checkpointing")
OF_ADAPTERS = ("rank", "dropout")
TITLES = {setting.column: setting.title for setting in WORKLOAD_SETTINGS.values()} | {
    "gpu": "GPU",
    "num_gpus": f"Number of {NUM_GPUS.title}",
    "batch": "Batch per GPU",
    "grad_accum": "Accumulation steps",
    METHOD: "Method",
}


def field(column: str, key: str, placeholder: str) -> dict[str, str]:
    """Draws it. An empty field gives nothing."""
    shared: dict[str, Any] = {"label": TITLES[column], "key": f"{key}_{column}", "placeholder": placeholder}
    choices = {
        "model": list(catalog.configs()),
        "gpu": sorted(catalog.gpus()),
        "precision": list(dict.fromkeys(values.PRECISIONS.values())),
        "checkpointing": ["on", "off"],
        METHOD: list(METHODS),
    }
    value: object = None
    if column in choices:
        is_open = column in ("model", "gpu")
        value = st.selectbox(options=choices[column], index=None, accept_new_options=is_open, **shared)
    elif text := st.text_input(autocomplete="off", **shared).strip():
        try:
            value = numbers.READERS[float if column == "dropout" else int](text)
        except InputError as error:
            caution(f"{error} It is left out.")
    if value is None:
        return {}
    return METHODS[str(value)] if column == METHOD else {column: str(value)}


def flags() -> Options:
    """For what has no field, one column=value a line. Raises InputError."""
    with st.expander("Other columns and tags"):
        left, right = st.columns(2)
        settings = left.text_area("What the files lack (--set)", placeholder="tag:cluster=alps", key="_set")
        mapping = right.text_area("Columns under other names (--map)", placeholder="time_s=Dauer", key="_map")
    return staging.parse_options(
        filter(str.strip, settings.split("\n")), filter(str.strip, mapping.split("\n"))
    )
