"""Who may start and cancel jobs and change the store: whoever started the server, or has its token."""

import hmac
import os
import secrets
import sys
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import streamlit as st
from starlette.types import ASGIApp, Receive, Scope, Send

PROXY_HEADERS = {"forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip"}
TOKEN_VARIABLE = "DORABENCH_TOKEN"
READ_ONLY = "This server is read-only until you give the operator's token, under Unlock in the sidebar."
# A page sees only a connection's headers. This value never leaves the process, so no client can send it.
OWNER_HEADER, OWNER_PROOF = "x-dorabench-owner", secrets.token_hex()
LINUX_SOCKETS, ESTABLISHED = Path("/proc/net/tcp"), "01"


def can_change() -> bool:
    if st.session_state.get("_unlocked"):
        return True
    is_owner = OWNER_PROOF in st.context.headers.get_all(OWNER_HEADER)
    return is_owner and is_local() and not os.environ.get(TOKEN_VARIABLE)


def is_local() -> bool:
    return is_private(st.get_option("server.address"), st.context.ip_address, st.context.headers)


def recognising_the_owner(app: ASGIApp) -> ASGIApp:
    """Middleware. On a shared machine every user reaches loopback, so it matters whose connection it is."""

    async def marked(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket" and scope["client"] and is_ours(scope["client"], scope["server"]):
            scope["headers"] = [*scope["headers"], (OWNER_HEADER.encode(), OWNER_PROOF.encode())]
        await app(scope, receive, send)

    return marked


def is_ours(client: tuple[str, int], server: tuple[str, int]) -> bool:
    """Whether this process's user opened the connection. An ssh tunnel's end belongs to who logged in."""
    if not LINUX_SOCKETS.exists():
        return _is_held_by_our_user(tuple(client), tuple(server))
    lines = (
        line.split() for table in LINUX_SOCKETS.parent.glob("tcp*") for line in table.read_text().split("\n")
    )
    # A socket that was closed is listed as root's, so only an established one counts.
    return any(
        (_address(words[1]), _address(words[2]), words[7]) == (tuple(client), tuple(server), str(os.getuid()))
        for words in lines
        if words[3:4] == [ESTABLISHED]
    )


def _address(text: str) -> tuple[str, int]:
    """Linux prints a host as 32-bit words in the machine's byte order."""
    host, port = text.split(":")
    words = (int(host[start : start + 8], 16) for start in range(0, len(host), 8))
    address = ip_address(b"".join(word.to_bytes(4, sys.byteorder) for word in words))
    return str(getattr(address, "ipv4_mapped", None) or address), int(port, 16)


def _is_held_by_our_user(*ends: tuple[object, ...]) -> bool:
    user = psutil.Process().username()
    for process in psutil.process_iter(["username"]):
        with suppress(psutil.Error):
            connections = process.net_connections("tcp") if process.info["username"] == user else []
            if any((connection.laddr, connection.raddr) == ends for connection in connections):
                return True
    return False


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
