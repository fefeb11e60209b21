"""Chromium, through Playwright, for the web page's tests."""

import io
import re
import shutil

import numpy as np
import pytest

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
PATIENCE = 60_000  # ms


class Page:
    """Playwright's page, with short ways to what a user sees."""

    def __init__(self, page, url):
        self._page, self._url = page, url

    def __getattr__(self, name):
        return getattr(self._page, name)

    def open(self, address):
        self._page.goto(f"{self._url}/#{address}")

    def press(self, name, role="button"):
        self.get_by_role(role, name=name, exact=True).click()

    def field(self, name):
        return self.get_by_label(name, exact=True).locator("visible=true")

    def node(self, name):
        return self.locator(".node", has=self.get_by_text(name, exact=True))

    @property
    def result(self):
        return self.locator(".result:visible")

    def expect_values(self, *tensors):
        """The values of all tensors in the result, whatever their spacing."""
        patterns = [
            re.compile(r"\s*".join(["^", *map(re.escape, text.replace(" ", "")), "$"])) for text in tensors
        ]
        expect(self.result.locator("pre")).to_have_text(patterns)

    def upload(self, *files):
        self.get_by_label("Upload a model").set_input_files(files)

    def downloaded(self, name):
        with self.expect_download() as event:
            self.press(name)
        return event.value.path().read_bytes()


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    expect.set_options(timeout=PATIENCE)
    with playwright.sync_playwright() as driver:
        launched = driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-quic"])
        yield launched
        launched.close()


@pytest.fixture
def visit(browser):
    """Opens pages, which must raise no error and load nothing from elsewhere."""
    context, troubles = browser.new_context(), []
    context.set_default_timeout(PATIENCE)

    def opened(url):
        page = context.new_page()
        page.on("pageerror", troubles.append)
        page.on("request", lambda x: x.url.removeprefix("blob:").startswith(url) or troubles.append(x.url))
        return Page(page, url)

    yield opened
    context.close()
    assert troubles == []


@pytest.fixture
def page(visit, server, client):
    def names():
        return {entry["name"] for entry in server.http.get("/v1/graphs").json()["graphs"]}

    before = names()
    yield visit(server.url)
    for name in names() - before:
        client.delete_graph(name)


def npy(array, name="x.npy", save=np.save):
    save(buffer := io.BytesIO(), array)
    return {"name": name, "mimeType": "application/octet-stream", "buffer": buffer.getvalue()}
