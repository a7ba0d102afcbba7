"""The dashboard: navigation, and the filters and Share control that all pages have."""

import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import streamlit as st

from perf.ui import navigation
from perf.ui.kit import access, data, filters, link, markup, report, share
from perf.ui.kit.text import small_print


def main() -> None:
    st.set_page_config(page_title="dorabench", page_icon="⚡", layout="wide", initial_sidebar_state=230)
    st.html(markup.HERE / "style.css")
    pages = {
        script: st.Page(script, title=title, icon=f":material/{icon}:", default=script == link.SPEEDUP_PAGE)
        for script, title, icon in navigation.PAGES
    }
    # Streamlit's own menu would drop the query string, which holds the whole view.
    current = st.navigation(list(pages.values()), position="hidden")
    link.begin(current.url_path)
    report.begin()
    data.catch_up()
    with st.sidebar:
        st.title("dorabench", anchor=False)
        with st.container(key="menu"):
            for group, members in navigation.GROUPS.items():
                small_print(group)
                for page in members:
                    st.page_link(pages[page.script], query_params=link.parameters())
        filters.draw()
        share_slot = st.container()
        access.draw_unlock()
        st.html(markup.SORTING, unsafe_allow_javascript=True)
    link.warn_of_unknown_parameters(navigation.PARAMETERS)
    filters.warn_of_unknown_values()
    notices = st.container()
    current.run()

    # These two describe what the page has just drawn.
    with share_slot:
        share.draw()
    with notices:
        share.draw_cut_off()
    link.end()


@asynccontextmanager
async def reading_early(_app: object) -> AsyncIterator[None]:
    """While the first visitor's browser is still loading."""
    threading.Thread(target=data.store, daemon=True).start()
    yield


# As a script, a deep link that is the first request would run its page without any of the above.
app = st.App(main, lifespan=reading_early)
