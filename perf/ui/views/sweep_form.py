"""The Run page's sweep: a list of values for each setting, or a shipped file."""

import hashlib
import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl
import streamlit as st

from perf import paths
from perf.errors import InputError
from perf.estimate.admission import admit
from perf.formats import escape_markdown
from perf.jobs import grid, queue, sweep
from perf.ui.kit import config_upload, fields, link, report
from perf.ui.kit.text import caution, title_of
from perf.workload import numbers
from perf.workload.request import SETTINGS, Device, plan_for
from perf.workload.setting import Setting

FORM = fields.Form("sweep_", SETTINGS)
PARAMETERS = ("mode", "sweep_file", "sweep_name", *FORM.parameters())
# What an empty field stands for, unless a preset says otherwise.
SMALL_GRID: dict[str, list[Any]] = {"model": ["linear-1024x1024"], "rank": [16, 128], "seq_len": [128, 1024]}
OWN = "grid"
OUTLINED = ("model", "preset", "precision", "rank", "seq_len")  # in a job's title


@dataclass(frozen=True)
class Sweep:
    name: str
    toml: str
    cells: list[grid.Cell]


def draw(devices: Sequence[Device]) -> Sweep | None:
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
        refusal = _first_refusal(cells, devices[0])
    except InputError as error:
        st.error("This sweep cannot run.", icon=":material/error:")
        st.text(str(error))
        return None
    lines = sweep.listing(cells)
    report.answer(sweep.size(lines))
    if refusal:
        caution(f"Not every cell can run here, and the others will go on. {refusal}")
    with st.expander("The cells, and the same sweep as a file"):
        report.table(pl.DataFrame(lines).select(Outcome="outcome", Cell="cell"))
        st.code(toml, language="toml")
        st.code(
            shlex.join(["dorabench", "sweep", "FILE.toml" if file == OWN else file, "--name", name]),
            language=None,
        )
    return Sweep(name, toml, cells)


def _first_refusal(cells: Sequence[grid.Cell], device: Device) -> str | None:
    """Raises it if no cell can run."""

    def refusal(cell: grid.Cell) -> str | None:
        try:
            admit(plan_for(cell.request, device))
        except InputError as error:
            return str(error)
        return None

    first = next(filter(None, map(refusal, cells)), None)
    if first and all(map(refusal, cells)):
        raise InputError(first)
    return first


def _own_grid() -> str:
    config_upload.draw(FORM)
    defaults = {"model": SMALL_GRID["model"]} if link.values("sweep_preset") else SMALL_GRID
    axes = _draw_axes(FORM.names(prominent=True, without=()), defaults)
    more = FORM.names(prominent=False, without=())
    with st.expander("More settings", expanded=any(link.values(f"sweep_{name}") for name in more)):
        axes |= _draw_axes(more, defaults)
    # JSON's numbers, strings and lists are TOML's too.
    return "".join(
        f"{name} = {json.dumps(axis, ensure_ascii=False)}\n" for name, axis in axes.items() if axis
    )


def _draw_axes(names: list[str], defaults: dict[str, list[Any]]) -> dict[str, list[Any]]:
    axes = {}
    for index, name in enumerate(names):
        if index % fields.FIELDS_IN_A_ROW == 0:
            columns = st.columns(fields.FIELDS_IN_A_ROW)
        setting, chosen, default = SETTINGS[name], link.values(f"sweep_{name}"), defaults.get(name, [])
        columns[index % fields.FIELDS_IN_A_ROW].multiselect(
            setting.title,
            list(dict.fromkeys([*fields.offered(setting), *chosen])),
            format_func=title_of if setting.several else str,
            placeholder=", ".join(map(str, default)) or "Default",
            help=escape_markdown(setting.help),
            accept_new_options=fields.is_open(setting),
            select_all=False,  # or Enter would take every match of what was typed
            **link.bound(f"sweep_{name}", chosen),
        )
        axes[name] = [_typed(setting, text) for text in chosen] or default
        link.spell_out(f"sweep_{name}", chosen or default)
    return axes


def _typed(setting: Setting, text: str) -> Any:
    """Text that is not of the setting's kind stays text, and the sweep's parser says so."""
    if setting.kind is bool:
        return fields.SWITCH.get(text, text)
    try:
        return numbers.READERS.get(setting.kind, str)(text)
    except InputError:
        return text


def _outline(cells: Sequence[grid.Cell]) -> str:
    """As in "4 cells: model SmolLM2-135M; rank 8, 16"."""
    parts = []
    for name in OUTLINED:
        if values := list(dict.fromkeys(str(cell.request[name]) for cell in cells if name in cell.request)):
            shown = values if len(values) <= 4 else [*values[:3], f"and {len(values) - 3} more"]
            parts.append(f"{SETTINGS[name].title.lower()} {', '.join(shown)}")
    return f"{len(cells)} cell{'s' * (len(cells) > 1)}: {'; '.join(parts)}".removesuffix(": ")


def submit(chosen: Sweep) -> queue.Job:
    """The file is named after its content, so a double click is the same job."""
    file = paths.jobs_dir() / f"sweep-{hashlib.sha256(chosen.toml.encode()).hexdigest()[:16]}.toml"
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        if not file.exists() or not file.stat().st_size:
            file.write_text(chosen.toml, encoding="utf-8")
    except OSError as error:
        raise InputError(f"The sweep could not be started in {file.parent}: {error.strerror}") from error
    title = f"Sweep {chosen.name}, {_outline(chosen.cells)}"
    return queue.submit_command("sweep", [str(file), "--name", chosen.name], title, queue.EVERY_DEVICE)
