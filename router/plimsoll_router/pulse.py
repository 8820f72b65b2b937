"""The router's side of being watched by the launcher."""

import asyncio
import os
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from plimsoll_proto.control import Failed, Pulse
from plimsoll_proto.errors import EchoError


async def receive(launcher: Connection) -> Any:
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(launcher.fileno(), is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(launcher.fileno())
    os.set_blocking(launcher.fileno(), True)  # the loop turned that off
    return launcher.recv()


async def answer_pings(launcher: Connection, has_steps_in_flight: Callable[[], bool]) -> NoReturn:
    """On the event loop, so that a stuck loop falls silent. Raises when the group has failed."""
    while not isinstance(message := await receive(launcher), Failed):
        launcher.send(Pulse(is_waiting=has_steps_in_flight()))
    raise EchoError(message.reason)
