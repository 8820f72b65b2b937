import pytest

from tests.router.transport import harness
from tests.support.certificates import tls_flags


@pytest.fixture(params=["http", "https"])
def scheme(request, monkeypatch, tmp_path):
    """Runs a test of `harness.serving` with and without TLS."""
    if request.param == "https":
        monkeypatch.setattr(harness, "DEFAULT_FLAGS", harness.DEFAULT_FLAGS | tls_flags(tmp_path))
    return request.param
