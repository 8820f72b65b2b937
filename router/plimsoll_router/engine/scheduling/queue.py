"""The sequences that wait for the batch. No operation walks the queue.

The head of the queue is the head of the flow that runs the fewest sequences: see flow.py.

A sequence gets its ticket when it is created, which is when the previous sequence of its request
starts. So a request with many sequences goes to the back of its flow each time one of them starts.
A preempted sequence keeps its ticket and its turn, and so its place.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from itertools import count
from operator import attrgetter

from plimsoll_router.engine.scheduling.flow import Caller, Flow, rotate
from plimsoll_router.engine.scheduling.sequence import FlowRank, Request, Sequence
from plimsoll_router.messages import AddRequest

_WITHIN_REQUEST = attrgetter("priority", "ticket")


class Queue:
    def __init__(self) -> None:
        self._serials = count()
        self.callers: OrderedDict[str, Caller] = OrderedDict()
        # One entry for each flow that has a head.
        self._by_rank: list[tuple[FlowRank, Sequence]] = []
        # Each flow's rank in that list, in the order in which `look_ahead` visits them.
        self._ranks: OrderedDict[Flow, FlowRank] = OrderedDict()

    def __len__(self) -> int:
        """How many flows have a sequence that is ready to start."""
        return len(self._ranks)

    @property
    def head(self) -> Sequence:
        return self._by_rank[0][1]

    def look_ahead(self, limit: int) -> list[Flow]:
        """Pick up to `limit` flows that may try to overtake the head."""
        return rotate(self._ranks, limit)

    def open(self, message: AddRequest, step: int) -> Request:
        """Put a new request in its flow, and queue its first sequence."""
        if (name := message.caller) not in self.callers:
            self.callers[name] = Caller(name, self._serials, step)
        request = Request(message, self.callers[name], step)
        request.caller.requests += 1
        self._add_next(request)
        return request

    def close(self, request: Request) -> None:
        """Call it once the request has no sequences left."""
        request.caller.requests -= 1
        if not request.caller.requests:
            del self.callers[request.caller.name]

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
        flow = sequence.flow
        head = flow.head or sequence
        # A head that is overtaken keeps the flow's turn, or it would never have the oldest.
        for each in head, sequence:
            if each.turn is None:
                each.turn, flow.turn = flow.turn, next(self._serials)
        if not sequence.ever_computed:
            self._add_next(sequence.request)
        self.remove(sequence)
        # A sequence that overtakes its flow's head gets the place right behind it. With its own
        # late ticket, it would always be the first to be preempted, and would then wait behind the
        # whole flow.
        sequence.ticket = min(sequence.ticket, (head.ticket[0], sequence.ticket[1]))

    def refresh(self, sequence: Sequence) -> None:
        """Requeue a waiting sequence after its priority or its mask's readiness has changed."""
        self.remove(sequence)
        self.add(sequence)

    def move(self, sequence: Sequence, flow: Flow, priority: float) -> None:
        """Promote a waiting sequence, or undo that."""
        if flow is not sequence.flow:
            sequence.flow, sequence.turn = flow, next(self._serials)
        sequence.priority = priority
        self.refresh(sequence)

    def reorder(self, request: Request) -> None:
        """Update a request's place after it is paused or resumed, or a sequence starts or stops."""
        # The sequence of a low-priority request is in the other flow while it is promoted.
        flows = request.caller.flows[: 1 + request.flow.is_low_priority]
        by_age, changes = request.caller.by_age, [flow.reorder(request) for flow in flows]
        for old, _ in changes:
            if old is not None and not old.siblings_ahead:
                del by_age[bisect_left(by_age, (old.ticket,))]
        for _, new in changes:
            if new is not None and not new.siblings_ahead:
                insort(by_age, (new.ticket, request.ready[0]))
        for flow in flows:
            self._reorder_flow(flow)

    def _reorder_flow(self, flow: Flow) -> None:
        old = self._ranks.get(flow)
        if old is not None:
            del self._by_rank[bisect_left(self._by_rank, (old,))]
        if (head := flow.head) is None:
            self._ranks.pop(flow, None)
            return
        rank = self._ranks[flow] = head.flow_rank(flow.running)
        insort(self._by_rank, (rank, head))
        if old is None:
            self._ranks.move_to_end(flow, last=False)

    def _add_next(self, request: Request) -> None:
        if request.uncreated:
            serial = next(self._serials)
            self.add(request.create_sequence(ticket=(serial, serial)))
