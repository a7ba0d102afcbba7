from urllib.parse import parse_qs, urlsplit

from playwright.sync_api import expect


def settle(page):
    expect(page.get_by_role("heading", level=1)).to_have_count(2)
    page.wait_for_timeout(300)
    expect(page.get_by_test_id("stApp")).to_have_attribute("data-test-script-state", "notRunning")


def choose(page, key, option, label=None):
    settle(page)
    box = control(page, key).locator("input")
    box.click()
    box.fill(label or option)
    page.get_by_role("option", name=label or option, exact=True).click()
    page.wait_for_url(lambda _: option in parameters(page).get(key, []))
    page.locator("h1").first.click()  # closes the list


def enter(page, key, text):
    settle(page)
    control(page, key).locator("input").fill(text)
    page.keyboard.press("Enter")


def upload(page, *files):
    """Into the box for a training config, which each upload empties."""
    settle(page)
    if not page.locator("input[type=file]").count():
        page.get_by_role("button", name="Drop your config").click()
    page.locator("input[type=file]").set_input_files(files)


def control(page, key):
    return page.locator(f".st-key-{key}")


def parameters(page):
    return parse_qs(urlsplit(page.url).query)


def bars(page, title="Speedup"):
    return page.get_by_test_id("stMain").locator(f'[aria-roledescription="bar"][aria-label*="{title}"]')


def points(page, words):
    return main(page).locator(f'[aria-roledescription="point"][aria-label^="Speedup"][aria-label*="{words}"]')


def download(page, label, folder):
    with page.expect_download() as started:
        page.get_by_test_id("stPopoverBody").get_by_role("button", name=label).click()
    started.value.save_as(file := folder / started.value.suggested_filename)
    return file


def answer(page):
    return main(page).locator(".answer").first


def main(page):
    return page.get_by_test_id("stMain")
