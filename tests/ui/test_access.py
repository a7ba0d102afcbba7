import os
import shutil
import socket
import subprocess
import sys
from contextlib import closing, contextmanager

import psutil
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from perf.ui.kit import access
from perf.ui.kit.access import is_private
from scripts.visitor import Visitor
from tests.server import Server
from tests.ui.helpers import answer, shared_link

NOBODY = 65534
LOCAL = {"Host": "localhost:8501"}
on_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="names a process and reads sockets as Linux does"
)
FORWARDER = """
import select, socket, sys
from pathlib import Path
Path("/proc/self/comm").write_text(sys.argv[1])
listening = socket.create_server(("127.0.0.1", 0))
print(listening.getsockname()[1], flush=True)
near, far = listening.accept()[0], socket.create_connection(("127.0.0.1", int(sys.argv[2])))
while data := (ready := select.select([near, far], [], [])[0][0]).recv(65536):
    (far if ready is near else near).sendall(data)
"""
# Streamlit's own lookups never run here, even if the dashboard should fail to replace them.
SERVING_WITH_MOCK_LOOKUPS = """
from streamlit import net_util
net_util.get_external_ip = net_util.get_internal_ip = lambda: print("Looked up", flush=True)
from perf.cli import main
main()
"""


@contextmanager
def forwarder(name, port):
    """A program of this name, which passes one connection on. Gives its port."""
    command = [sys.executable, "-c", FORWARDER, name, str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield int(process.stdout.readline())
        finally:
            process.kill()


@contextmanager
def connection_from(name):
    """Gives its two ends."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listening,
        forwarder(name, listening.getsockname()[1]) as port,
        socket.create_connection(("127.0.0.1", port)),
        listening.accept()[0] as accepted,
    ):
        yield accepted.getpeername(), accepted.getsockname()


@pytest.fixture
def hide(monkeypatch):
    """Makes this test's programs of these names refuse to show their sockets, and unlists all others."""
    connections, listed = psutil.Process.net_connections, psutil.process_iter

    def hiding(*names):
        def refusing(process, kind):
            if process.name() in names:
                raise psutil.AccessDenied(process.pid)
            return connections(process, kind)

        own = psutil.Process().children()
        monkeypatch.setattr(psutil.Process, "net_connections", refusing)
        monkeypatch.setattr(psutil, "process_iter", lambda *a, **k: (p for p in listed(*a, **k) if p in own))

    return hiding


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


@on_linux
@pytest.mark.parametrize("has_proc", [True, False])
def test_a_connection_is_ours_only_while_our_browser_holds_it(has_proc, monkeypatch, tmp_path):
    if not has_proc:
        monkeypatch.setattr(access, "LINUX_SOCKETS", tmp_path / "tcp")
    with connection_from("firefox-esr") as (client, server):
        assert access.is_ours(client, server)
        assert not access.is_ours((client[0], client[1] ^ 1), server)
    assert not access.is_ours(client, server)


@on_linux
def test_another_users_connection_is_not_ours(monkeypatch):
    other_user = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other_user)
    with connection_from("sshd") as ends:
        assert not access.is_ours(*ends)


@on_linux
@pytest.mark.parametrize(
    ("program", "is_owner"),
    [("sshd", True), ("sshd-session", True), ("ssh", False), ("socat", False), ("operator-proxy", False)],
)
def test_of_our_own_forwarders_only_an_ssh_login_counts_as_us(program, is_owner, server):
    with forwarder(program, server.port) as port, closing(Visitor(f"http://127.0.0.1:{port}")) as visitor:
        assert ("read-only" not in visitor.open("/import").text()) == is_owner


@on_linux
@pytest.mark.parametrize(
    ("holder", "idle", "hidden", "is_owner"),
    [
        ("sshd", "socat", ["sshd"], True),
        ("sshd", "ssh-agent", ["sshd", "ssh-agent"], True),
        ("socat", "sshd", ["sshd"], False),
        ("caddy", "sshd", ["caddy", "sshd"], False),
        ("ssh-agent", "socat", ["ssh-agent"], False),
    ],
)
def test_a_hidden_socket_is_sshds_only_if_it_can_be_no_forwarders(holder, idle, hidden, is_owner, hide):
    with connection_from(holder) as ends, forwarder(idle, ends[1][1]):
        hide(*hidden)
        assert access.is_ours(*ends) == is_owner


@on_linux
def test_without_linuxs_table_a_hidden_socket_could_be_anyones(hide, monkeypatch, tmp_path):
    monkeypatch.setattr(access, "LINUX_SOCKETS", tmp_path / "tcp")
    with connection_from("sshd") as ends:
        hide("sshd")
        assert not access.is_ours(*ends)


@on_linux
@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="only root can give a file away")
def test_only_our_own_user_can_claim_a_connection(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with connection_from("python") as (client, server):
        access.claim(client[1]).touch()
        assert access.is_ours(client, server)
        shutil.chown(access.claim(client[1]), NOBODY)
        assert not access.is_ours(client, server)


def test_another_site_is_refused_without_a_question_to_any_outside_service():
    command = [sys.executable, "-c", SERVING_WITH_MOCK_LOOKUPS, "serve"]
    with (
        Server(command, stdout=subprocess.PIPE, text=True) as server,
        pytest.raises(InvalidStatus, match="403"),
    ):
        address = f"ws://127.0.0.1:{server.port}/_stcore/stream"
        connect(address, origin="https://elsewhere.invalid", proxy=None, open_timeout=120).__enter__()
    # Nor is there Streamlit's welcome, which makes the same lookup when it serves beyond loopback.
    assert server.process.communicate()[0] == f"The dashboard is at {server.url}\n"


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
