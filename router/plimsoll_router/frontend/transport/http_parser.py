"""Turns a connection's bytes into requests, with a bound on what the parser holds meanwhile."""

from dataclasses import dataclass
from typing import Protocol
from urllib.parse import unquote_to_bytes

import httptools

from plimsoll_proto.sizes import KIB
from plimsoll_router.errors import HeadersTooLargeError, MalformedHttpError, RequestError

MAX_HEAD_BYTES = 32 * KIB
# What a header costs as Python objects, beyond its text.
_HEADER_OVERHEAD = 160
# httptools buffers an unfinished header without telling us. So it is fed in slices, and a slice
# that yields neither a whole head nor any body is counted as buffered.
_SLICE_BYTES = 2 * KIB
_FRAMING_HEADERS = b"content-length", b"transfer-encoding"


@dataclass(frozen=True, slots=True)
class RequestHead:
    method: str
    version: str
    path: str  # percent-decoded
    raw_path: bytes
    query: bytes
    headers: list[tuple[bytes, bytes]]  # names are in lower case
    keep_alive: bool


class RequestEvents(Protocol):
    """Any of these may raise a RequestError, which ends the parsing."""

    def on_request_begin(self) -> None: ...

    def on_head_bytes(self, size: int) -> None:
        """The request's head takes this much more memory."""

    def on_buffered_bytes(self, total: int) -> None:
        """The parser now holds up to this much memory of its own."""

    def on_head(self, head: RequestHead) -> None: ...

    def on_body(self, data: bytes) -> None: ...

    def on_request_end(self) -> None: ...


class RequestParser:
    """The `on_` methods are httptools' callbacks."""

    def __init__(self, events: RequestEvents) -> None:
        self._events = events
        self._parser = httptools.HttpRequestParser(self)
        self._target = b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._head_bytes = self._buffered_bytes = 0
        self._is_in_body = self._has_progressed = False

    def feed(self, data: bytes) -> None:
        """Raises a RequestError, after which nothing more can be parsed."""
        for start in range(0, len(data), _SLICE_BYTES):
            piece, self._has_progressed = data[start : start + _SLICE_BYTES], False
            self._parse(piece)
            if not self._has_progressed:
                self._buffered_bytes += len(piece)
                _check_head_size(self._buffered_bytes)
                self._events.on_buffered_bytes(2 * self._buffered_bytes)  # it appends by copying
            elif self._buffered_bytes:
                self._buffered_bytes = 0
                self._events.on_buffered_bytes(0)

    def close(self) -> None:
        """Break the reference cycle with httptools, so that its buffers are freed now."""
        del self._parser

    def on_message_begin(self) -> None:
        if not self._is_in_body:
            self._events.on_request_begin()

    def on_url(self, part: bytes) -> None:
        if not self._is_in_body:
            self._add_to_head(len(part))
            self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        # Trailers are dropped: they must not pass for headers (RFC 9110, section 6.5.1).
        if not self._is_in_body:
            self._add_to_head(len(name) + len(value) + _HEADER_OVERHEAD)
            self._headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        self._has_progressed = True
        if not self._is_in_body:
            self._is_in_body = True
            self._events.on_head(self._head())

    def on_body(self, data: bytes) -> None:
        self._has_progressed = True
        self._events.on_body(data)

    def on_message_complete(self) -> None:
        if not self._parser.should_upgrade():
            self._target, self._headers, self._head_bytes = b"", [], 0
            self._is_in_body, self._has_progressed = False, True
            self._events.on_request_end()

    def _parse(self, data: bytes) -> None:
        while True:
            try:
                return self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                data = self._ignore_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserCallbackError as error:
                raise error.__context__ or error from None
            except httptools.HttpParserError as error:  # its text is fixed, and quotes nothing
                raise _malformed(str(error)) from None

    def _ignore_upgrade(self) -> bytes:
        """Java's client offers HTTP/2 with every request, and httptools then skips the body.

        A new parser reads that body, once it has been given the head that this returns.
        """
        self._parser = httptools.HttpRequestParser(self)
        framing = [b"%b: %b\r\n" % pair for pair in self._headers if pair[0] in _FRAMING_HEADERS]
        return b"POST / HTTP/1.1\r\n%b\r\n" % b"".join(framing)

    def _add_to_head(self, size: int) -> None:
        self._head_bytes += size
        _check_head_size(self._head_bytes)
        self._events.on_head_bytes(size)

    def _head(self) -> RequestHead:
        method, version = self._parser.get_method().decode(), self._parser.get_http_version()
        headers, names = self._headers, [name for name, _ in self._headers]
        if version not in ("1.0", "1.1"):
            raise _malformed("Only versions 1.0 and 1.1 are supported")
        if version == "1.0" and b"transfer-encoding" in names:
            raise _malformed("HTTP/1.0 has no Transfer-Encoding")
        # A missing Host is let through, since hand-written health checks often leave it out.
        if names.count(b"host") > 1:
            raise _malformed("Duplicate Host")
        try:
            url = httptools.parse_url(self._target)
        except httptools.HttpParserInvalidURLError:  # which includes the target of a CONNECT
            raise _malformed("Invalid request target") from None
        if url.host:  # it overrides the Host header (RFC 9112, section 3.2.2)
            host = b"[%b]" % url.host if b":" in url.host else url.host
            headers = [pair for pair in headers if pair[0] != b"host"]
            headers.append((b"host", b"%b:%d" % (host, url.port) if url.port else host))
        raw_path = url.path or b"/"
        path = unquote_to_bytes(raw_path).decode(errors="replace")
        keep_alive = self._parser.should_keep_alive()
        return RequestHead(method, version, path, raw_path, url.query or b"", headers, keep_alive)


def _check_head_size(size: int) -> None:
    if size > MAX_HEAD_BYTES:
        raise HeadersTooLargeError(
            f"The URL and headers are over the limit of {MAX_HEAD_BYTES} bytes"
        )


def _malformed(problem: str) -> RequestError:
    return MalformedHttpError(f"This is not valid HTTP/1.1: {problem}")
