"""A real server on the loopback address, for as long as a check needs it."""

import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from plimsoll_launcher.settings import Settings, variables

_PATIENCE_SECONDS = 600
_SERVE = sys.executable, "-c", "from plimsoll_launcher.cli import main; main()", "serve"


@contextmanager
def serving(model: Path, flags: Sequence[str]) -> Iterator[str]:
    """Gives its URL. Any failure meanwhile is raised again with the end of its log."""
    log = model / "server.log"
    places = "--model-id", str(model), "--hostname", "127.0.0.1", "--port", "0", "--grpc-port", "0"
    settings = {key for name in Settings.model_fields for key in variables(name)}
    with log.open("w") as output:
        process = subprocess.Popen(
            [*_SERVE, *places, "--device", "cuda", *flags],
            env={key: value for key, value in os.environ.items() if key not in settings},
            stdout=output,
            stderr=output,
        )
    try:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (ready := re.search(r"Ready after .* on (http://\S+)\n", log.read_text())):
            assert process.poll() is None, "the server did not start"
            assert time.monotonic() < deadline, "the server did not become ready"
            time.sleep(0.1)
        yield ready[1]
        assert process.poll() is None, "the server has died"
    except Exception as error:
        last_lines = "\n".join(log.read_text().splitlines()[-25:])
        raise AssertionError(f"{error}\n{last_lines}") from None
    finally:
        process.send_signal(signal.SIGINT)
        process.wait()


def call(url: str, body: dict[str, Any] | None = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    without_proxies = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxies.open(request, timeout=_PATIENCE_SECONDS) as reply:
        return json.load(reply)
