"""How much faster, than what, on which hardware?"""

from perf.ui.kit import report
from perf.ui.views import all_results, home, job_cards

report.title("How much faster is fused DoRA?")
job_cards.draw_activity()
if kind := home.choose_kind():
    home.draw(kind)
else:
    all_results.draw()
