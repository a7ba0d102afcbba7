"""How much faster, than what, on which hardware?"""

from perf.ui.kit import report
from perf.ui.views import all_results, job_cards

report.title("How much faster is fused DoRA?")
job_cards.draw_activity()
all_results.draw()
