import json

from playwright.sync_api import expect

from tests.browser.helpers import bars, choose, main, parameters, settle
from tests.helpers import invoke, stored


def output_folder(folder, use_dora, seconds_a_step):
    folder.mkdir(parents=True)
    adapter = {"peft_type": "LORA", "base_model_name_or_path": "meta-llama/Llama-3.1-8B-Instruct", "r": 16}
    steps = [
        {
            "step": step,
            "loss": 1.0,
            "train_runtime": step * seconds_a_step,
            "num_input_tokens_seen": step * 8192,
        }
        for step in range(10, 100, 10)
    ]
    documents = {
        "adapter_config.json": adapter | {"lora_dropout": 0.05, "use_dora": use_dora},
        "trainer_state.json": {"global_step": 90, "log_history": steps},
    }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
    (folder / "adapter_model.safetensors").write_bytes(b"weights")


def fill_in(place, label, text):
    place.get_by_role("combobox", name=label, exact=True).fill(text)
    place.page.get_by_role("option", name=text, exact=True).click()


def test_runs_are_dropped_in_compared_corrected_and_removed(server, visit, tmp_path, data_dir):
    output_folder(tmp_path / "runs" / "lora", False, 1.5)
    output_folder(tmp_path / "runs" / "dora", True, 4.5)
    page = visit(f"{server.url}/import?until=2026-01-01")
    settle(page)
    page.locator("input[webkitdirectory]").set_input_files(tmp_path / "runs")
    expect(main(page).get_by_text("Fill in GPU below")).to_have_count(2)
    settle(page)
    expect(main(page).get_by_test_id("stFileChipIconError").locator("visible=true")).to_have_count(0)
    fill_in(main(page), "GPU", "H100")
    expect(main(page)).to_contain_text("2 results: 2 new")
    assert list(data_dir.glob("*.parquet")) == []
    settle(page)
    page.get_by_role("button", name="Store 2 new results").click()
    page.get_by_role("link", name="See them on the Throughput page").click()
    answer = main(page).locator(".answer").first
    expect(answer).to_contain_text(
        "Llama-3.1-8B on H100, your DoRA run takes 3.00× the time of your LoRA run"
    )
    expect(answer).to_contain_text("Fusing is estimated at ≈")
    assert "until" not in parameters(page)

    page.get_by_role("link", name="Import", exact=True).click()
    page.get_by_role("button", name="Correct").click()
    fill_in(page.get_by_role("dialog"), "GPU", "H200")
    page.get_by_role("button", name="Save").click()
    expect(main(page)).to_contain_text("Corrected import")
    assert stored("SELECT DISTINCT gpu FROM results WHERE source = 'imported'") == [{"gpu": "H200"}]
    page.get_by_role("button", name="Remove", exact=True).click()
    page.get_by_role("button", name="Remove its results").click()
    expect(main(page)).to_contain_text("Removed import ")
    assert list(data_dir.glob("*.parquet")) == []

    file = tmp_path / "export.csv"
    file.write_text("Name,MODEL_SIZE,samples_per_second,env.MPSIZE\na,mine,100,16\nb,mine,250,2\n")
    page.locator("input[type=file]:not([webkitdirectory])").set_input_files(file)
    page.get_by_text("Other columns and tags").click()
    page.get_by_label("What the files lack").fill("gpu=H20")
    page.keyboard.press("Control+Enter")
    page.get_by_role("button", name="Store 2 new results").click()
    expect(main(page)).to_contain_text("Stored import ")

    page.goto(f"{server.url}/throughput?until=2026-01-01")
    page.get_by_role("button", name="Show it").click()
    expect(answer).to_contain_text("Samples/s of all GPUs: 100.00")
    choose(page, "group", "tag:env.MPSIZE")
    expect(bars(page, "env.MPSIZE 2")).to_have_count(1)
    expect(main(page).locator("table.rows tbody tr").first).to_contain_text("250.00")


def test_files_of_one_name_are_told_apart_and_the_new_import_is_plotted(server, visit, tmp_path):
    older = tmp_path / "older.csv"
    older.write_text("model,gpu,method,tokens_per_s_per_gpu\n" + "".join(f"{m},L4,lora,9\n" for m in "abc"))
    invoke("import", older)
    for name, seconds in (("a", 1.5), ("b", 4.5)):
        (tmp_path / name).mkdir()
        steps = [{"step": step, "loss": 1.0, "train_runtime": step * seconds} for step in range(10, 100, 10)]
        (tmp_path / name / "trainer_state.json").write_text(json.dumps({"log_history": steps}))
    page = visit(f"{server.url}/import")
    settle(page)
    page.locator("input[type=file]:not([webkitdirectory])").set_input_files(
        [tmp_path / n / "trainer_state.json" for n in "ab"]
    )
    expect(main(page)).to_contain_text("trainer_state.json 1,500 ms a step")
    expect(main(page)).to_contain_text("trainer_state.json (2) 4,500 ms a step")
    page.get_by_text("Other columns and tags").click()
    page.get_by_label("What the files lack").fill("gpu=L4\nmodel=new\nmethod=lora")
    page.keyboard.press("Control+Enter")
    page.get_by_role("button", name="Store 2 new results").click()
    page.get_by_role("link", name="See them on the Throughput page").click()
    expect(bars(page, "new, trainer_state.json")).to_have_count(2)
