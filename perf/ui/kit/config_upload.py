"""A training config, uploaded into a form's fields. The file itself is kept nowhere."""

from collections.abc import Sequence
from html import escape
from typing import Any

import streamlit as st

from perf.errors import InputError
from perf.ui.kit import link
from perf.ui.kit.fields import Form
from perf.ui.kit.text import refusal, small_print
from perf.workload import configs

SHOWN = (configs.TAKEN, configs.ASSUMED, configs.NOT_MODELLED)
LIST_STYLE = "font-size: 0.875rem; margin: 0; padding: 0 0 0 1.1rem; overflow-wrap: anywhere"
ROUND, OUTCOME = "_config_round", "_config_outcome"


def ask(form: Form, cleared: Sequence[str], **options: Any) -> None:
    """Each upload replaces the last, and the parameters `cleared`. `options` go to `configs.apply`."""
    key = f"_config_{st.session_state.setdefault(ROUND, 0)}"

    def fill() -> None:
        st.session_state[ROUND] += 1  # a new key empties the box, or the next file would join these
        try:
            files = [configs.parse(upload.name, upload.getvalue()) for upload in st.session_state[key]]
            st.session_state[OUTCOME] = reading = configs.apply(files, {}, **options)
        except InputError as error:
            st.session_state[OUTCOME] = error
        else:
            # Whose config it was, so that advice can use its words.
            more = {"tool": reading.tool, "config": reading.model_config} if options else {}
            own = {form.prefix + name: [text] if text else [] for name, text in more.items()}
            link.change({name: [] for name in cleared} | form.as_parameters(reading.flags) | own)

    st.popover("Drop your config", icon=":material/upload_file:").file_uploader(
        f"Your training config: {configs.KNOWN}. Files that are dropped together are read together.",
        accept_multiple_files=True,
        max_upload_size=configs.MAX_BYTES >> 20,
        key=key,
        on_change=fill,
    )


def show() -> None:
    """What the upload gave, until the next change."""
    with st.container():
        outcome = st.session_state.pop(OUTCOME, None)
        if isinstance(outcome, InputError):
            refusal("This config cannot be used.", outcome)
        elif outcome:
            with st.expander("What was read from it", expanded=True):
                small_print(outcome.heading, "It has filled in the fields, which you can change.")
                for column, status in zip(st.columns(3), SHOWN, strict=True):
                    lines = "".join(
                        f"<li>{escape(line)}</li>" for line in outcome.lines(status) or ["nothing"]
                    )
                    column.html(f'<strong>{status}</strong><ul style="{LIST_STYLE}">{lines}</ul>')
