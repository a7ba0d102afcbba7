"""The Run page's sweep: lists of models, ranks, lengths and precisions, or a shipped file."""

import hashlib
import json
import shlex
from dataclasses import dataclass
from typing import Any

import polars as pl
import streamlit as st

from perf import catalog, paths
from perf.bench.workload import IMPLEMENTATIONS, PHASES, PRECISIONS
from perf.errors import InputError
from perf.jobs import grid, queue, sweep
from perf.ui import link, report

# Each with its label, the values on offer, and those that an empty field stands for.
AXES: dict[str, tuple[str, list[Any], list[Any]]] = {
    "model": ("Models", ["linear-1024x1024", "linear-4096x4096", *catalog.models()], ["linear-1024x1024"]),
    "rank": ("Ranks", [8, 16, 32, 64, 128, 256, 384, 512, 768], [16, 128]),
    "seq_len": ("Lengths", [1, 32, 128, 256, 512, 1024, 2048, 4096, 8192], [128, 1024]),
    "precision": ("Precisions", list(PRECISIONS), []),
    "phase": ("Phases", list(PHASES), []),
    "impl": ("Implementations in each cell", list(IMPLEMENTATIONS), []),
}
PARAMETERS = ("mode", *(f"sweep_{name}" for name in ("file", "name", "layers", *AXES)))
OWN = "grid"


@dataclass(frozen=True)
class Sweep:
    name: str
    toml: str
    cells: list[grid.Cell]


def draw() -> Sweep | None:
    """The sweep that the form describes, with its size. If there is none, the page says why."""
    left, right = st.columns(2)
    with left:
        files = {OWN: "A grid of my own", **{name: f"Shipped: {name}" for name in grid.shipped()}}
        file = link.select("sweep_file", "Sweep", files)
    name = link.one("sweep_name", str) or file
    right.text_input(
        "Name", help="Cells that finished under this name are skipped.", **link.bound("sweep_name", name)
    )
    toml = _own_grid() if file == OWN else grid.shipped()[file].read_text(encoding="utf-8")
    try:
        cells = grid.parse(toml, name, name)
    except InputError as error:
        st.error("This sweep cannot run.", icon=":material/error:")
        st.text(str(error))
        return None
    report.answer(sweep.size(cells))
    with st.expander("The cells, and the same sweep as a file"):
        report.table(pl.DataFrame(sweep.listing(cells)).select("cell", "outcome"))
        st.code(toml, language="toml")
        st.code(
            shlex.join(["dorabench", "sweep", "FILE.toml" if file == OWN else file, "--name", name]),
            language=None,
        )
    return Sweep(name, toml, cells)


def _own_grid() -> str:
    columns, settings = st.columns(3), dict[str, Any]()
    for index, (name, (label, offered, default)) in enumerate(AXES.items()):
        chosen = link.values(f"sweep_{name}")
        columns[index % len(columns)].multiselect(
            label,
            list(dict.fromkeys([*map(str, offered), *chosen])),
            placeholder=", ".join(map(str, default)) or "This machine's default",
            accept_new_options=name in ("model", "rank", "seq_len"),
            **link.bound(f"sweep_{name}", chosen),
        )
        values = [
            int(text) if text.isascii() and text.isdecimal() and len(text) < 16 else text for text in chosen
        ] or default
        link.spell_out(f"sweep_{name}", values)
        settings[name] = values
    settings["layers"] = link.number("sweep_layers", int)
    columns[0].number_input(
        "Layers", value=None, step=1, placeholder="all", **link.bound("sweep_layers", settings["layers"])
    )
    # JSON's numbers, strings and lists are TOML's too.
    return "".join(
        f"{name} = {json.dumps(value, ensure_ascii=False)}\n"
        for name, value in settings.items()
        if value not in (None, [])
    )


def submit(chosen: Sweep) -> None:
    """The file is named after its content, so a double click is the same job."""
    file = paths.jobs_dir() / f"sweep-{hashlib.sha256(chosen.toml.encode()).hexdigest()[:16]}.toml"
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        if not file.exists() or not file.stat().st_size:
            file.write_text(chosen.toml, encoding="utf-8")
    except OSError as error:
        raise InputError(f"The sweep could not be started in {file.parent}: {error.strerror}") from error
    title = f"Sweep {chosen.name}, {len(chosen.cells)} cells"
    queue.submit_command("sweep", [str(file), "--name", chosen.name], title, queue.EVERY_DEVICE)
