import pytest

from tests.support.injected import fake_cuda
from tests.support.interpreter import interpret_kernels

interpret_kernels()


@pytest.fixture
def torch_cuda(monkeypatch):
    """Gives this process a GPU."""
    return lambda **card: fake_cuda.install(fake_cuda.Card(**card), monkeypatch.setattr)
