"""uvicorn's HTTP protocol, with a bound on every byte and every wait that a client controls.

Bytes are counted here, as they come off the socket: by the time an application sees them, a
thousand connections may have buffered a quarter of a megabyte each.
"""

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, NamedTuple, cast

import httptools
import orjson
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from plimsoll_proto.sizes import KIB
from plimsoll_router.errors import (
    BodyTooLargeError,
    EncodedBodyError,
    OverloadedError,
    RequestError,
)
from plimsoll_router.frontend.requests.byte_budget import Charge
from plimsoll_router.frontend.requests.service import Service
from plimsoll_router.frontend.transport.spare import SpareConnections
from plimsoll_router.memory import CONNECTION_BYTES, REQUEST_BYTES, WRITE_BYTES

MAX_HEAD_BYTES = 32 * KIB
_HEADER_OVERHEAD = 160
_PIECE_OVERHEAD = 80
_SLICE_BYTES = 2 * KIB
_PLAIN_ENCODINGS = {
    b"content-encoding": (b"identity",),
    b"transfer-encoding": (b"identity", b"chunked"),
}
# Keys of a request's scope.
UPLOAD, WIRE = "plimsoll.upload", "plimsoll.wire"


class Upload:
    """One request's body, as far as it has been allowed in."""

    def __init__(self, service: Service) -> None:
        # One growing buffer for each of many uploads would leave the heap full of holes.
        self.pieces: list[bytes] = []
        self.size = 0
        self.refusal: RequestError | None = None
        self.is_claimed = False  # by an endpoint, which then has to release it
        self._charge = Charge(service.budget)
        self._limit = service.config.caps.payload_limit

    def expect(self, size: int) -> None:
        if size > self._limit:
            self._refuse(BodyTooLargeError(self._limit))

    def expect_encodings(self, header: bytes, value: bytes) -> None:
        for encoding in map(bytes.strip, value.lower().split(b",")):
            if encoding and encoding not in _PLAIN_ENCODINGS[header]:
                self._refuse(EncodedBodyError(header.decode().title(), encoding.decode("latin-1")))

    def add(self, data: bytes) -> None:
        self.size += len(data)
        self.expect(self.size)
        self.take(len(data) + _PIECE_OVERHEAD)
        if self.refusal is None:
            self.pieces.append(data)

    def take(self, size: int) -> None:
        if self.refusal is None:
            try:
                self._charge.add(size)
            except OverloadedError as error:
                self._refuse(error.with_traceback(None))

    def release(self) -> None:
        self.pieces = []
        self._charge.release()

    def _refuse(self, error: RequestError) -> None:
        self.refusal = self.refusal or error
        self.release()


class Wire:
    """A way to add to a chunked response without a task. ASGI has none."""

    __slots__ = ("_flow", "_transport", "is_cut")

    def __init__(self, transport: asyncio.Transport, flow: FlowControl) -> None:
        self._transport, self._flow = transport, flow
        self.is_cut = False

    @property
    def is_clear(self) -> bool:
        return not (self.is_cut or self._flow.write_paused or self._transport.is_closing())

    def write_chunk(self, body: bytes) -> None:
        if body:  # an empty one would end the response
            self._transport.write(b"%x\r\n%b\r\n" % (len(body), body))


class _HeadTooLargeError(Exception):
    pass


class _PoliteTransport(NamedTuple):
    """What uvicorn writes a response to: the transport, with another way of closing."""

    write: Callable[[bytes], None]
    is_closing: Callable[[], bool]
    close: Callable[[], None]


