"""The pages, the menu, and the link parameters that they know."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import streamlit as st

from perf.ui import compare, job, result, size, throughput
from perf.ui.kit import link
from perf.ui.kit.text import small_print
from perf.ui.run import form, sweep_form
from perf.ui.speedup import all_results


class Page(NamedTuple):
    script: str
    title: str
    icon: str
    takes_the_job: bool = False  # that the open page shows


GROUPS = {
    "What you gain": (
        Page("pages/speedup.py", "Speedup", "bar_chart"),
        Page("pages/size.py", "At my size", "tune", True),
        Page("pages/why.py", "Why faster", "query_stats", True),
    ),
    "Your own job": (
        Page("pages/plan.py", "Plan", "calculate", True),
        Page("pages/run.py", "Run", "play_circle", True),
        Page("pages/import.py", "Import", "upload_file"),
    ),
    "Look closer": (
        Page("pages/result.py", "Result", "description", True),
        Page("pages/compare.py", "Compare", "compare_arrows"),
        Page("pages/throughput.py", "Throughput", "speed"),
        Page("pages/sql.py", "SQL", "database"),
    ),
}
PAGES = tuple(page for group in GROUPS.values() for page in group)
_DECLARING: tuple[Any, ...] = (all_results, size, job, form, sweep_form, result, compare, throughput)
PARAMETERS = (
    *(*link.SHARED, link.DIGEST, "job", "explain", "sql"),
    *(name for module in _DECLARING for name in module.PARAMETERS),
)


def draw_menu(pages: Mapping[str, Any]) -> None:
    """`pages` has Streamlit's page for each script. Its own menu would drop the query string."""
    shared, with_job = link.carrying(), link.carrying(**link.subject())
    for group, members in GROUPS.items():
        small_print(group)
        for page in members:
            st.page_link(pages[page.script], query_params=with_job if page.takes_the_job else shared)
