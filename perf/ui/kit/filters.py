"""The filters that hold across pages."""

import streamlit as st

from perf import catalog
from perf.store.runs import Filters
from perf.ui.kit import link
from perf.ui.kit.data import store
from perf.workload.setting import Row
from perf.workload.settings import PRECISIONS

LABELS = {"model": "Model", "gpu": "GPU", "precision": "Precision"}
# What these pick from depends on the filters.
DEPENDENT = ("setup", "cell", "run", "workload", "hardware", "estimate", "before", "after")


def chosen() -> dict[str, list[str]]:
    return {column: link.values(column) for column in LABELS}


def passes(row: Row, filters: Filters) -> bool:
    return all(not values or row[column] in values for column, values in filters.items())


def draw() -> None:
    for column, label in LABELS.items():
        selected = link.values(column)
        # A value that matches nothing stays in the box, where it can be seen and removed.
        options = list(dict.fromkeys([*_known_values(column), *selected]))
        # The job on the page follows a filter that changes.
        resets = [*DEPENDENT, f"plan_{column}", *(["plan_config"] if column == "model" else [])]
        st.multiselect(
            label, options, placeholder="All", select_all=False, **link.bound(column, selected, resets)
        )


def warn_of_unknown_values() -> None:
    for column in LABELS:
        link.several(column, _known_values(column))


def _known_values(column: str) -> list[str]:
    known: Row = {"model": catalog.models(), "gpu": catalog.gpus(), "precision": PRECISIONS}
    return sorted({*store().distinct(column), *known[column]}, key=str.lower)
