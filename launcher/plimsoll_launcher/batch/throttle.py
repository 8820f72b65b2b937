"""Bounds the requests in flight, by number and by size. The number adapts to 429, as in TCP."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from plimsoll_proto.sizes import MIB

MOST_BYTES_IN_FLIGHT = 16 * MIB
_GROWTH_PER_SUCCESS = 0.1


class Throttle:
    def __init__(self, most_requests: int) -> None:
        self.most_requests = most_requests
        self._limit = float(most_requests)
        self._requests = self._bytes = self._round = 0
        # Only the head of the line waits for room, so requests start in their order.
        self._head_of_line = asyncio.Lock()
        self._has_changed = asyncio.Event()

    @asynccontextmanager
    async def slot(self, size: int) -> AsyncIterator[int]:
        """Yields the round, for `slow_down`. A lone request may have any size."""
        async with self._head_of_line:
            while self._requests and (
                self._requests + 1 > self._limit or self._bytes + size > MOST_BYTES_IN_FLIGHT
            ):
                self._has_changed.clear()
                await self._has_changed.wait()
        self._requests, self._bytes = self._requests + 1, self._bytes + size
        try:
            yield self._round
        finally:
            self._requests, self._bytes = self._requests - 1, self._bytes - size
            self._has_changed.set()

    def slow_down(self, sent_in_round: int) -> None:
        """Requests that were sent before the last cut are refused for the same reason as it."""
        if sent_in_round == self._round:
            self._limit = max(1, min(self._limit, self._requests) / 2)
            self._round += 1

    def speed_up(self) -> None:
        self._limit = min(self.most_requests, self._limit + _GROWTH_PER_SUCCESS)
