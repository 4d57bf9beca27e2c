import pytest

from serve_support import Served, byte_model, byte_tokenizer


@pytest.fixture
def server():
    with Served() as served:
        yield served


@pytest.fixture(scope="module")
def writer():
    """A server that can write any text."""
    with Served(byte_model(), byte_tokenizer()) as served:
        yield served
