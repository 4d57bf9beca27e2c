import pytest

from serve_support import Served


@pytest.fixture
def server():
    with Served() as served:
        yield served
