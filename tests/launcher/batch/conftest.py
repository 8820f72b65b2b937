import pytest

from tests.support.batches import Endpoint, write_lines


@pytest.fixture
def endpoint():
    with Endpoint() as endpoint:
        yield endpoint


@pytest.fixture
def source(tmp_path):
    return write_lines(tmp_path / "in.jsonl", ["a", "b", "c"])


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"
