"""The pages, and the link parameters that they know."""

from typing import NamedTuple

from perf.ui.kit import filters, link
from perf.ui.views import compare, imports, plan_form, run_form, sweep_form, throughput, view


class Page(NamedTuple):
    script: str
    title: str
    icon: str


PAGES = (
    Page(link.SPEEDUP_PAGE, "Speedup", "bar_chart"),
    Page("pages/size.py", "At my size", "grid_on"),
    Page("pages/why.py", "Why faster", "query_stats"),
    Page("pages/compare.py", "Compare", "compare_arrows"),
    Page(link.RESULT_PAGE, "Result", "description"),
    Page("pages/throughput.py", "Throughput", "speed"),
    Page("pages/plan.py", "Plan", "calculate"),
    Page(link.RUN_PAGE, "Run", "play_circle"),
    Page("pages/import.py", "Import", "upload_file"),
    Page("pages/sql.py", "SQL", "database"),
)
PARAMETERS = (
    *filters.LABELS,
    *view.PARAMETERS,
    *run_form.PARAMETERS,
    *sweep_form.PARAMETERS,
    *plan_form.PARAMETERS,
    *compare.PARAMETERS,
    *throughput.PARAMETERS,
    *imports.PARAMETERS,
    *(link.CUT_OFF, link.DIGEST, "setup", "against", "cell", "run", "workload", "sql"),
)
