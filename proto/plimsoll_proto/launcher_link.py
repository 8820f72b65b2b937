"""An asyncio child process's connection to the launcher."""

import asyncio
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from plimsoll_proto.channel import receive_from
from plimsoll_proto.control import Failed, Heartbeat, Ping, talking_to_launcher
from plimsoll_proto.errors import SecondaryError


class LauncherLink:
    def __init__(self, connection: Connection) -> None:
        # Whether this process waits for the shards. The launcher then expects them to advance.
        self.is_waiting: Callable[[], bool] = lambda: False
        self._connection = connection
        self._inbox: asyncio.Queue[Any] = asyncio.Queue()

    def send(self, message: object) -> None:
        with talking_to_launcher():
            self._connection.send(message)

    async def receive(self) -> Any:
        return await self._inbox.get()

    async def run(self) -> NoReturn:
        """Answer pings on the event loop, so that a stuck loop misses its heartbeats.

        Raises when the launcher reports that another process has failed, or is gone itself.
        """
        while True:
            with talking_to_launcher():
                message = await receive_from(self._connection)
            match message:
                case Ping():
                    self.send(Heartbeat(is_waiting=self.is_waiting()))
                case Failed():
                    raise SecondaryError(message.reason)
                case _:
                    self._inbox.put_nowait(message)
