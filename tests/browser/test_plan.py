import json

from playwright.sync_api import expect

from perf import catalog
from tests.browser.helpers import choose, control, main, parameters, settle
from tests.helpers import EXAMPLE_CONFIGS


def enter(page, key, text):
    settle(page)
    control(page, key).locator("input").fill(text)
    page.keyboard.press("Enter")
    page.wait_for_url(lambda _: parameters(page).get(key) == [text])


def answer(page):
    return main(page).locator(".answer").first


def test_a_job_is_planned_shared_changed_and_dry_run(server, visit):
    page = visit(f"{server.url}/plan")
    choose(page, "plan_quantization", "nf4")
    enter(page, "plan_tokens", "1B")
    enter(page, "plan_price", "2,50")
    expect(answer(page)).to_contain_text("Llama-3.1-8B, 4-bit, rank 16 on RTX 4090: it fits")
    expect(answer(page)).to_contain_text("which would cost")
    hours, cost = (float(n.replace(",", "")) for n in answer(page).inner_text()[:-1].split()[-6::5][:2])
    assert "Over 1B tokens" in answer(page).inner_text() and abs(cost / hours - 2.5) < 0.01
    expect(main(page).locator(".figure.estimated")).to_have_count(4)
    expect(main(page)).to_contain_text("Fusing saves an estimated 0.6 GiB")
    enter(page, "plan_seq_len", "0")
    expect(main(page)).to_contain_text("“Sequence length” must be at least 1")

    # What follows from the length must follow it for whoever opens the link, too.
    page.goto(f"{server.url}/plan?plan_model=Qwen3-VL-32B&plan_gpu=H200")
    settle(page)
    page.get_by_role("button", name="Share").click()
    shared = page.get_by_test_id("stPopoverBody").locator("code").first.inner_text()
    answers = []
    for address in (page.url, shared):
        page.goto(address)
        enter(page, "plan_seq_len", "65536")
        expect(answer(page)).to_contain_text("does not fit")
        answers.append(answer(page).inner_text())
    assert answers[0] == answers[1]

    config = json.dumps(catalog.configs()["SmolLM2-135M"] | {"num_hidden_layers": 1})
    page.goto(f"{server.url}/plan?plan_dropout=0&plan_grad_accum=1&plan_config={config}")
    expect(page.get_by_role("progressbar")).to_be_visible()
    expect(answer(page)).to_contain_text("takes an estimated")
    expect(answer(page)).to_contain_text("the pasted config")
    choose(page, "plan_model", "Qwen3-8B")
    expect(answer(page)).to_contain_text("Qwen3-8B, rank 16")

    page.get_by_role("button", name="Upload your training config").click()
    page.locator("input[type=file]").set_input_files(EXAMPLE_CONFIGS / "axolotl.yaml")
    expect(answer(page)).to_contain_text("SmolLM2-135M")
    expect(main(page)).to_contain_text("optimizer adamw_8bit")
