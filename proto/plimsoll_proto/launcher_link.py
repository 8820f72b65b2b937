"""The launcher, as a child process with an event loop sees it."""

import asyncio
import os
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from plimsoll_proto.control import Failed, Ping, Pulse
from plimsoll_proto.errors import EchoError


class LauncherLink:
    def __init__(self, connection: Connection) -> None:
        # Whether this process waits for the shards. The launcher then expects them to advance.
        self.is_waiting: Callable[[], bool] = lambda: False
        self._connection = connection
        self._inbox: asyncio.Queue[Any] = asyncio.Queue()

    def send(self, message: object) -> None:
        self._connection.send(message)

    async def receive(self) -> Any:
        return await self._inbox.get()

    async def run(self) -> NoReturn:
        """Answer pings on the event loop, so that a stuck loop falls silent.

        Raises when the launcher reports that another process has failed.
        """
        while True:
            match message := await self._read():
                case Ping():
                    self.send(Pulse(is_waiting=self.is_waiting()))
                case Failed():
                    raise EchoError(message.reason)
                case _:
                    self._inbox.put_nowait(message)

    async def _read(self) -> Any:
        loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._connection.fileno(), is_readable.set)
        try:
            await is_readable.wait()
        finally:
            loop.remove_reader(self._connection.fileno())
        os.set_blocking(self._connection.fileno(), True)  # the loop turned that off
        return self._connection.recv()
