"""A download may be as slow as it likes, but one that stands still ends the start."""

import socket
import subprocess
import sys
import threading

import httpx
import pytest

from plimsoll_launcher.progress.download import DownloadProgress
from tests.support import hub as fake_hub
from tests.support.server import PATIENCE, Server, wait_until

# It keeps what arrives in memory, and has a timer, as the Hub's client does.
CLIENT = """
import socket, sys
connection = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
connection.settimeout(0.05)
while True:
    try:
        if not connection.recv(1):
            break
    except TimeoutError:
        pass
"""


@pytest.fixture
def download():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
        command = [sys.executable, "-c", CLIENT, port]
        with subprocess.Popen(command) as client, listener.accept()[0] as connection:
            progress = DownloadProgress(client.pid)
            wait_until(lambda: not progress.has_advanced())
            yield progress, connection


def test_one_byte_is_progress_and_a_timer_or_anothers_traffic_is_not(download):
    progress, connection = download
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as unrelated,
    ):
        unrelated.sendall(b"x")
        assert not progress.has_advanced()
    connection.sendall(b"x")
    wait_until(progress.has_advanced)
    assert not progress.has_advanced()


def test_waiting_for_another_server_that_fills_the_same_cache_is_progress(download, tmp_path):
    progress, _ = download
    progress.cache = tmp_path
    (tmp_path / "blobs").mkdir()
    assert not progress.has_advanced()
    (tmp_path / "blobs/abc.incomplete").write_bytes(b"x")
    assert progress.has_advanced()


def test_a_slow_download_outlasts_the_timeout_and_a_stalled_one_does_not(
    tiny_model, tmp_path, monkeypatch
):
    seconds, respond = 3, fake_hub._Handler._respond
    has_stalled, is_over = threading.Event(), threading.Event()

    def trickle(handler, status, body=b"", **headers):
        if handler.command != "GET" or not handler.path.endswith(".safetensors"):
            return respond(handler, status, body, **headers)
        handler.command = "HEAD"
        respond(handler, status, body, **headers)
        for byte in body[: 2 * seconds * 10]:
            handler.wfile.write(bytes([byte]))
            is_over.wait(0.1)
        has_stalled.set()
        return is_over.wait(PATIENCE)

    monkeypatch.setattr(fake_hub._Handler, "_respond", trickle)
    with fake_hub.serve_hub(main=tiny_model) as hub:
        environment = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": 0, "HF_HUB_DOWNLOAD_TIMEOUT": 600}
        flags = {"huggingface_hub_cache": tmp_path, "startup_timeout": seconds}
        server = Server(fake_hub.MODEL_ID, env=environment, **flags)
        try:
            url = server.wait_for_log(r"Listening on (\S+)\. ")[1]
            wait_until(lambda: has_stalled.is_set() or server.process.poll() is not None)
            assert has_stalled.is_set(), server.log
            assert httpx.get(f"{url}/health/live", trust_env=False).status_code == 200
            assert "The download process is stuck" in server.failure()
        finally:
            is_over.set()
            server.close()
