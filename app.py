"""The dashboard: navigation, and the filters and Share control that all pages have."""

import streamlit as st

from perf.ui import data, filters, link, run_form, share, view

NARROW_MARGINS = "<style>.stMainBlockContainer { padding-inline: min(2.5rem, 4vw) }</style>"


def main() -> None:
    st.set_page_config(page_title="dorabench", page_icon="⚡", layout="wide", initial_sidebar_state=250)
    st.html(NARROW_MARGINS)
    pages = [
        st.Page(link.SPEEDUP_PAGE, title="Speedup", icon=":material/bar_chart:", default=True),
        st.Page(link.RUN_PAGE, title="Run", icon=":material/play_circle:", url_path="run"),
    ]
    # Streamlit's own menu would drop the query string, which holds the whole view.
    current = st.navigation(pages, position="hidden")
    data.catch_up()
    with st.sidebar:
        st.title("dorabench", anchor=False)
        for page in pages:
            st.page_link(page, query_params=link.parameters())
        filters.draw()
        share.draw()
    link.warn_of_unknown_parameters([*filters.LABELS, *view.PARAMETERS, *run_form.PARAMETERS])
    filters.warn_of_unknown_values()
    current.run()


# As a script, a deep link that is the first request would run its page without any of the above.
app = st.App(main)
