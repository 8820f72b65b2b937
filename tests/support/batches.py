"""Runs `plimsoll batch`, and stands in for other servers and proxies, with their failures."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.server import COMMAND, PATIENCE, ForkedServer, Server, wait_until


class Batch(Server):
    """Flags are keywords. `log` has both standard output and standard error."""

    def __init__(self, source, output, *arguments, prefix=(), command=COMMAND, **flags):
        super().__init__(command=(*prefix, command, "batch", source, output, *arguments), **flags)
        self.output = output

    def __enter__(self):
        return self

    def status(self):
        return self.process.wait(PATIENCE)

    def wait_for_results(self, count):
        def has_them():
            assert self.process.poll() is None, self.log
            return self.output.exists() and self.output.read_bytes().count(b"\n") >= count

        wait_until(has_them, f"{count} results")


class ForkedBatch(Batch, ForkedServer):
    pass


def run_batch(source, output, *arguments, expect=0, **flags):
    """Returns the log."""
    with ForkedBatch(source, output, *arguments, **flags) as batch:
        assert batch.status() == expect, batch.log
        assert "Traceback" not in batch.log
        return batch.log


def write_lines(path, values):
    path.write_text("".join(json.dumps(value) + "\n" for value in values))
    return path


def results_of(path):
    """By custom_id, which no two lines may share."""
    results = [json.loads(line) for line in path.read_bytes().splitlines()]
    by_id = {result["custom_id"]: result for result in results}
    assert len(by_id) == len(results) == len({result["id"] for result in results})
    return by_id


def prompt_of(body):
    return body.get("prompt") or body.get("input") or body["messages"][-1]["content"]


def echo(body):
    return 200, {"echo": prompt_of(body)}


class Endpoint:
    """`respond(body)` gives a status, content and optionally headers, or None to hang up."""

    def __init__(self, respond=echo, info=None):
        self.respond, self.bodies, self.keys = respond, [], []
        self.pages = {"/v1/models": {"data": [{"id": "scripted"}]}, "/info": info}
        self.in_flight = self.most_in_flight = 0
        self.is_running = threading.Event()  # clear it, and the server hangs
        self.is_running.set()
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.endpoint = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.is_running.set()
        self._server.shutdown()
        self._server.server_close()

    @property
    def prompts(self):
        return [prompt_of(body) for body in self.bodies]

    def post(self, body, key):
        with self._lock:
            self.bodies.append(body)
            self.keys.append(key)
            self.in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            return self.respond(body)
        finally:
            with self._lock:
                self.in_flight -= 1


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        page = self.server.endpoint.pages.get(self.path)
        self._send(*((404, b"Not Found") if page is None else (200, page)))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if response := self.server.endpoint.post(body, self.headers["Authorization"]):
            self._send(*response)

    def _send(self, status, content, headers=None):
        self.server.endpoint.is_running.wait(PATIENCE)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in ({"Content-Length": len(content)} | (headers or {})).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass
