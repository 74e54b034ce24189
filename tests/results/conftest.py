import contextlib
import shutil
from pathlib import Path

import pytest
from live_runs import Live
from test_results import command


@pytest.fixture
def live():
    with contextlib.closing(Live()) as kept:
        yield kept


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        yield chromium
        chromium.close()


@pytest.fixture
def open_report(browser):
    """Any console message, error or request beyond the page's own address fails the test."""
    contexts, faults = [], []

    def opened(address=None, width=1280, **options):
        if address is None:
            command("report")
            address = Path("report.html").absolute().as_uri()
        contexts.append(browser.new_context(viewport={"width": width, "height": 900}, **options))
        page = contexts[-1].new_page()
        page.on("console", lambda it: "net::ERR_" in it.text or faults.append(it.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda it: it.url.startswith((address, "data:")) or faults.append(it.url))
        page.goto(address)
        return page

    yield opened
    for context in contexts:
        context.close()
    assert not faults
