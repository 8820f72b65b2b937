"""The open HTTP connections, and which of them to evict when memory or descriptors run short.

A connection is busy while the app handles a POST on it, and evictable at all other times. Busy
connections may use neither the byte budget's reserve nor the last descriptors. So whatever holds
those can be evicted, and a probe always gets in.
"""

import asyncio
from collections import OrderedDict
from typing import Protocol

from plimsoll_router.errors import OverloadedError
from plimsoll_router.frontend.requests.byte_budget import ByteBudget, Charge

_MOST_RESERVED_DESCRIPTORS = 256
# A new connection needs about four turns of the event loop to get its response. The reserve takes
# twice as many to fill, so that a flood of connections cannot evict a probe before then.
_TURNS_TO_FILL_RESERVE = 8


class Connection(Protocol):
    def evict(self) -> None:
        """Release every charge now, and the descriptor in the next turn of the event loop."""

    def shut_down(self) -> None:
        """Close once the response in progress, if any, has been sent."""


class ConnectionPool:
    def __init__(self, budget: ByteBudget, descriptors: int) -> None:
        reserve = min(descriptors // 4, _MOST_RESERVED_DESCRIPTORS)
        self.accepts_per_turn = max(reserve // _TURNS_TO_FILL_RESERVE, 1)
        self._budget, self._descriptors = budget, descriptors
        self._most_busy = descriptors - reserve
        # Every connection that has a descriptor, also while it is being set up or closed.
        self._open: set[Connection] = set()
        self._busy: set[Connection] = set()
        self._evictable: OrderedDict[Connection, None] = OrderedDict()  # oldest first
        self._connection_closed = asyncio.Event()

    @property
    def is_full(self) -> bool:
        return len(self._open) >= self._descriptors

    def add(self, connection: Connection) -> None:
        self._open.add(connection)
        # Evicting early leaves descriptors free for the next turn's connections.
        if len(self._open) > self._descriptors - self.accepts_per_turn:
            self.evict_oldest()

    def remove(self, connection: Connection) -> None:
        self._open.discard(connection)
        self._busy.discard(connection)
        self._evictable.pop(connection, None)
        self._connection_closed.set()

    def mark_busy(self, connection: Connection) -> None:
        if len(self._busy) >= self._most_busy:
            raise OverloadedError(
                f"Model is overloaded: the limit on open files (ulimit -n) allows "
                f"{self._most_busy} HTTP requests at once"
            )
        self._busy.add(connection)
        self._evictable.pop(connection, None)

    def mark_evictable(self, connection: Connection) -> None:
        """It becomes the last in line for eviction."""
        self._busy.discard(connection)
        self._evictable[connection] = None
        self._evictable.move_to_end(connection)

    def evict_oldest(self, but: Connection | None = None) -> bool:
        oldest = next((each for each in self._evictable if each is not but), None)
        if oldest is not None:
            del self._evictable[oldest]
            oldest.evict()
        return oldest is not None

    def charge(self, connection: Connection, charge: Charge, size: int) -> None:
        """Add to a charge that may use the reserve, evicting other connections to make room."""
        if connection in self._busy:
            with Charge(self._budget) as outside_reserve:
                outside_reserve.add(size)
        while True:
            try:
                return charge.add(size)
            except OverloadedError:
                if not self.evict_oldest(but=connection):
                    raise

    async def shut_down(self) -> None:
        for connection in list(self._open):
            connection.shut_down()
        while self._open:
            self._connection_closed.clear()
            await self._connection_closed.wait()
