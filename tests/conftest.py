import os

import pytest

from support import forking

os.environ.setdefault("OMP_NUM_THREADS", "1")  # more threads only slow tiny models down
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of a thousand processes would compile realsys anew
forking.install()

# Tests of start-up, ownership and packaging. Their processes import little, so they lose no time by it.
FRESH_INTERPRETERS = {"control", "launch", "name_resolve", "packaging", "test_imports.py"}


@pytest.fixture(scope="session", autouse=True)
def _private_folder(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def _no_secrets_of_other_tests(monkeypatch):
    monkeypatch.setattr("realsys.masking._known", {})


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from support.tiny import save_model

    return save_model(tmp_path_factory.mktemp("model"), spread=0.05)


@pytest.fixture
def server():
    from support.serving import Served

    with Served() as served:
        yield served


def pytest_collection_modifyitems(items):
    """Files of whole runs go first. They have few tests, so xdist would leave them to one worker at the end."""
    items.sort(key=lambda item: not {"Run", "train"} & vars(item.module).keys())


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    listed = FRESH_INTERPRETERS & set(item.path.relative_to(item.config.rootpath).parts)
    forking.enabled = not listed and not item.get_closest_marker("fresh_interpreters")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"no test may be skipped in CI: {report.longrepr}"
    return report
