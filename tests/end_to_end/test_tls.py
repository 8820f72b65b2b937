"""A real server with --http-tls, and real clients."""

import subprocess

import pytest

from tests.support.certificates import authority, tls_flags
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.server import COMMAND, ForkedServer, clean_environment, greedy


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    limits = {"max_concurrent_requests": 12, "max_total_tokens": 600, "payload_limit": 100_000}
    with ForkedServer(tiny_model, **limits, **tls_flags(tmp_path_factory.mktemp("tls"))) as server:
        yield server


def test_the_log_gives_an_https_url_that_streams(server):
    assert server.url.startswith("https://127.0.0.1:")
    server.wait_for_log(f"curl -N {server.url}/generate_stream")
    events = server.stream("/v1/completions", **greedy("A line", 5, stream=True))
    assert (events[-2]["choices"][0]["finish_reason"], events[-1]) == ("length", "[DONE]")


@pytest.mark.soak
def test_the_worst_case_is_survived(server):
    flags = "--worst-case", "--rounds", "1", "--vocab-size", str(VOCAB_SIZE)
    with authority().cert_pem.tempfile() as trusted:
        environment = clean_environment() | {"SSL_CERT_FILE": trusted}
        ended = subprocess.run(
            [COMMAND, "bench", server.url, *flags], env=environment, capture_output=True, text=True
        )
    assert (ended.returncode, "No failures" in ended.stdout) == (0, True), ended
