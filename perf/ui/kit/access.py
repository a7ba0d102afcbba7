"""Who may start and cancel jobs and change the store: someone at this machine, or with the token."""

import hmac
import os
import secrets
import sys
from collections.abc import Mapping
from ipaddress import ip_address
from urllib.parse import urlsplit

import streamlit as st

PROXY_HEADERS = {"forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip"}
TOKEN_VARIABLE = "DORABENCH_TOKEN"
READ_ONLY = "This server is read-only until you give the operator's token, under Unlock in the sidebar."


def can_change() -> bool:
    return bool(st.session_state.get("_unlocked")) or (is_local() and not os.environ.get(TOKEN_VARIABLE))


def is_local() -> bool:
    return is_private(st.get_option("server.address"), st.context.ip_address, st.context.headers)


def draw_unlock() -> None:
    """The token stays out of the URL, so no shared link carries it."""
    if can_change():
        return
    token = _token()

    def check() -> None:
        st.session_state["_unlocked"] = hmac.compare_digest(
            st.session_state["_token"].encode(), token.encode()
        )

    with st.popover("Unlock", icon=":material/lock:", width="stretch"):
        st.text_input("Operator's token", type="password", key="_token", on_change=check, autocomplete="off")
        if st.session_state.get("_unlocked") is False:
            st.error("That is not the token.")
        st.caption(f"It is `{TOKEN_VARIABLE}` if the server has that, and otherwise in the server's output.")


@st.cache_resource(show_spinner=False)
def _token() -> str:
    if not (token := os.environ.get(TOKEN_VARIABLE)):
        token = secrets.token_urlsafe(18)
        print(f"The operator's token, until this server stops: {token}", file=sys.stderr, flush=True)
    return token


def is_private(listening_on: str | None, client: str | None, headers: Mapping[str, str]) -> bool:
    """`client` is None for a local one. A proxy's visitors look local, but for their headers."""
    by_name = {name.lower(): value for name, value in headers.items()}
    asked_for = urlsplit(f"//{by_name.get('host', 'localhost')}").hostname
    # A proxy may rewrite the host and add nothing, but the browser still says which site it is on.
    site = urlsplit(by_name.get("origin", "//localhost")).hostname
    addresses = (listening_on, client or "localhost", asked_for, site)
    return all(map(_is_loopback, addresses)) and not PROXY_HEADERS & by_name.keys()


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ip_address(host or "").is_loopback
    except ValueError:
        return False
