import os

import pytest

# Triton reads this when a kernel is defined.
os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def torch_cuda(monkeypatch):
    """Gives this process a GPU."""
    from tests.support.injected import fake_cuda

    return lambda **card: fake_cuda.install(fake_cuda.Card(**card), monkeypatch.setattr)
