import pytest

from support.serving import Served, byte_model, byte_tokenizer


@pytest.fixture(scope="module")
def writer():
    """A server that can write any text."""
    with Served(byte_model(), byte_tokenizer()) as served:
        yield served
