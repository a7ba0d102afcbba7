"""The pages, and the link parameters that they know."""

from typing import NamedTuple

from perf.ui import throughput
from perf.ui.kit import filters, link
from perf.ui.views import (
    compare,
    explanation,
    home,
    plan_form,
    run_form,
    runs,
    sizes,
    sweep_form,
    view,
)


class Page(NamedTuple):
    script: str
    title: str
    icon: str


GROUPS = {
    "What you gain": (
        Page(link.SPEEDUP_PAGE, "Speedup", "bar_chart"),
        Page("pages/size.py", "At my size", "grid_on"),
        Page(link.WHY_PAGE, "Why faster", "query_stats"),
    ),
    "Your own job": (
        Page(link.RUN_PAGE, "Run", "play_circle"),
        Page("pages/plan.py", "Plan", "calculate"),
        Page("pages/import.py", "Import", "upload_file"),
    ),
    "Look closer": (
        Page(link.RESULT_PAGE, "Result", "description"),
        Page("pages/compare.py", "Compare", "compare_arrows"),
        Page("pages/throughput.py", "Throughput", "speed"),
        Page("pages/sql.py", "SQL", "database"),
    ),
}
PAGES = tuple(page for group in GROUPS.values() for page in group)
PARAMETERS = (
    *filters.LABELS,
    *view.PARAMETERS,
    *run_form.PARAMETERS,
    *sweep_form.PARAMETERS,
    *plan_form.PARAMETERS,
    *compare.PARAMETERS,
    *throughput.PARAMETERS,
    *runs.PARAMETERS,
    *sizes.PARAMETERS,
    *(link.CUT_OFF, link.DIGEST, "sql"),
    *home.PARAMETERS,
    *explanation.PARAMETERS,
)
