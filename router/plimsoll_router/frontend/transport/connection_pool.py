"""The open HTTP connections, and which of them to evict when memory or descriptors run short.

A connection is busy while the app handles a POST on it, and evictable at all other times. Busy
connections may use neither the byte budget's reserve nor the last descriptors. So whatever holds
those can be evicted, and a probe always gets in. Evictable connections hold at most half of the
memory for requests, and none that an accepted request needs to finish.
"""

import asyncio
from collections import OrderedDict
from typing import Protocol

from plimsoll_router.errors import OverloadedError
from plimsoll_router.frontend.requests.byte_budget import ByteBudget, Charge
from plimsoll_router.frontend.requests.shares import SharedLimit
from plimsoll_router.memory import CONNECTION_RESERVE, OUTPUT_RESERVE

_MOST_RESERVED_DESCRIPTORS = 256
# A new connection needs about four turns of the event loop to get its response. The reserve takes
# twice as many to fill, so that a flood of connections cannot evict a probe before then.
_TURNS_TO_FILL_RESERVE = 8


class Connection(Protocol):
    def evict(self) -> None:
        """Free its memory now, and its descriptor in the next turn of the event loop."""

    def shut_down(self) -> None:
        """Close once the response in progress, if any, has been sent."""


class ConnectionPool:
    def __init__(self, budget: ByteBudget, descriptors: int) -> None:
        reserve = min(descriptors // 4, _MOST_RESERVED_DESCRIPTORS)
        self.accepts_per_turn = max(reserve // _TURNS_TO_FILL_RESERVE, 1)
        self._budget, self._descriptors = budget, descriptors
        most_busy = descriptors - reserve
        for_callers = most_busy // 4 if budget.caller_reserve else 0
        self._limit = SharedLimit(most_busy - for_callers, reserve=for_callers)
        # Every connection that has a descriptor, also while it is being set up or closed.
        self._open: dict[Connection, Charge] = {}
        self._busy: dict[Connection, str | None] = {}  # with their callers
        self._evictable: OrderedDict[Connection, None] = OrderedDict()  # oldest first
        self._evictable_bytes = 0
        self._connection_closed = asyncio.Event()
        budget.on_promise = self.evict_excess

    @property
    def is_full(self) -> bool:
        return len(self._open) >= self._descriptors

    def add(self, connection: Connection) -> None:
        self._open[connection] = Charge(self._budget, may_use_reserve=True)
        # Evicting early leaves descriptors free for the next turn's connections.
        if len(self._open) > self._descriptors - self.accepts_per_turn:
            self.evict_oldest()

    def remove(self, connection: Connection) -> None:
        if connection in self._open:
            self._unmark(connection)
            self._open.pop(connection).release()
            self._connection_closed.set()

    def mark_busy(self, connection: Connection, caller: str | None) -> None:
        if not self._limit.has_room(caller):
            raise OverloadedError(
                f"Model is overloaded: the limit on open files (ulimit -n) allows "
                f"{self._limit.limit} HTTP requests at once"
            )
        # Only a request that has borrowed its memory gets here with a full budget. Its connection
        # has to be borrowed too, or such connections would use up the probes' reserve.
        if self._budget.free < CONNECTION_RESERVE + OUTPUT_RESERVE:
            self._open[connection].move_to_caller_reserve(caller)
        self._unmark(connection)
        self._busy[connection] = caller
        self._limit.add(caller)

    def has_borrowed(self, connection: Connection) -> bool:
        return connection in self._open and self._open[connection].borrowed > 0

    def mark_evictable(self, connection: Connection) -> None:
        """It becomes the last in line for eviction."""
        self._unmark(connection)
        self._evictable[connection] = None
        self._evictable_bytes += self._open[connection].bytes

    def evict_oldest(self, but: Connection | None = None) -> bool:
        oldest = next((each for each in self._evictable if each is not but), None)
        if oldest is not None:
            oldest.evict()
            self._unmark(oldest)
            self._open[oldest].release()
        return oldest is not None

    def evict_excess(self, but: Connection | None = None) -> None:
        while self._evictable_bytes > self._most_evictable_bytes and self.evict_oldest(but):
            pass

    def charge(self, connection: Connection, size: int, may_evict: bool) -> None:
        """Raises OverloadedError. Only a charge that may evict others may use the reserve."""
        if may_evict:
            while self._is_short_of(connection, size) and self.evict_oldest(but=connection):
                pass
        elif connection in self._evictable and self._is_short_of(connection, size):
            raise self._budget.overloaded()
        else:
            with Charge(self._budget) as outside_reserve:
                outside_reserve.add(size)
        self._open[connection].add(size, is_reserved=size <= self._reserve_for(connection))
        if connection in self._evictable:
            self._evictable_bytes += size

    def refund(self, connection: Connection, size: int) -> None:
        if size:
            self._open[connection].remove(size)
            if connection in self._evictable:
                self._evictable_bytes -= size

    async def shut_down(self) -> None:
        for connection in list(self._open):
            connection.shut_down()
        while self._open:
            self._connection_closed.clear()
            await self._connection_closed.wait()

    @property
    def _most_evictable_bytes(self) -> int:
        for_requests = self._budget.size - CONNECTION_RESERVE - OUTPUT_RESERVE
        return max(min(for_requests // 2, for_requests - self._budget.promised), CONNECTION_RESERVE)

    def _reserve_for(self, connection: Connection) -> int:
        """It is there even if tokens that arrived for paused requests have left less free.

        Their memory was charged when those requests were accepted.
        """
        return CONNECTION_RESERVE - self._evictable_bytes if connection in self._evictable else 0

    def _is_short_of(self, connection: Connection, size: int) -> bool:
        free = max(self._budget.free, self._reserve_for(connection))
        return size > min(free, self._most_evictable_bytes - self._evictable_bytes)

    def _unmark(self, connection: Connection) -> None:
        if connection in self._busy:
            self._limit.remove(self._busy.pop(connection))
        if connection in self._evictable:
            del self._evictable[connection]
            self._evictable_bytes -= self._open[connection].bytes
