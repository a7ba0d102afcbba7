"""The dashboard: navigation, and the filters and Share control that all pages have."""

import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import streamlit as st
from starlette.middleware import Middleware
from streamlit import net_util
from streamlit.web.server.server_util import get_display_address, get_url

from perf.ui import navigation
from perf.ui.kit import access, data, filters, link, markup, report, share


def main() -> None:
    st.set_page_config(page_title="dorabench", page_icon="⚡", layout="wide", initial_sidebar_state=230)
    st.html(markup.HERE / "style.css")
    pages = {
        script: st.Page(script, title=title, icon=f":material/{icon}:", default=title == "Speedup")
        for script, title, icon, _ in navigation.PAGES
    }
    current = st.navigation(list(pages.values()), position="hidden")
    link.begin(current.url_path)
    report.begin()
    data.catch_up()
    with st.sidebar:
        st.title("dorabench", anchor=False)
        menu = st.container(key="menu")
        filters.draw()
        share_slot = st.container()
        access.draw_unlock()
        st.html(markup.SORTING, unsafe_allow_javascript=True)
    link.warn_of_unknown_parameters(navigation.PARAMETERS)
    filters.warn_of_unknown_values()
    notices = st.container()
    try:
        current.run()
    finally:
        with menu:  # only now is it known which job the page shows
            navigation.draw_menu(pages)

    # These two describe what the page has just drawn.
    with share_slot:
        share.draw()
    with notices:
        share.draw_cut_off()
        link.draw_warnings()
    link.end()


@asynccontextmanager
async def starting(_app: object) -> AsyncIterator[None]:
    """The store is read while the first visitor's browser is still loading."""
    threading.Thread(target=data.store, daemon=True).start()
    print("The dashboard is at", get_url(get_display_address(st.get_option("server.address"))), flush=True)
    yield


# For a request from another site, Streamlit would ask an outside service for this machine's address.
net_util.get_external_ip = net_util.get_internal_ip = lambda: None  # type: ignore[assignment]

# As a script, a deep link that is the first request would run its page without any of the above.
app = st.App(main, lifespan=starting, middleware=[Middleware(access.recognising_the_owner)])
