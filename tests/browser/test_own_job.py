import shlex

from playwright.sync_api import expect

from perf.jobs import queue
from tests.browser.helpers import bars, choose, control, main, parameters, settle
from tests.helpers import small_config, stored

# With a flag that only this file sets.
UPLOADS = {
    "adapter_config.json": ("PEFT", "--rank 16 --seq-len 2048"),
    "llama_factory.yaml": ("LLaMA-Factory", "--targets down_proj,q_proj,v_proj"),
    "torchtune.yaml": ("torchtune", "--adapter-precision bf16 --phase gradient --rank 64"),
    "trl.yaml": ("TRL", "--quantization nf4"),
    "axolotl.yaml": ("axolotl", "--rank 32 --seq-len 16 --batch 2"),
}


def upload(page, file):
    settle(page)
    for remove in page.get_by_test_id("stFileUploader").get_by_role("button", name="Remove").all():
        remove.click()
        settle(page)
    page.locator("input[type=file]").set_input_files(file)


def test_the_page_opens_on_a_typical_job_refuses_a_large_one_and_measures_an_uploaded_one(
    bitsandbytes, server, visit, tmp_path
):
    page = visit(f"{server.url}/run")
    run = page.get_by_role("button", name="Run benchmark")
    expect(main(page)).to_contain_text(
        "--rank 16 --seq-len 256 --batch 1 --grad-accum 1 --loss-tokens 16 --dropout 0.05"
    )
    expect(run).to_be_enabled()
    assert parameters(page) == {}

    choose(page, "run_model", "Qwen3-VL-32B")
    assert parameters(page)["run_preset"] == ["typical"]
    page = visit(
        f"{server.url}/run?run_model=Qwen3-VL-32B&run_preset=typical&run_precision=fp32&run_device=cpu&run_rank=8192"
    )
    run = page.get_by_role("button", name="Run benchmark")
    expect(main(page)).to_contain_text("of its 64 layers would fit")
    expect(run).to_be_disabled()

    (stranger := tmp_path / "notes.yaml").write_text("just: <b>words</b>")
    upload(page, stranger)
    expect(main(page)).to_contain_text("notes.yaml is not a training config")
    for name, (tool, flags) in UPLOADS.items():
        upload(page, small_config(name, tmp_path))
        expect(main(page)).to_contain_text(f"{name} is a config of {tool}.")
        expect(main(page).locator("pre")).to_contain_text(flags)
    expect(main(page)).to_contain_text("sample_packing")
    expect(control(page, "run_rank").locator("input")).to_have_value("32")

    settle(page)
    run.click()
    expect(main(page)).to_contain_text("Finished")
    expect(bars(page)).to_have_count(3)
    rows = stored("FROM results WHERE source = 'measured' AND NOT shipped ORDER BY implementation")
    assert [(row["implementation"], row["status"], row["quantization"], row["dropout"]) for row in rows] == [
        (name, "ok", "nf4", 0.05) for name in ("fused_adapter_dropout", "fused_reuse", "lora", "peft")
    ]
    assert queue.jobs()[0].arguments == shlex.split(rows[0]["command"])[2:] and not server.has_loaded_torch()
