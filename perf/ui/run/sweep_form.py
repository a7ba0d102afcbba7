"""The Run page's sweep: a list of values for each setting, or a shipped file."""

import hashlib
import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl
import streamlit as st

from perf import paths
from perf.errors import InputError
from perf.estimate.admission import admit
from perf.estimate.wording import counted
from perf.formats import escape_markdown
from perf.jobs import grid, queue, sweep
from perf.ui.kit import config_upload, fields, link, report
from perf.ui.kit.text import caution, refusal, title_of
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
        warnings = _warnings(cells, devices[0])
    except InputError as error:
        refusal("This sweep cannot run.", error)
        return None
    lines = sweep.listing(cells)
    report.answer(sweep.size(lines))
    for warning in warnings:
        caution(warning)
    with st.expander("The cells, and the same sweep as a file"):
        report.table(pl.DataFrame(lines).select(Outcome="outcome", Cell="cell"))
        st.code(toml, language="toml")
        st.code(
            shlex.join(["dorabench", "sweep", "FILE.toml" if file == OWN else file, "--name", name]),
            language=None,
        )
    return Sweep(name, toml, cells)


def _warnings(cells: Sequence[grid.Cell], device: Device) -> list[str]:
    """Of the first cell that cannot run, and the first that is large. Raises InputError if none can run."""
    refusals, notes = [], []
    for cell in cells:
        try:
            plan = admit(plan_for(cell.request, device))
        except InputError as error:
            refusals.append(str(error))
        else:
            notes += [" ".join(plan.notes)] if plan.notes else []
    if len(refusals) == len(cells):
        raise InputError(refusals[0])
    return [
        *(f"Not every cell can run here, and the others will go on. {text}" for text in refusals[:1]),
        *(f"For {counted(len(notes), 'cell')}, such as the first: {text}" for text in notes[:1]),
    ]


def _own_grid() -> str:
    config_upload.ask(FORM, FORM.parameters())
    config_upload.show()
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
    for name in fields.in_a_grid(names):
        setting, parameter = SETTINGS[name], f"sweep_{name}"
        chosen, default = link.values(parameter), defaults.get(name, [])
        shared: dict[str, Any] = {
            "help": escape_markdown(setting.help),
            "placeholder": ", ".join(map(str, default)) or "Default",
        }
        if fields.is_typed(setting):
            st.session_state[parameter] = ("; " if setting.kind is str else ", ").join(chosen)
            st.text_input(setting.title, key=parameter, on_change=_write_axis, args=(setting,), **shared)
        else:
            st.multiselect(
                setting.title,
                format_func=title_of if setting.several else str,
                select_all=False,  # or Enter would take every match of what was typed
                **shared | fields.choosing(setting, chosen) | link.bound(parameter, chosen),
            )
        axes[name] = [_typed(setting, text) for text in chosen] or default
        link.spell_out(parameter, chosen or default)
    return axes


def values_in(text: str, kind: type) -> list[str]:
    """As in "8 16" or "8,16". A comma before a leading zero is part of a number, as in 4,096 and 0,05."""
    separator = ";" if kind is str else r"[;\s]|,(?!0\d)"
    return [value.strip() for value in re.split(separator, text) if value.strip()]


def _write_axis(setting: Setting) -> None:
    parameter = f"sweep_{setting.name}"
    link.change({parameter: values_in(st.session_state[parameter], setting.kind)})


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
    return f"{counted(len(cells), 'cell')}: {'; '.join(parts)}".removesuffix(": ")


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
