"""Decides whether a waiting sequence may start now, and which running ones it preempts to do so.

A sequence starts if there is a slot, pages for the tokens that it has now, and headroom (free pages
for the running sequences to grow into). Failing that, it may preempt sequences that it outranks, or
that are stalled on their grammar masks.

If the head of the queue does not fit, smaller sequences may overtake it, so that a long prompt does
not leave the pool idle. After `PATIENCE_STEPS` the head may preempt them, so it cannot starve. The
same holds for the head of each flow.
"""

import math
from heapq import merge
from operator import itemgetter
from typing import NamedTuple

from plimsoll_router.engine.scheduling.batch import Batch
from plimsoll_router.engine.scheduling.cache.coordinator import CacheHit
from plimsoll_router.engine.scheduling.headroom import Headroom
from plimsoll_router.engine.scheduling.sequence import Sequence

# This many steps after the head was first overtaken, it may preempt the sequences that came later.
PATIENCE_STEPS = 256
# Sequences that overtake the head leave free the pages it needs, up to this share of the pool.
_RESERVED_FOR_HEAD = 1 / 4
# A request counts as new for this many steps after it arrives. A new request may take up to this
# share of the pool even if that leaves too little headroom: see `_borrow`.
_NEW_STEPS, _BORROWED_SHARE = 4, 1 / 8
# With two steps in flight, even a mask that is quick to compute can cost a sequence two steps.
_STALL_STEPS = 3


class _Room(NamedTuple):
    """The slots and pages that the head of the queue, and sequences that overtake it, may use.

    It is cached until the batch or the head changes.
    """

    head: Sequence
    batch_version: int
    head_fits: bool
    # Whether any sequence may try to overtake the head. New requests always may.
    has_room_for_others: bool
    # What a sequence that overtakes the head may take, headroom included.
    spare_slots: int
    spare_pages: int


