"""Turns a response into bytes: its head, and the framing of its body. No I/O."""

import re
import time
from collections.abc import Iterable
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus

import orjson

CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"

_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
_HEADER_NAME = re.compile(rb"[!#$%&'*+\-.^_`|~0-9a-z]+")
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
_SERVERS_OWN_HEADERS = b"connection", b"date", b"transfer-encoding"


class ResponseEncoder:
    """Raises RuntimeError for whatever would put a malformed response on the connection."""

    def __init__(self, method: str = "GET", version: str = "1.1") -> None:
        self.keep_alive = False
        self.is_head_sent = self.is_complete = False
        self._method, self._version = method, version
        # The lines of the head, from `start` until the first `encode`.
        self._head: list[bytes] = []
        self._has_body = self._is_chunked = False
        self._bytes_left: int | None = None

    @property
    def is_head_pending(self) -> bool:
        return bool(self._head)

    def start(self, status: int, headers: Iterable[tuple[bytes, bytes]], keep_alive: bool) -> None:
        if self._head or self.is_head_sent:
            raise RuntimeError("The response has already been started")
        head = [b"HTTP/1.1 %d %b" % (status, _PHRASES.get(status, b"")), _date(int(time.time()))]
        for name, value in headers:
            name = name.lower()
            if not _HEADER_NAME.fullmatch(name) or _CONTROL_CHARACTER.search(value):
                raise RuntimeError("A response header has a character that HTTP does not allow")
            if name == b"content-length":
                self._bytes_left = int(value)
            elif name == b"connection" and b"close" in value.lower():
                keep_alive = False
            if name not in _SERVERS_OWN_HEADERS:
                head.append(b"%b: %b" % (name, value))
        self._head, self.keep_alive = head, keep_alive
        self._has_body = self._method != "HEAD" and status not in (204, 304)

    def encode(self, body: bytes, is_last: bool) -> bytes:
        """The next bytes to write, which begin with the head if that has not been sent."""
        if self._is_chunked and body and not is_last:  # every streamed token
            return b"%x\r\n%b\r\n" % (len(body), body)
        if self.is_complete or not (self.is_head_sent or self._head):
            raise RuntimeError("The response has not been started, or is already complete")
        head = b"" if self.is_head_sent else self._end_head(len(body) if is_last else None)
        data = head + self._frame(body, is_last)
        self.is_head_sent = True
        if is_last:
            self.is_complete, self._is_chunked = True, False
        return data

    def _end_head(self, length: int | None) -> bytes:
        head, self._head = self._head, []
        if self._has_body and self._bytes_left is None:
            if length is not None:
                head.append(b"content-length: %d" % length)
            elif self._version == "1.1":
                head.append(b"transfer-encoding: chunked")
                self._is_chunked = True
            else:
                self.keep_alive = False  # only closing can mark the end of the body
        if not self.keep_alive:
            head.append(b"connection: close")
        elif self._version == "1.0":
            head.append(b"connection: keep-alive")
        return b"\r\n".join([*head, b"\r\n"])

    def _frame(self, body: bytes, is_last: bool) -> bytes:
        if not self._has_body:
            return b""
        if self._is_chunked:
            chunk = b"%x\r\n%b\r\n" % (len(body), body) if body else b""
            return chunk + b"0\r\n\r\n" if is_last else chunk
        if self._bytes_left is not None:
            self._bytes_left -= len(body)
            if self._bytes_left < 0 or (is_last and self._bytes_left):
                raise RuntimeError("The response's body does not match its Content-Length")
        return body


def error_response(status: int, body: object, method: str) -> bytes:
    """A whole response, after which the connection closes."""
    headers = [(b"content-type", b"application/json")]
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        headers.append((b"retry-after", b"1"))
    encoder = ResponseEncoder(method)
    encoder.start(status, headers, keep_alive=False)
    return encoder.encode(orjson.dumps(body), True)


@lru_cache(maxsize=1)
def _date(second: int) -> bytes:
    return b"date: " + formatdate(second, usegmt=True).encode()
