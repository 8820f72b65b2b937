"""The sequences that wait, in order of seniority. Serving them takes no longer if they are many."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain
from operator import attrgetter

from plimsoll_router.engine.scheduling.sequence import Request, Sequence

SENIORITY = attrgetter("seniority")


class Queue:
    def __init__(self) -> None:
        # The next sequence of each request. Calls arrive in order, so these need no sorting.
        self._arrivals: OrderedDict[Request, Sequence] = OrderedDict()
        # Those that were parked or paused.
        self._returned: list[Sequence] = []

    def __bool__(self) -> bool:
        return bool(self._arrivals or self._returned)

    def __iter__(self) -> Iterator[Sequence]:
        """In no order."""
        return chain(self._returned, self._arrivals.values())

    @property
    def head(self) -> Sequence:
        heads = self._returned[:1]
        if self._arrivals:
            heads.append(next(iter(self._arrivals.values())))
        return min(heads, key=SENIORITY)

    def arrive(self, request: Request) -> None:
        if sequence := request.create_sequence():
            self._arrivals[request] = sequence

    def put_back(self, sequence: Sequence) -> None:
        insort(self._returned, sequence, key=SENIORITY)

    def take(self, sequence: Sequence) -> None:
        """If it is the newest of its request, the request's next sequence gets its place."""
        request = sequence.request
        follower = request.create_sequence() if sequence is request.newest else None
        if follower and self._arrivals.get(request) is sequence:
            self._arrivals[request] = follower
            return
        self.discard(sequence)
        if follower:
            self.put_back(follower)

    def discard(self, sequence: Sequence) -> None:
        if self._arrivals.get(sequence.request) is sequence:
            del self._arrivals[sequence.request]
        else:
            discard_from(self._returned, sequence)


def discard_from(ordered: list[Sequence], sequence: Sequence) -> None:
    index = bisect_left(ordered, sequence.seniority, key=SENIORITY)
    if index < len(ordered) and ordered[index] is sequence:
        del ordered[index]
