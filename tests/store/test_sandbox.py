from contextlib import closing

import pytest

from perf.errors import InputError
from perf.store.database import Store
from perf.store.sandbox import Caps, Sandbox
from tests.helpers import invoke, store_run

CAPS = Caps(rows=5, seconds=60, memory_mib=200)


@pytest.fixture
def sandbox():
    with closing(Sandbox()) as opened:
        yield opened


def test_each_cap_stops_a_query_and_the_next_one_runs(sandbox):
    table, truncated, _ = sandbox.query("FROM range(10000000000)", CAPS)
    assert (len(table), truncated) == (5, True)
    with pytest.raises(InputError, match="time limit"):
        sandbox.query("SELECT sum(hash(range)) FROM range(1000000000000)", CAPS._replace(seconds=0.3))
    with pytest.raises(InputError, match="memory limit"):
        sandbox.query("SELECT len(list(range)) FROM range(2000000000)", CAPS)
    with pytest.raises(InputError, match="memory limit"):
        sandbox.query("SELECT repeat('x', 900000000)", CAPS)
    store_run("a", {"peft": [1.0]})
    table, truncated, _ = sandbox.query("SELECT run_id FROM results WHERE gpu = 'Test GPU'", CAPS)
    assert (table.to_pylist(), truncated) == ([{"run_id": "a"}], False)


def test_no_file_is_read_or_written(sandbox, tmp_path):
    (tmp_path / "private.csv").write_text("a\n1\n")
    for sql in (
        f"FROM read_text('{tmp_path}/private.csv')",
        f"FROM '{tmp_path}/private.csv'",
        f"FROM glob('{tmp_path}/*')",
        f"COPY results TO '{tmp_path}/out.csv'",
        f"ATTACH '{tmp_path}/out.db'",
        "FROM query('DELETE FROM stored')",
    ):
        with pytest.raises(InputError):
            sandbox.query(sql, CAPS)
    assert [path.name for path in tmp_path.iterdir()] == ["private.csv"]


def test_the_command_says_when_rows_are_left_out():
    result = invoke("query", "FROM range(9)", "--max-rows", 3, "--format", "csv")
    assert result.stdout.split() == ["range", "0", "1", "2"] and "--max-rows" in result.stderr


@pytest.mark.parametrize("ending", ["", ";", " -- why", "; -- why; not", ";\n/* why */;\n"])
def test_a_query_may_end_in_a_semicolon_and_a_comment(ending):
    assert Store().query(f"SELECT 'é;' AS text{ending}", max_rows=2).to_pylist() == [{"text": "é;"}]
