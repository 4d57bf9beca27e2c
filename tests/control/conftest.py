import contextlib
import threading

import psutil
import pytest

from realsys import make_controller
from support.control import Journal, Pythons, RedisServer, alive, until


@pytest.fixture(autouse=True)
def nothing_is_left_behind(monkeypatch):
    monkeypatch.delenv("REALSYS_NAME_STORE", raising=False)
    monkeypatch.delenv("REALSYS_SECRET_FILE", raising=False)
    processes, threads = set(psutil.Process().children()), set(threading.enumerate())
    yield
    assert [child for child in set(psutil.Process().children()) - processes if alive(child.pid)] == []
    until(lambda: not [thread for thread in set(threading.enumerate()) - threads if "realsys" in thread.name], 10)


@pytest.fixture
def control(tmp_path):
    """Makes controllers, by default on a file store, which starts fastest."""
    with contextlib.ExitStack() as controllers:

        def make(*groups, trial="trial", **options):
            options.setdefault("name_store", (tmp_path / "names").as_uri())
            controller = make_controller("zmq", "exp", trial, **options)
            controllers.callback(controller.close)
            if groups:
                controller.start(groups)
            return controller

        yield make


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path / "journal")


@pytest.fixture
def gate(tmp_path):
    """A file for a probe to wait for."""
    return tmp_path / "gate"


@pytest.fixture
def redis_server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture
def python():
    with Pythons() as start:
        yield start
