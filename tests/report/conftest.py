import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        pytest.skip("needs chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def open_page(browser):
    """Open pages in a viewport tall enough to render every figure. Fail on any error, dialog or extra request."""
    errors, context = [], browser.new_context(viewport={"width": 1280, "height": 5000}, offline=True)

    def open_page(path):
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("dialog", errors.append)
        page.on("console", lambda message: errors.extend([message.text] * (message.type == "error")))
        page.on(
            "request",
            lambda request: errors.extend({request.url} - {path.as_uri()} if request.url[:5] != "data:" else ()),
        )
        page.goto(path.as_uri())
        page.wait_for_function("() => !document.querySelector('figure:not([data-drawn])')", timeout=120_000)
        return page

    yield open_page
    context.close()
    assert not errors