class BoundedHttpProtocol(HttpToolsProtocol):
    def __init__(self, service: Service, spares: SpareConnections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._service, self._spares = service, spares
        self._connection_charge = Charge(service.budget, may_use_reserve=True)
        self._head_charge = Charge(service.budget, may_use_reserve=True)
        self._page_charge = Charge(service.budget, may_use_reserve=True)
        self._upload = Upload(service)
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._head_bytes = self._unparsed_bytes = 0
        self._has_progressed = False
        self._is_deaf = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(high=WRITE_BYTES, low=0)
        self._wire = Wire(transport, self.flow)
        self._start_timer("request")
        self._spares.add(self)
        if len(self.connections) > self._spares.most_connections:
            self._spares.make_room(self)
        try:
            self._spares.charge(self, self._connection_charge, CONNECTION_BYTES)
        except OverloadedError as error:
            self._refuse(error)
            transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for name in list(self._timers):
            self._stop_timer(name)
        self._spares.discard(self)
        self._release()
        # Its memory should go with its charge. After a reset, uvicorn leaves this timer running.
        self._unset_keepalive_if_required()
        self.cycle = cast(Any, None)

    def give_way(self) -> None:
        is_answering = self.cycle is not None and not self.cycle.response_complete
        if self._is_deaf or is_answering or self.transport.get_write_buffer_size():
            self.transport.abort()
        elif not self.transport.is_closing():
            self._refuse(OverloadedError("Model is overloaded: there are too many connections"))
            self.transport.close()
        self._is_deaf = True
        self._release()

    def data_received(self, data: bytes) -> None:
        if self._is_deaf:
            return
        self._unset_keepalive_if_required()
        try:
            # The parser keeps an unfinished header or trailer to itself, so what it takes in
            # without a word is counted, in slices small enough to make no difference.
            for start in range(0, len(data), _SLICE_BYTES):
                piece, self._has_progressed = data[start : start + _SLICE_BYTES], False
                self._parse(piece)
                if self._has_progressed:
                    self._unparsed_bytes = 0
                else:
                    self._unparsed_bytes += len(piece)
                    self._count_head(2 * len(piece), self._unparsed_bytes)
        except httptools.HttpParserError as error:
            if not self._is_deaf:
                self._refuse(error.__context__ or error)
        except (OverloadedError, _HeadTooLargeError) as error:
            self._refuse(error)

    def on_message_begin(self) -> None:
        cycle = self.cycle
        if cycle and (not cycle.response_complete or self.transport.get_write_buffer_size()):
            # Pipelining is a queue with no bound. The client resends on a new connection.
            self._is_deaf, cycle.keep_alive = True, False
            if cycle.response_complete:
                self._close()
            raise httptools.HttpParserError
        super().on_message_begin()
        self._spares.add(self)
        self._page_charge.release()
        self._forget_request()
        self._upload = Upload(self._service)
        self._head_bytes = 0
        self._start_timer("request", self._refuse_slow_request)
        scope = cast(dict[str, Any], self.scope)
        scope[UPLOAD], scope[WIRE] = self._upload, self._wire

    def on_url(self, url: bytes) -> None:
        self._add_to_head(len(url))
        super().on_url(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._add_to_head(len(name) + len(value) + _HEADER_OVERHEAD)
        super().on_header(name, value)
        name = name.lower()
        if name == b"content-length" and value.strip().isdigit():
            self._upload.expect(int(value))
        elif name in _PLAIN_ENCODINGS:
            self._upload.expect_encodings(name, value)

    def on_headers_complete(self) -> None:
        self._has_progressed = True
        if not self.parser.should_upgrade():
            write: Callable[[bytes], None] = self._write_page
            if self.parser.get_method() == b"POST":
                self._upload.take(REQUEST_BYTES)
                if self._upload.refusal is None:
                    self._spares.discard(self)
                    write = self.transport.write
            super().on_headers_complete()
            polite = _PoliteTransport(write, self.transport.is_closing, self._close)
            self.cycle.transport = cast(Any, polite)
            if self._service.is_stopping:
                self.cycle.keep_alive = False  # the client's next connection finds another replica

    def on_body(self, body: bytes) -> None:
        self._has_progressed = True
        if not self.cycle.response_complete:
            self._upload.add(body)
            if self._upload.refusal is not None:
                self.cycle.message_event.set()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            if not self.cycle.response_complete:
                self._stop_timer("request")
            super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._connection_charge.bytes:
            self._spares.add(self)
        self._forget_request()
        self._start_timer("request")

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_timer("reader")

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_timer("reader")
        self._page_charge.release()

    def _write_page(self, data: bytes) -> None:
        """Unlike a call's reply, this is written whole, and is held until all of it has left."""
        if not self.transport.is_closing():
            self.transport.write(data)
            if len(data) > WRITE_BYTES and self.transport.get_write_buffer_size():
                try:
                    self._spares.charge(self, self._page_charge, len(data))
                except OverloadedError:
                    self.transport.abort()

    def _parse(self, data: bytes) -> None:
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            # Java's client offers HTTP/2 with every request, and the parser then skips the body.
            headers = [b"%s: %s\r\n" % pair for pair in self.headers if pair[0] != b"upgrade"]
            if len(headers) == len(self.headers):
                raise httptools.HttpParserError from None
            start = b"%s %s HTTP/1.1\r\n" % (self.parser.get_method(), self.url)
            self.parser = httptools.HttpRequestParser(self)
            self._parse(b"".join([start, *headers, b"\r\n", data[upgrade.args[0] :]]))

    def _add_to_head(self, size: int) -> None:
        self._head_bytes += size
        self._count_head(size, self._head_bytes)

    def _count_head(self, size: int, total: int) -> None:
        if total > MAX_HEAD_BYTES:
            raise _HeadTooLargeError
        self._spares.charge(self, self._head_charge, size)

    def _release(self) -> None:
        self._connection_charge.release()
        self._page_charge.release()
        self._forget_request()

    def _forget_request(self) -> None:
        self._head_charge.release()
        if not self._upload.is_claimed:
            self._upload.release()

    def _refuse(self, cause: BaseException) -> None:
        """Answer for the application, when there is no request to give it."""
        status, kind, message = HTTPStatus.BAD_REQUEST, "validation", "This is not valid HTTP/1.1"
        if isinstance(cause, OverloadedError):
            status, kind, message = HTTPStatus.TOO_MANY_REQUESTS, cause.kind, str(cause)
        elif isinstance(cause, _HeadTooLargeError):
            status = HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE
            message = f"The URL and headers are over the limit of {MAX_HEAD_BYTES} bytes"
        elif isinstance(cause, TimeoutError):
            status, message = (
                HTTPStatus.REQUEST_TIMEOUT,
                "The request took too long (--client-timeout)",
            )
        body = orjson.dumps({"error": message, "error_type": kind})
        self.transport.write(
            f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: application/json\r\n"
            f"content-length: {len(body)}\r\nconnection: close\r\n\r\n".encode()
            + body
        )
        self._is_deaf = self._wire.is_cut = True
        if self.cycle is not None and not self.cycle.response_complete:
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        self._close()

    def _close(self) -> None:
        """A socket closed while the client still sends is reset, and the answer is lost with it.

        So only our side is ended, and the rest of the request is thrown away as it comes.
        """
        if self.transport.is_closing() or not (self._is_deaf or self.cycle.more_body):
            self.transport.close()
        else:
            self._is_deaf = True
            self.transport.write_eof()
            self._start_timer("request")

    def _refuse_slow_request(self) -> None:
        if self.cycle is None or not self.cycle.response_started or self.cycle.response_complete:
            self._refuse(TimeoutError())
        self.transport.abort()

    def _start_timer(self, name: str, action: Callable[[], None] | None = None) -> None:
        self._stop_timer(name)
        if self.parser is not None:  # still connected
            seconds = self._service.config.client_timeout
            self._timers[name] = self.loop.call_later(seconds, action or self.transport.abort)

    def _stop_timer(self, name: str) -> None:
        if timer := self._timers.pop(name, None):
            timer.cancel()
