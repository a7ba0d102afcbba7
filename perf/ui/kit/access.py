"""Who may start and cancel jobs and change the store: whoever started the server, or has its token."""

import asyncio
import hmac
import os
import re
import secrets
import sys
import tempfile
from collections.abc import Mapping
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
# Any other program may be passing on a stranger's connection. sshd ends `ssh -L`, and ssh ends `ssh -R`.
OWNERS_PROGRAMS = re.compile(
    r"(?i)(sshd|(google )?chrome|chromium|headless_shell|msedge|microsoft edge|brave|opera|vivaldi"
    r"|firefox|librewolf|com\.apple\.webkit|webkitnetwork\w*)\b"
)
# Like sshd these hide their sockets from their own user, but they forward nothing.
BYSTANDERS = re.compile(r"\(sd-pam\)|systemd|(ssh|gpg)-agent|sftp-server|sudo|su|fusermount3?|gnome-[\w-]+")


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
        ends = (scope["client"], scope["server"]) if scope["type"] == "websocket" else ()
        if ends and all(ends) and await asyncio.to_thread(is_ours, *ends):
            scope["headers"] = [*scope["headers"], (OWNER_HEADER.encode(), OWNER_PROOF.encode())]
        await app(scope, receive, send)

    return marked


def is_ours(client: tuple[str, int], server: tuple[str, int]) -> bool:
    """Whether the browser, the ssh login or a script of this process's user opened the connection."""
    if not (claim(client[1]).exists() and claim(client[1]).lstat().st_uid == os.getuid()):
        programs = _possible_holders([tuple(client), tuple(server)])
        if not programs or not all(map(OWNERS_PROGRAMS.match, programs)):
            return False
    # This comes last, or a connection that has closed meanwhile would pass for a hidden one.
    return not LINUX_SOCKETS.exists() or _user_ids(client[1], server[1]) == {os.getuid()}


def claim(port: int) -> Path:
    """A script makes this file for the port that it connects from, as no forwarder's visitor can."""
    return Path(tempfile.gettempdir(), f"dorabench-visitor-{port}")


def _possible_holders(ends: list[tuple[object, ...]]) -> list[str]:
    """Of our user's programs, the one with this connection, or else those that may be hiding it."""
    user, hidden = psutil.Process().username(), []
    for process in psutil.process_iter(["username", "name", "status"], ad_value=""):
        if process.info["username"] == user and process.info["status"] != psutil.STATUS_ZOMBIE:
            try:
                for held in process.net_connections("tcp"):
                    pair = filter(None, (held.laddr, held.raddr))
                    if [(end.ip.removeprefix("::ffff:"), end.port) for end in pair] == ends:
                        return [process.info["name"]]
            except psutil.AccessDenied:
                hidden.append(process.info["name"])
            except psutil.NoSuchProcess:
                continue
    # Only Linux tells whose a hidden socket is.
    return [name for name in hidden if LINUX_SOCKETS.exists() and not BYSTANDERS.fullmatch(name)]


def _user_ids(client_port: int, server_port: int) -> set[int]:
    """A socket that was closed is listed as root's, so only an established one counts."""
    listed = rf"(?m)^ *\d+: \w+:{client_port:04X} \w+:{server_port:04X} {ESTABLISHED}(?: +\S+){{3}} +(\d+)"
    tables = LINUX_SOCKETS.parent.glob("tcp*")
    return {int(user) for table in tables for user in re.findall(listed, table.read_text())}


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
