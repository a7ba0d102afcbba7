import pytest

from perf.ui.kit.access import is_private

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
