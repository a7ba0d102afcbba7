"""The filters that hold across pages."""

import streamlit as st

from perf.ui import link
from perf.ui.data import store

LABELS = {"model": "Model", "gpu": "GPU", "precision": "Precision"}


def chosen() -> dict[str, list[str]]:
    return {column: link.values(column) for column in LABELS}


def draw() -> None:
    for column, label in LABELS.items():
        selected = link.values(column)
        # A value that matches nothing stays in the box, where it can be seen and removed.
        options = list(dict.fromkeys([*_stored_values(column), *selected]))
        st.multiselect(label, options, placeholder="All", **link.bound(column, selected))


def warn_of_unknown_values() -> None:
    for column in LABELS:
        link.several(column, _stored_values(column))


def _stored_values(column: str) -> list[str]:
    sql = f'SELECT DISTINCT "{column}" AS value FROM results WHERE value IS NOT NULL ORDER BY lower(value)'
    return list(store().query(sql)["value"].to_pylist())
