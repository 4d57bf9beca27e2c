import contextlib

import pytest

from realsys.name_resolve import open_store
from support.control import Pythons, RedisServer


@pytest.fixture
def redis_server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture(params=["redis", "files"])
def url(request, tmp_path):
    return request.getfixturevalue("redis_server").url if request.param == "redis" else (tmp_path / "a b").as_uri()


@pytest.fixture
def opened(url):
    """Opens the store again, as another owner."""
    with contextlib.ExitStack() as stores:
        yield lambda: stores.enter_context(open_store(url))


@pytest.fixture
def store(opened):
    return opened()


@pytest.fixture
def python():
    with Pythons() as start:
        yield start
