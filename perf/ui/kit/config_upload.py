"""A training config, uploaded into a form's fields. The file itself is kept nowhere."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from html import escape
from typing import Any

import streamlit as st

from perf.errors import InputError
from perf.ui.kit import access, link
from perf.ui.kit.fields import Form
from perf.ui.kit.text import small_print
from perf.workload import configs

SHOWN = (configs.TAKEN, configs.ASSUMED, configs.NOT_MODELLED)
LIST_STYLE = "font-size: 0.875rem; margin: 0; padding: 0 0 0 1.1rem; overflow-wrap: anywhere"


def draw(form: Form) -> None:
    show(ask(form))


def ask(form: Form, kept: Sequence[str] = (), resets: Sequence[str] = (), **flags: Any) -> Sequence[Any]:
    """An upload replaces all of the form's parameters but those `kept`, and clears `resets`.

    It is read as if `flags` were given beside it.
    """
    key, cleared = f"_{form.prefix}configs", [n for n in (*form.parameters(), *resets) if n not in kept]
    return st.file_uploader(
        f"Your training config: {configs.KNOWN}",
        accept_multiple_files=True,
        max_upload_size=configs.MAX_BYTES >> 20,
        disabled=not access.can_change(),
        key=key,
        on_change=lambda: _fill(form, st.session_state[key], cleared, flags),
    )


def show(uploads: Sequence[Any], **flags: Any) -> None:
    try:
        reading = _read(uploads, flags)
    except InputError as error:
        st.error("This config cannot be used.", icon=":material/error:")
        st.text(str(error))
        return
    if reading:
        with st.expander("What was read from it", expanded=True):
            small_print(reading.heading, "It has filled in the fields, which you can change.")
            for column, status in zip(st.columns(3), SHOWN, strict=True):
                lines = "".join(f"<li>{escape(line)}</li>" for line in reading.lines(status) or ["nothing"])
                column.html(f'<strong>{status}</strong><ul style="{LIST_STYLE}">{lines}</ul>')


def _read(uploads: Sequence[Any], flags: Mapping[str, Any]) -> configs.Reading | None:
    if not uploads or not access.can_change():
        return None
    return configs.apply([configs.parse(upload.name, upload.getvalue()) for upload in uploads], flags)


def _fill(form: Form, uploads: Sequence[Any], cleared: Sequence[str], flags: Mapping[str, Any]) -> None:
    with suppress(InputError):  # `show` says why
        if reading := _read(uploads, flags):
            link.change({name: [] for name in cleared} | form.as_parameters(reading.flags))
