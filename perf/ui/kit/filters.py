"""The filters that hold across pages."""

import polars as pl
import streamlit as st

from perf.store import estimated, runs
from perf.ui.kit import link
from perf.ui.kit.data import store
from perf.workload.setting import Row

LABELS = {"model": "Model", "gpu": "GPU", "precision": "Precision"}
# For a query whose parameters include `chosen()`.
MATCH = runs.MATCH
# What these pick from depends on the filters.
DEPENDENT = ("setup", "cell", "run", "workload", "hardware", "estimate", "before", "after")


def chosen() -> dict[str, list[str]]:
    return {column: link.values(column) for column in LABELS}


def passes(row: Row) -> bool:
    return all(not values or row[column] in values for column, values in chosen().items())


def passing(frame: pl.DataFrame, filters: runs.Filters | None = None) -> pl.DataFrame:
    """By default the link's."""
    wanted = chosen() if filters is None else filters
    return frame.filter(True, *(pl.col(column).is_in(values) for column, values in wanted.items() if values))


def draw() -> None:
    for column, label in LABELS.items():
        selected = link.values(column)
        # A value that matches nothing stays in the box, where it can be seen and removed.
        options = list(dict.fromkeys([*_stored_values(column), *selected]))
        st.multiselect(
            label, options, placeholder="All", select_all=False, **link.bound(column, selected, DEPENDENT)
        )


def warn_of_unknown_values() -> None:
    for column in LABELS:
        link.several(column, _stored_values(column))


def _stored_values(column: str) -> list[str]:
    of_estimates = estimated.jobs(store().at(None))[column].unique().to_pylist()
    return sorted({*store().distinct(column), *of_estimates}, key=str.lower)
