"""Writes one HTTP response in small pieces, so that no response is ever whole in memory."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from starlette.types import Send

from plimsoll_router.frontend.api import lazy_json
from plimsoll_router.frontend.requests.service import Service
from plimsoll_router.memory import WRITE_BYTES
from plimsoll_router.telemetry.record import RequestRecord

# Pieces may be empty, and still take time to make.
_PIECES_AT_ONCE = 2048


class ResponseWriter:
    def __init__(self, service: Service, record: RequestRecord, send: Send) -> None:
        self.has_started = False
        self.end_of_stream = b""
        self.id_headers: tuple[str, ...] = ("x-request-id",)
        # Takes an error's body, and gives the events that end a stream with it.
        self.error_events: Callable[[Any], Iterable[bytes]] = lambda body: as_events([body])
        self._service, self._send = service, send
        self._request_id, self._caller = record.request_id, record.client.caller
        self._buffer = bytearray()
        self._is_unary = False

    async def start(self, status: int, headers: dict[str, str]) -> None:
        self.has_started = True
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        encoded += [(name.encode(), self._request_id.encode()) for name in self.id_headers]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})

    async def add(self, pieces: Iterable[bytes]) -> None:
        """Sends the buffer whenever it is full. What is left stays in it until `flush`."""
        for count, piece in enumerate(pieces, 1):
            self._buffer += piece
            if len(self._buffer) >= WRITE_BYTES or count % _PIECES_AT_ONCE == 0:
                await self.flush()
                # A stream that waited for a turn would fall behind its tokens, and be paused.
                await (
                    self._service.take_turn(self._caller) if self._is_unary else asyncio.sleep(0)
                )

    async def flush(self, is_last: bool = False) -> None:
        body, self._buffer = self._buffer, bytearray()
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})

    async def end_stream(self, last_events: Iterable[bytes]) -> None:
        await self._end(chain(last_events, [self.end_of_stream]))

    async def write_json(self, status: int, headers: dict[str, str], value: Any) -> None:
        self._is_unary = True
        pieces, head = lazy_json.pieces(value), bytearray()
        for count, piece in enumerate(pieces, 1):
            head += piece
            if len(head) >= WRITE_BYTES or count == _PIECES_AT_ONCE:
                break
        else:
            headers = headers | {"content-length": str(len(head))}
        await self.start(status, {"content-type": "application/json"} | headers)
        await self._end(chain([bytes(head)], pieces))

    async def _end(self, pieces: Iterable[bytes]) -> None:
        await self.add(pieces)
        await self.flush(is_last=True)


def as_events(values: Iterable[Any], are_named: bool = False) -> Iterator[bytes]:
    """A named event has its value's "type" as its name. None is a step that writes nothing."""
    for value in values:
        if value is None:
            yield b""
            continue
        start = b"event: %b\ndata: " % value["type"].encode() if are_named else b"data: "
        try:
            yield b"%b%b\n\n" % (start, lazy_json.dumps(value))
        except TypeError:  # there is something lazy in it
            yield from chain([start], lazy_json.pieces(value), [b"\n\n"])
