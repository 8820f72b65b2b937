"""Pickled messages between two of Plimsoll's own processes, over a socket pair, with asyncio."""

import asyncio
import os
import pickle
import socket
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Self, cast

from plimsoll_proto.framing import LENGTH
from plimsoll_proto.sizes import KIB

# A sender that waits while `is_full` holds at most this much, and one message.
HIGH_WATER_BYTES = 256 * KIB


async def receive_from(connection: Connection) -> Any:
    """Wait for a message without blocking the event loop. The sender must write it in one go."""
    if not connection.poll():
        loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
        descriptor = connection.fileno()
        loop.add_reader(descriptor, is_readable.set)
        os.set_blocking(descriptor, True)  # uvloop turns that off
        try:
            await is_readable.wait()
        finally:
            loop.remove_reader(descriptor)
    return connection.recv()


class Channel(asyncio.Protocol):
    def __init__(self, on_messages: Callable[[list[Any]], None]) -> None:
        self._on_messages = on_messages
        self._unread = bytearray()
        self._has_room = asyncio.Event()
        self._has_room.set()
        self._closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @classmethod
    async def open(cls, end: socket.socket, on_messages: Callable[[list[Any]], None]) -> Self:
        """`on_messages` is given all the messages that have arrived together, in order."""
        channel = cls(on_messages)
        await asyncio.get_running_loop().create_unix_connection(lambda: channel, sock=end)
        return channel

    @property
    def is_full(self) -> bool:
        """Whether the other process is behind in reading."""
        return not self._has_room.is_set()

    def send(self, message: object) -> None:
        """Never blocks. If the other process has gone, `wait_closed` says so."""
        if not self._transport.is_closing():
            data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
            self._transport.writelines([LENGTH.pack(len(data)), data])

    async def wait_for_room(self) -> None:
        while self.is_full:  # another sender may have woken first
            await self._has_room.wait()

    async def wait_closed(self) -> None:
        """Raises what `on_messages` raised, if that is what closed it."""
        await asyncio.shield(self._closed)

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(high=HIGH_WATER_BYTES)

    def connection_lost(self, exc: Exception | None) -> None:
        self._has_room.set()
        if not self._closed.done():
            self._closed.set_result(None)

    def pause_writing(self) -> None:
        self._has_room.clear()

    def resume_writing(self) -> None:
        self._has_room.set()

    def data_received(self, data: bytes) -> None:
        self._unread += data
        try:
            if messages := self._take_messages():
                self._on_messages(messages)
        except Exception as error:  # asyncio would only log it
            self._closed.set_exception(error)
            self.close()

    def _take_messages(self) -> list[Any]:
        messages, start = [], 0
        with memoryview(self._unread) as unread:
            while (body := start + LENGTH.size) <= len(unread):
                (length,) = LENGTH.unpack_from(unread, start)
                if body + length > len(unread):
                    break
                start = body + length
                messages.append(pickle.loads(unread[body:start]))
        del self._unread[:start]
        return messages
