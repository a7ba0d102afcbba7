"""Who may start and cancel jobs: only someone at this machine, on a server that nobody else can reach."""

from collections.abc import Mapping
from ipaddress import ip_address
from urllib.parse import urlsplit

import streamlit as st

PROXY_HEADERS = {"forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip"}


def can_change() -> bool:
    return is_private(st.get_option("server.address"), st.context.ip_address, st.context.headers)


def is_private(listening_on: str | None, client: str | None, headers: Mapping[str, str]) -> bool:
    """`client` is None for a local one. A proxy's visitors look local, but for their headers."""
    by_name = {name.lower(): value for name, value in headers.items()}
    asked_for = urlsplit(f"//{by_name.get('host', 'localhost')}").hostname
    addresses = (listening_on, client or "localhost", asked_for)
    return all(map(_is_loopback, addresses)) and not PROXY_HEADERS & by_name.keys()


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ip_address(host or "").is_loopback
    except ValueError:
        return False
