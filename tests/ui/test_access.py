import os
import socket
from contextlib import closing

import pytest

from perf.ui.kit import access
from perf.ui.kit.access import is_private
from scripts.visitor import Visitor
from tests.ui.helpers import answer, shared_link

NOBODY = 65534
LOCAL = {"Host": "localhost:8501"}


@pytest.mark.parametrize("host", ["localhost:8501", "127.0.0.1:8501", "[::1]:8501"])
def test_a_local_visitor_of_a_loopback_server_may_run_jobs(host):
    assert is_private("127.0.0.1", None, {"Host": host})


@pytest.mark.parametrize(
    ("listening_on", "client", "headers"),
    [
        ("0.0.0.0", None, LOCAL),
        ("::", None, LOCAL),
        (None, None, LOCAL),
        ("192.0.2.1", None, LOCAL),
        ("127.0.0.1", "192.0.2.1", LOCAL),
        ("127.0.0.1", None, {**LOCAL, "Origin": "https://bench.example.com"}),
        ("127.0.0.1", None, {"Host": "bench.example.com"}),
        ("127.0.0.1", None, {**LOCAL, "X-Forwarded-For": "192.0.2.1"}),
    ],
)
def test_everyone_else_may_only_look(listening_on, client, headers):
    assert not is_private(listening_on, client, headers)


@pytest.mark.parametrize("has_proc", [True, False])
def test_a_connection_is_ours_only_while_our_user_holds_it(has_proc, monkeypatch, tmp_path):
    if not has_proc:
        monkeypatch.setattr(access, "LINUX_SOCKETS", tmp_path / "tcp")
    with socket.create_server(("127.0.0.1", 0)) as listening:
        with socket.create_connection(server := listening.getsockname()) as connection:
            client = connection.getsockname()
            assert access.is_ours(client, server)
            assert not access.is_ours((client[0], client[1] ^ 1), server)
        assert not access.is_ours(client, server)


@pytest.mark.skipif(not access.LINUX_SOCKETS.exists(), reason="reads Linux's table of sockets")
def test_another_users_connection_is_not_ours(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listening:
        server, other_user = listening.getsockname(), os.getuid() + 1
        monkeypatch.setattr(os, "getuid", lambda: other_user)
        with socket.create_connection(server) as connection:
            assert not access.is_ours(connection.getsockname(), server)


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="only root can connect as another user")
def test_another_user_of_the_machine_explores_and_plans_but_changes_nothing(server, visitor):
    form = "/run?run_model=linear-8x8"
    link = shared_link(owners := visitor.open(form))
    os.seteuid(NOBODY)
    try:
        other = Visitor(server.url)
    finally:
        os.seteuid(0)
    with closing(other):
        theirs = other.open(link)
        assert [[button.disabled for button in page.of_kind("button")] for page in (owners, theirs)] == [
            [False],
            [True],
        ]
        assert "read-only" in other.open("/import").text()
        for page in ("/size?plan_rank=48", "/plan?plan_rank=48"):
            assert answer(drawn := other.open(page)) == answer(visitor.open(page)) != ""
            assert [upload.disabled for upload in drawn.of_kind("file_uploader")] == [False]
