import pytest

from perf.store.database import Store
from scripts import print_tables


@pytest.mark.parametrize("path", print_tables.DOCUMENTS, ids=lambda path: path.name)
def test_the_tables_are_those_of_the_shipped_results(path):
    text = path.read_text(encoding="utf-8")
    emptied = print_tables.TABLE.sub(r"\1\3", text)
    assert emptied != text
    assert print_tables.reprinted(emptied, Store().at(None)) == text, "make tables mends it"