class Admission:
    def __init__(self, batch: Batch) -> None:
        self._batch, self._cache, self._queue = batch, batch.cache, batch.queue
        self.headroom = Headroom(batch)
        # Whether the head of the queue lacked pages, when that was last checked.
        self.is_short_of_pages = False
        self._room: _Room | None = None
        self._borrower: Sequence | None = None
        self._is_idle = False
        self._waiting_for_mask: list[Sequence] = []

    def begin_step(self, is_idle: bool) -> None:
        """`is_idle` says that the shards have nothing to do unless a sequence is admitted."""
        self._is_idle = is_idle
        self.headroom.begin_step()
        running = reversed(self._batch.running)
        self._waiting_for_mask = [
            each for each in running if each.is_masked and each.is_waiting_for_mask
        ]

    def might_admit(self, sequence: Sequence) -> bool:
        """A quick check, which saves looking most waiting prompts up in the prefix cache."""
        # A sequence that was preempted with a step in flight has to wait for that step's token.
        if sequence.pending:
            return False
        if self._batch.free_slots:
            room = self._measure_room()
            has_room = room.head_fits if sequence is room.head else room.has_room_for_others
            if has_room or self._is_new(sequence):
                return True
        return bool(self._preemptible_by(sequence))

    def admit(self, sequence: Sequence) -> bool:
        """Start the sequence if it fits, and say whether it did."""
        batch, head, flow_head = self._batch, self._queue.head, sequence.flow.head
        if not (self.might_admit(sequence) and batch.step.has_room_for(sequence)):
            return False
        hit = self._cache.look_up(sequence)
        # It would only take a slot and pages, and then wait for the vision tower.
        if not batch.encoder.admits(sequence, hit.tokens):
            return False
        if not self._fits(sequence, hit):
            if self._preempt_for(sequence, hit):
                # The victims' blocks have entered the prefix cache, and may have replaced blocks of
                # the first lookup.
                hit = self._cache.look_up(sequence)
                if not batch.encoder.admits(sequence, hit.tokens):
                    return False
            elif not self._borrow(sequence, hit):
                return False
        for overtaken in head, flow_head:
            if overtaken is not None and overtaken.overtaken_at is None:
                overtaken.overtaken_at = batch.step.plan.number
        batch.start(sequence, hit)
        self.headroom.on_start(sequence)
        return True

    def is_overdue(self, sequence: Sequence) -> bool:
        since = sequence.overtaken_at
        return since is not None and self._batch.step.plan.number - since >= PATIENCE_STEPS

    def on_release(self, sequence: Sequence) -> None:
        """Call it before a sequence is released."""
        if sequence.slot is not None and len(sequence.output) < sequence.max_new_tokens:
            self.headroom.count_early_ending()
        if sequence is self._borrower:
            self._borrower = None
        # Drop references to the sequence, which would keep its request in memory.
        self._room, self._waiting_for_mask = None, []

    def _uncommitted_pages(self) -> int:
        """The available pages, minus those that running prefills still need."""
        return self._cache.pool.available - self._cache.pages_to_prefill(self._batch.prefilling)

    def _measure_room(self) -> _Room:
        batch, head, room = self._batch, self._queue.head, self._room
        if room is None or room.head is not head or room.batch_version != batch.version:
            hit, free = self._cache.look_up(head), self._uncommitted_pages()
            slots = len(batch.free_slots)
            left = free - hit.pages_to_take
            fits = left >= 0 and self.headroom.is_enough(left, head, hit)
            unreserved = free - int(self._cache.pool.size * _RESERVED_FOR_HEAD)
            # Overtaking is closed if only the head's reserve is free, or if the head lacks only
            # headroom. In both cases it would change who waits, and not how many.
            is_open = unreserved > 0 and (fits or left < 0)
            spare_pages = left if left >= 0 else max(left, unreserved)
            room = self._room = _Room(head, batch.version, fits, is_open, slots - fits, spare_pages)
            self.is_short_of_pages = not fits
        return room

    def _fits(self, sequence: Sequence, hit: CacheHit) -> bool:
        if not self._batch.free_slots:
            return False
        room = self._measure_room()
        if sequence is room.head:
            return room.head_fits and hit.pages_to_take <= self._uncommitted_pages()
        left = min(room.spare_pages, self._uncommitted_pages()) - hit.pages_to_take
        if left < 0 or not room.spare_slots:
            return False
        return self.headroom.is_enough(left, sequence, hit)

    def _is_new(self, sequence: Sequence) -> bool:
        request = sequence.request
        waited = self._batch.step.plan.number - request.arrival_step
        return waited <= _NEW_STEPS and not (request.running or sequence.ever_computed)

    def _borrow(self, sequence: Sequence, hit: CacheHit) -> bool:
        """Let a short, new request start although it fails the usual check. Return whether it may.

        It may use the headroom, or the pages that are reserved for the head of the queue. Only one
        such sequence runs at a time, or a stream of them would leave no headroom.
        """
        if self._borrower is not None or not (self._batch.free_slots and self._is_new(sequence)):
            return False
        room = self._measure_room()
        has_slot = sequence is room.head or room.spare_slots > 0
        if not has_slot or _is_less_urgent(sequence, room.head):
            return False
        limit = min(self._uncommitted_pages(), self._cache.pool.size * _BORROWED_SHARE)
        if hit.pages_to_take > limit:
            return False
        self._borrower = sequence
        return True

    def _preempt_for(self, sequence: Sequence, hit: CacheHit) -> bool:
        """Preempt the fewest sequences that make room for this one. Return whether it now fits.

        Nothing is preempted unless that makes enough room. Headroom is not required: if the pool
        runs out later, the remaining candidates are preempted before this sequence.
        """
        candidates = self._preemptible_by(sequence)
        if not candidates:
            return False
        cache, prompts = self._cache, self._batch.prefilling[:]
        freed, owed = cache.pages_freed_by(candidates, hit), cache.pages_to_prefill(prompts)
        missing, victims = hit.pages_to_take - cache.pool.available, 0
        while missing + owed > 0 or not (victims or self._batch.free_slots):
            if victims == len(candidates):
                return False
            if candidates[victims].is_prefilling:
                prompts.remove(candidates[victims])
                owed = cache.pages_to_prefill(prompts)
            missing, victims = missing - next(freed), victims + 1
        for victim in candidates[:victims]:
            self._batch.preempt(victim)
        return True

    def _preemptible_by(self, sequence: Sequence) -> list[Sequence]:
        """The running sequences that this one may preempt, with the first victim first."""
        step, is_overdue = self._batch.step, self.is_overdue(sequence)
        may_outrank = is_overdue or self._batch.has_any_below(sequence)
        if not (may_outrank or self._waiting_for_mask):
            return []
        found = [each for each in self._waiting_for_mask if self._is_stalled(each, sequence)]
        if may_outrank:
            found += self._outranked_by(sequence, is_overdue)
        return [e for e in dict.fromkeys(found) if e.slot is not None and e not in step.pinned]

    def _outranked_by(self, sequence: Sequence, beats_peers: bool) -> list[Sequence]:
        """The running sequences that would come after this one, from the last to the first."""
        flow, rank, pinned = sequence.flow, sequence.waiting_rank, self._batch.step.pinned
        ranking = self._batch.ranking()
        # Those of its own flow move back by one place, and go first among equals. So a flow cannot
        # gain at another's cost by giving each new request a more urgent priority.
        own = [
            ((place.is_low_priority, place.ahead + 1, math.inf), each)
            for place, other, each in ranking
            if each.flow is flow and each not in pinned
            if other > rank and (beats_peers or not other.is_peer_of(rank))
        ]
        flow_rank = sequence.flow_rank(flow.running - len(own))
        # Only the head's turn is its flow's. One behind it may have an older turn, but the head
        # would preempt it, and be preempted by the other flow, and so on for ever.
        beats_flows = beats_peers and sequence is flow.head
        others = [
            (place, each)
            for place, _, each in ranking
            if each.flow is not flow
            if place > flow_rank and (beats_flows or not place.is_peer_of(flow_rank))
        ]
        return [each for _, each in merge(own, others, key=itemgetter(0), reverse=True)]

    def _is_stalled(self, running: Sequence, waiting: Sequence) -> bool:
        """Whether `running` has waited so long for a grammar mask that `waiting` may preempt it."""
        # Sequences with slow grammars would otherwise preempt each other at every token.
        if waiting.is_masked and waiting.ever_computed:
            return False
        # The same thrashing happens if the stalled sequence outranks the other, and would preempt
        # it in turn once its mask is ready. In that case the stall has to last much longer.
        if running.flow is waiting.flow:
            would_return = running.priority < waiting.priority or waiting.request.running > 0
        else:
            own, other = running.flow, waiting.flow
            would_return = (own.is_low_priority, own.running) <= (
                other.is_low_priority,
                other.running,
            )
        steps = self._batch.step.plan.number - running.last_step
        return self._is_idle or steps > (PATIENCE_STEPS if would_return else _STALL_STEPS)


def _is_less_urgent(sequence: Sequence, other: Sequence) -> bool:
    if sequence.flow is other.flow:
        return sequence.priority > other.priority
    return sequence.flow.is_low_priority > other.flow.is_low_priority
