import pytest

from tests.helpers import invoke, stored


@pytest.fixture
def bring(tmp_path):
    """Imports each content from a file whose name tells nothing, and returns all imported rows."""

    def imported(*contents, flags=()):
        files = [tmp_path / f"file {index}" for index in range(len(contents))]
        for file, content in zip(files, contents, strict=True):
            file.write_bytes(content if isinstance(content, bytes) else content.encode())
        invoke("import", *files, *flags)
        return stored(
            "FROM throughput WHERE import_id IS NOT NULL ORDER BY seq_len, tags['name'], implementation"
        )

    return imported
