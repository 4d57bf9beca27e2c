import pytest

from realsys.cli import main
from support.browser import Page, open_browser


@pytest.fixture(scope="session")
def browser():
    with open_browser() as browser:
        yield browser


@pytest.fixture
def report(browser, tmp_path):
    """Takes the arguments of `realsys report`, and opens the page. A script's error on it fails the test."""
    page = Page(browser, tmp_path / "report.html")

    def look_at(*args):
        assert main(["report", *map(str, args), "-o", str(page.path)]) == 0
        return page.open()

    yield look_at
    page.phone(False)
    assert browser.get_log("browser") == []
