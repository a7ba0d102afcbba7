import json

from perf import paths
from tests.dora.helpers import llama
from tests.dora.test_measure import runs_in
from tests.dora.test_trl import tokenizer


def test_the_notebooks_cells_train_measure_and_offer_the_file(tmp_path, monkeypatch, capsys):
    llama().save_pretrained(model := tmp_path / "tiny")
    tokenizer().save_pretrained(model)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")  # so that the notebook's own setting is undone
    cells = json.loads((paths.ROOT / "examples" / "measure.ipynb").read_text())["cells"]
    install, *sources = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    assert "--no-deps" in install

    names = {}
    for source in sources:
        exec(source, names)
        names |= {"MODEL": str(model), "TOKENS": 8, "STEPS": 2, "SECONDS": 0}
    trained, measured = runs_in(tmp_path / "out")
    assert (trained["kind"], measured["kind"], measured["job"]["model"]) == ("training", "measure", "tiny")
    assert [result["status"] for result in measured["results"]] == ["ok"] * 4
    assert "Download out/dorabench.json" in capsys.readouterr().out
