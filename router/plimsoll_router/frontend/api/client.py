"""The far end of one HTTP call: writing to it in small pieces, and noticing when it has gone."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from starlette.types import Receive, Send

from plimsoll_router.errors import HungUpError
from plimsoll_router.frontend.api import lazy_json
from plimsoll_router.frontend.requests.generation import Generation
from plimsoll_router.frontend.requests.service import Service
from plimsoll_router.frontend.transport.connection import Wire
from plimsoll_router.memory import WRITE_BYTES
from plimsoll_router.telemetry.record import RequestRecord

# Pieces may be empty, and still take time to make.
_PIECES_AT_ONCE = 2048


class Client:
    def __init__(
        self, service: Service, record: RequestRecord, wire: Wire, receive: Receive, send: Send
    ) -> None:
        self.service = service
        self.record = record
        self.wire = wire
        self.has_started = False
        self.end_of_stream = b""
        self._buffer = bytearray()
        self._generations: list[Generation] = []
        self._receive, self._send = receive, send
        self._has_hung_up = self._is_unary = False

    @contextmanager
    def watched(self) -> Iterator[None]:
        """For once the body has been read."""

        async def notice_hang_up() -> None:
            while (await self._receive())["type"] != "http.disconnect":
                pass
            self._has_hung_up = True
            for generation in self._generations:
                generation.fail(HungUpError())

        watcher = asyncio.create_task(notice_hang_up())
        try:
            yield
        finally:
            watcher.cancel()
            self._generations.clear()

    def waits_for(self, generation: Generation) -> None:
        """Have it end if the client hangs up."""
        if self._has_hung_up:
            raise HungUpError
        self._generations.append(generation)

    async def start(self, status: int, headers: dict[str, str]) -> None:
        self.has_started = True
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        encoded.append((b"x-request-id", self.record.request_id.encode()))
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})

    async def add(self, pieces: Iterable[bytes]) -> None:
        """The end of them, less than one write's worth, waits for `flush`."""
        for count, piece in enumerate(pieces, 1):
            self._buffer += piece
            if len(self._buffer) >= WRITE_BYTES or count % _PIECES_AT_ONCE == 0:
                await self.flush()
                # A stream that waited for a turn would fall behind its own steps, and be parked.
                await (self.service.take_turn() if self._is_unary else asyncio.sleep(0))
                if self._has_hung_up:
                    raise HungUpError

    async def flush(self, is_last: bool = False) -> None:
        body, self._buffer = self._buffer, bytearray()
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})

    async def end_stream(self, last_values: Iterable[Any]) -> None:
        await self._end(chain(as_events(last_values), [self.end_of_stream]))

    async def _end(self, pieces: Iterable[bytes]) -> None:
        await self.add(pieces)
        await self.flush(is_last=True)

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


def as_events(values: Iterable[Any]) -> Iterator[bytes]:
    for value in values:
        yield b"data: "
        yield from lazy_json.pieces(value)
        yield b"\n\n"
