from pathlib import Path

import pytest

from perf.importers import sources, staging
from perf.importers.parsed import Options
from perf.store import database
from tests.helpers import invoke

IMPORTED = "FROM throughput WHERE import_id IS NOT NULL ORDER BY seq_len, tags['name'], implementation"


@pytest.fixture(autouse=True)
def without_shipped_results(tmp_path, monkeypatch):
    """They are most of the time that a store takes to open."""
    monkeypatch.setattr("perf.paths.SHIPPED", tmp_path / "no shipped results")


@pytest.fixture
def bring(tmp_path, monkeypatch, without_shipped_results):
    """Imports each content from a file whose name tells nothing, and returns all imported rows."""
    store = database.Store()
    monkeypatch.setattr(database, "Store", lambda: store)

    def imported(*contents, flags=()):
        files = [tmp_path / f"file {index}" for index in range(len(contents))]
        for file, content in zip(files, contents, strict=True):
            file.write_bytes(content if isinstance(content, bytes) else content.encode())
        invoke("import", *files, *flags)
        store.refresh()
        return store.at(None).rows(IMPORTED)

    return imported


@pytest.fixture
def read(tmp_path):
    """A content's rows and what the preview says of them, without a store. `gpu` and `model` are given."""

    def prepared(content, settings=(), mapping=(), **more):
        file = content if isinstance(content, Path) else tmp_path / "file"
        if not isinstance(content, Path):
            file.write_bytes(content if isinstance(content, bytes) else content.encode())
        options = Options({"model": "m", "gpu": "g"}) | staging.parse_options(settings, mapping, **more)
        parts, skipped = staging.prepare_all(sources.on_disk([file]), options)
        said = [str(text) for part in parts for text in (*part.notes, *part.questions, *part.doubts)]
        return [row for part in parts for row in part.rows.to_dicts()], " ".join([*said, *skipped])

    return prepared
