"""The Share control."""

from urllib.parse import urlencode

import streamlit as st

from perf.ui import access, link


def draw() -> None:
    query = urlencode(link.parameters(), doseq=True)
    with st.popover("Share", icon=":material/share:", width="stretch"):
        st.caption("This link restores the view in any browser. It never starts a job.")
        st.code(f"{st.context.url}{'?' if query else ''}{query}", language=None, wrap_lines=True)
        if access.can_change():
            st.caption(
                "The server answers on this machine only. To serve colleagues, read-only, start it with "
                "`make run HOST=0.0.0.0` and open it by this machine's name."
            )
