"""A request's body, charged as it comes off the socket.

Charging it when the app reads it would be too late: by then a thousand connections may have
buffered a quarter of a megabyte each.
"""

import asyncio

from plimsoll_router.errors import (
    BodyTooLargeError,
    EncodedBodyError,
    OverloadedError,
    RequestError,
)
from plimsoll_router.frontend.requests.byte_budget import Charge

# What a piece costs as a Python object in a list, beyond its bytes.
_PIECE_OVERHEAD = 80
_PLAIN_ENCODINGS = {
    b"content-encoding": (b"identity",),
    b"transfer-encoding": (b"identity", b"chunked"),
}


class RequestBody:
    def __init__(self, charge: Charge, limit: int) -> None:
        self.is_complete = False
        self.is_too_large = False
        self.refusal: RequestError | None = None
        self._charge, self._limit = charge, limit
        # A growing buffer for each of many uploads would leave the heap full of holes.
        self._pieces: list[bytes] = []
        self._size = self._charged = 0
        self._is_discarded = False
        self._waiter: asyncio.Future[None] | None = None

    def check_headers(self, headers: list[tuple[bytes, bytes]]) -> None:
        for name, value in headers:
            if name == b"content-length":
                # The parser allows any number of leading zeros, and `int` does not.
                self._check_size(int(value.lstrip(b"0") or b"0"))
            elif name in _PLAIN_ENCODINGS:
                for coding in map(bytes.strip, value.lower().split(b",")):
                    if coding and coding not in _PLAIN_ENCODINGS[name]:
                        header = name.decode().title()
                        self.refuse(EncodedBodyError(header, coding.decode("latin-1")))

    def add(self, data: bytes) -> None:
        self._size += len(data)
        self._check_size(self._size)
        if self._is_discarded:
            return
        try:
            self._charge.add(len(data) + _PIECE_OVERHEAD)
        except OverloadedError as error:
            self.refuse(error)
        else:
            self._charged += len(data) + _PIECE_OVERHEAD
            self._pieces.append(data)

    def end(self) -> None:
        self.is_complete = True
        self._wake_reader()

    def refuse(self, error: RequestError) -> None:
        if not self._is_discarded:
            self.discard()
            self.refusal = error.with_traceback(None)
            self._wake_reader()

    def discard(self) -> None:
        """Drop what has arrived, and what is still to come."""
        self._charge.remove(self._charged)
        self._pieces, self._charged, self._is_discarded = [], 0, True
        self.refusal = None  # once raised, its traceback is a cycle through this object

    async def read(self) -> bytes:
        """The whole body, whose bytes stay charged. Only the caller has it afterwards."""
        if not self.is_complete and self.refusal is None:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self.refusal is not None:
            raise self.refusal
        body = b"".join(self._pieces)
        self._charged -= len(body)
        self.discard()
        return body

    def _check_size(self, size: int) -> None:
        if size > self._limit and not self.is_too_large:
            self.is_too_large = True
            self.refuse(BodyTooLargeError(self._limit))

    def _wake_reader(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
