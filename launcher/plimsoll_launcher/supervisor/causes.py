"""When one process fails, others fail moments later, and may be the first to be heard."""

import asyncio
from typing import NoReturn

from plimsoll_proto.control import Failed
from plimsoll_proto.errors import StartError

_GATHERING_SECONDS = 0.2
# Long enough to find that a node has fallen silent.
_ECHO_SECONDS = 5


class Causes:
    def __init__(self) -> None:
        self._heard: list[tuple[str, Failed]] = []
        self._has_any, self._has_cause = asyncio.Event(), asyncio.Event()

    @property
    def is_any(self) -> bool:
        return bool(self._heard)

    def add(self, process: str, failure: Failed) -> None:
        self._heard.append((process, failure))
        self._has_any.set()
        if not failure.is_echo:
            self._has_cause.set()

    async def raise_first(self) -> NoReturn:
        await self._has_any.wait()
        try:
            await asyncio.wait_for(self._has_cause.wait(), _ECHO_SECONDS)
            await asyncio.sleep(_GATHERING_SECONDS)
        except TimeoutError:
            pass
        # What the router says of a shard is second hand.
        _, first = min(self._heard, key=lambda each: (each[1].is_echo, each[0] == "router"))
        raise StartError(first.reason)
