"""The sequences that wait for the batch. No operation walks the queue.

Requests are served in order of priority, then of how many of their sequences are running, then of
ticket. A sequence gets its ticket when it is created, which is when the previous sequence of its
request starts. So a request with many sequences goes to the back of the queue each time one of them
starts. A preempted sequence keeps its ticket, and so its place.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from itertools import count, islice
from operator import attrgetter

from plimsoll_router.engine.scheduling.sequence import Rank, Request, Sequence, Ticket

_WITHIN_REQUEST = attrgetter("priority", "ticket")


class Queue:
    def __init__(self) -> None:
        self._serials = count()
        # One entry for each request that has a sequence ready to start: the first such sequence.
        self._by_rank: list[tuple[Rank, Sequence]] = []
        # The same, by ticket, for the requests that have nothing running.
        self._by_age: list[tuple[Ticket, Sequence]] = []
        # Each request's rank in those lists, in the order in which `look_ahead` visits them.
        self._ranks: OrderedDict[Request, Rank] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._ranks)

    @property
    def head(self) -> Sequence:
        return self._by_rank[0][1]

    @property
    def oldest(self) -> Sequence | None:
        """The sequence that has waited longest, among requests that have nothing running."""
        return self._by_age[0][1] if self._by_age else None

    def front(self, limit: int) -> list[Sequence]:
        """The first sequence of each of the first `limit` requests."""
        return [sequence for _, sequence in self._by_rank[:limit]]

    def first_of(self, request: Request) -> Sequence | None:
        return request.ready[0] if request in self._ranks else None

    def look_ahead(self, limit: int) -> list[Request]:
        """Pick up to `limit` requests that may try to overtake the head.

        Requests that have just joined the queue come first. The others are visited round-robin.
        """
        requests = list(islice(self._ranks, limit))
        for request in requests:
            self._ranks.move_to_end(request)
        return requests

    def add_next(self, request: Request) -> None:
        """Create and queue the request's next sequence, if it has another."""
        if request.uncreated:
            serial = next(self._serials)
            self.add(request.create_sequence(ticket=(serial, serial)))

    def add(self, sequence: Sequence) -> None:
        sequence.on_masks_changed = self.refresh
        if not sequence.is_waiting_for_mask:
            insort(sequence.request.ready, sequence, key=_WITHIN_REQUEST)
        self.reorder(sequence.request)

    def remove(self, sequence: Sequence) -> None:
        sequence.on_masks_changed = None
        if sequence in sequence.request.ready:
            sequence.request.ready.remove(sequence)
        self.reorder(sequence.request)

    def take(self, sequence: Sequence) -> None:
        """Remove a sequence that starts, and queue its request's next one."""
        head = self.head
        if not sequence.ever_computed:
            self.add_next(sequence.request)
        self.remove(sequence)
        # A sequence that overtakes the head gets the place right behind it. With its own late
        # ticket, it would always be the first to be preempted, and would then wait behind the whole
        # queue.
        sequence.ticket = min(sequence.ticket, (head.ticket[0], sequence.ticket[1]))

    def refresh(self, sequence: Sequence) -> None:
        """Requeue a waiting sequence after its priority or its mask's readiness has changed."""
        self.remove(sequence)
        self.add(sequence)

    def reorder(self, request: Request) -> None:
        """Update a request's place after it is paused or resumed, or a sequence starts or stops."""
        old = self._ranks.get(request)
        if old is not None:
            del self._by_rank[bisect_left(self._by_rank, (old,))]
            if not old.siblings_ahead:
                del self._by_age[bisect_left(self._by_age, (old.ticket,))]
        if request.is_paused or not request.ready:
            self._ranks.pop(request, None)
            return
        first = request.ready[0]
        rank = self._ranks[request] = first.waiting_rank
        insort(self._by_rank, (rank, first))
        if not rank.siblings_ahead:
            insort(self._by_age, (rank.ticket, first))
        if old is None:
            self._ranks.move_to_end(request, last=False)
