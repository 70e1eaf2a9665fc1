import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from commands import command

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("needs Chromium")
    # Only a hang takes this long.
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def opened(browser):
    """Exports a trace, and opens its page offline. No page may ask for anything, or put anything in the console."""
    contexts, complaints = [], []

    def opened(trace="run.tape", *flags, width=1600, **options):
        done = command("export", trace, "--format", "html", "-o", "run.html", *flags)
        assert done.returncode == 0 and "It discloses" in done.stderr, done.stderr
        assert Path("run.html").stat().st_size < 2_000_000
        contexts.append(browser.new_context(offline=True, viewport={"width": width, "height": 950}, **options))
        page, address = contexts[-1].new_page(), Path("run.html").resolve().as_uri()
        page.set_default_timeout(120_000)
        for event in ("console", "pageerror", "dialog"):
            page.on(event, complaints.append)
        page.on("request", lambda request: request.url == address or complaints.append(request))
        page.goto(address)
        page.locator(".inspector h2, .explorer > p").first.wait_for()
        return page

    yield opened
    for context in contexts:
        context.close()
    assert complaints == []
