"""Connections that carry no call, which give way when a newer one finds no room.

Calls never take the budget's reserve. So whatever has used it up is here, and a probe always
gets in.
"""

import resource
from collections import OrderedDict
from typing import Protocol

from plimsoll_router.errors import OverloadedError
from plimsoll_router.frontend.requests.byte_budget import Charge


class Spare(Protocol):
    def give_way(self) -> None:
        """Close, and release every charge at once."""


class SpareConnections:
    def __init__(self) -> None:
        self._oldest_first: OrderedDict[Spare, None] = OrderedDict()
        # The other half is for gRPC's connections, and for the router's own files.
        self.most_connections = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2

    def add(self, connection: Spare) -> None:
        self._oldest_first[connection] = None
        self._oldest_first.move_to_end(connection)

    def discard(self, connection: Spare) -> None:
        self._oldest_first.pop(connection, None)

    def make_room(self, asker: Spare) -> bool:
        oldest = next((each for each in self._oldest_first if each is not asker), None)
        if oldest is not None:
            self.discard(oldest)
            oldest.give_way()
        return oldest is not None

    def charge(self, asker: Spare, charge: Charge, size: int) -> None:
        while True:
            try:
                return charge.add(size)
            except OverloadedError:
                if not self.make_room(asker):
                    raise
