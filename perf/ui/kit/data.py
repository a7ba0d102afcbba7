"""What all visitors share: the store, and this machine's devices."""

import threading
from functools import cache
from pathlib import Path

import streamlit as st

from perf import paths
from perf.jobs import worker
from perf.store.database import Snapshot, Store
from perf.ui.kit import link
from perf.ui.kit.text import code
from perf.workload.request import Device

_opening = threading.Lock()


@st.cache_resource(show_spinner="Detecting devices")
def devices() -> list[Device]:
    return worker.devices()


def store() -> Store:
    with _opening:
        return _open(paths.results_dir())


def snapshot() -> Snapshot:
    """The store up to the link's cut-off."""
    return store().at(link.cut_off())


@cache
def _open(results_dir: Path) -> Store:
    """The argument is the cache's key."""
    return Store()


def catch_up() -> None:
    """Read what was stored since the last look, and name the files that could not be read."""
    with st.spinner("Reading the results"):
        store().refresh()
    lines = [f"Skipped {code(path.name)}: {code(problem)}" for path, problem in store().problems.items()]
    if lines:
        box = st.container(height=160, border=False) if len(lines) > 4 else st.container()
        box.warning("  \n".join(lines), icon=":material/scan_delete:")
