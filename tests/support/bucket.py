"""A folder, served on the loopback address as Cloud Storage's XML API serves a bucket."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

_PREFIX = "models/tiny/"
_TOKEN = "token"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, bucket = urlsplit(self.path), self.server
        files = {f"{_PREFIX}{file.name}": file.read_bytes() for file in bucket.folder.iterdir()}
        key = unquote(url.path).removeprefix("/bucket").lstrip("/")
        if self.headers["authorization"] != f"Bearer {_TOKEN}":
            self._send(403, b"<Error><Code>AccessDenied</Code></Error>")
        elif not key:
            (prefix,) = parse_qs(url.query)["prefix"]
            listed = "".join(
                f"<Contents><Key>{key}</Key><Size>{len(content)}</Size><ETag>{_etag(content)}</ETag>"
                "<LastModified>2026-01-01T00:00:00.000Z</LastModified></Contents>"
                for key, content in files.items()
                if key.startswith(prefix)
            )
            self._send(200, f"<ListBucketResult>{listed}</ListBucketResult>".encode())
        elif (name := key.removeprefix(_PREFIX)) in bucket.failing:
            self._send(404, b"")
        else:
            bucket.downloads.append(name)
            self._send(200, files[key])

    def _send(self, status, body):
        self.send_response(status)
        self.send_header("content-length", str(len(body)))
        self.send_header("etag", _etag(body))
        self.send_header("last-modified", "Thu, 01 Jan 2026 00:00:00 GMT")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def _etag(content):
    return f'"{hashlib.sha256(content).hexdigest()}"'


@contextmanager
def serve_bucket(folder):
    """With its `environment`, a client has a token and asks no other host for one."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as bucket:
        bucket.folder, bucket.url = folder, f"gs://bucket/{_PREFIX}"
        bucket.downloads, bucket.failing = [], set()
        bucket.environment = {
            "GOOGLE_BASE_URL": f"http://127.0.0.1:{bucket.server_port}",
            "GOOGLE_BEARER_TOKEN": _TOKEN,
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=bucket.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield bucket
        finally:
            bucket.shutdown()
