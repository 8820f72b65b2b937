"""Decides whether a waiting sequence may start now, and which running ones it preempts to do so.

A sequence starts if there is a slot, blocks for the tokens that it has now, and headroom. Failing
that, it may take the place of sequences that it outranks, or that are stalled on their masks.
"""

from plimsoll_proto import MAX_TABLE_WRITES
from plimsoll_router.engine.scheduling.batch import Batch
from plimsoll_router.engine.scheduling.cache.full_attention import CacheHit
from plimsoll_router.engine.scheduling.headroom import Headroom
from plimsoll_router.engine.scheduling.sequence import Sequence

# After so many steps, the head of the queue preempts the sequences that overtook it.
PATIENCE_STEPS = 256
# Sequences that overtake the head leave free the blocks it needs, up to this share of the pool.
_RESERVED_FOR_HEAD = 1 / 4
# A request may borrow up to this share of the pool, in its first few steps.
_BORROWED_SHARE, _BORROWING_STEPS = 1 / 8, 4
# With two steps in flight, even a mask that is quick to compute can cost a sequence two steps.
_STALL_STEPS = 3


class Admission:
    def __init__(self, batch: Batch) -> None:
        self._batch, self._cache, self._queue = batch, batch.cache, batch.queue
        self.headroom = Headroom(batch.cache)
        self._borrower: Sequence | None = None
        self._is_idle = False
        self._is_overtaking_closed = False

    def begin_step(self, is_idle: bool) -> None:
        """`is_idle` says that the shards have nothing to do unless a sequence is admitted."""
        self._is_idle, self._is_overtaking_closed = is_idle, False

    def could_have_slot(self, sequence: Sequence) -> bool:
        """A quick check, which can save looking its prompt up in the prefix cache."""
        return bool(self._batch.free_slots or self._preemptible_by(sequence))

    def admit(self, sequence: Sequence) -> bool:
        """Start the sequence if it fits, and say whether it did."""
        batch = self._batch
        # One that was preempted with a step in flight has to wait for that step's token.
        if sequence.pending or not self.could_have_slot(sequence):
            return False
        if batch.step.count_table_writes() >= MAX_TABLE_WRITES:
            return False
        hit = self._cache.look_up(sequence)
        if not (self._fits(sequence, hit) or self._preempt_for(sequence, hit)):
            if not self._may_borrow(sequence, hit):
                return False
            self._borrower = sequence
        batch.start(sequence, hit)
        return True

    def _free_blocks(self) -> int:
        """Blocks that nobody holds, less those that the prompts being prefilled still need."""
        cache = self._cache
        owed = sum(cache.blocks_to_add(each, each.confirmed) for each in self._batch.prefilling)
        return cache.pool.available - owed

    def _fits(self, sequence: Sequence, hit: CacheHit) -> bool:
        batch, head = self._batch, self._queue.head
        spare = self._free_blocks() - hit.blocks_to_take
        if spare < 0 or not batch.free_slots:
            return False
        if sequence is head:
            return self.headroom.is_within(spare, batch.running, sequence, hit)
        if self._is_overtaking_closed or self._would_take_heads_slot():
            return False
        needed = self._cache.look_up(head).blocks_to_take
        spare -= min(needed, int(self._cache.pool.size * _RESERVED_FOR_HEAD))
        if spare < 0:
            return False
        # The projection takes a pass over the batch, so one failure is the last of this step.
        self._is_overtaking_closed = not self.headroom.is_within(
            spare, batch.running, sequence, hit
        )
        return not self._is_overtaking_closed

    def _would_take_heads_slot(self) -> bool:
        """Whether only one slot is free, and the head has the blocks to use it."""
        if len(self._batch.free_slots) > 1:
            return False
        return self._cache.look_up(self._queue.head).blocks_to_take <= self._free_blocks()

    def _may_borrow(self, sequence: Sequence, hit: CacheHit) -> bool:
        """A short new request need not wait while the blocks for its prompt lie free.

        It may use the headroom, or the blocks that are kept for the head. Only one may at a time,
        or a stream of them would leave no headroom.
        """
        batch, request, head = self._batch, sequence.request, self._queue.head
        return (
            (self._borrower is None or self._borrower.finish is not None)
            and batch.step.plan.number - request.arrival_step <= _BORROWING_STEPS
            and not (request.running or sequence.ever_computed)
            and sequence.priority <= head.priority
            and hit.blocks_to_take <= self._cache.pool.size * _BORROWED_SHARE
            and hit.blocks_to_take <= self._free_blocks()
            and bool(batch.free_slots)
            and (sequence is head or not self._would_take_heads_slot())
        )

    def _preempt_for(self, sequence: Sequence, hit: CacheHit) -> bool:
        """Preempt as few as make room for the sequence. If all would not be enough, preempt none.

        It needs no headroom, since those that it could have preempted are the first to go later.
        """
        candidates = self._preemptible_by(sequence)
        if not candidates:
            return False
        freed = self._cache.blocks_freed_by(candidates, hit)
        missing, victims = hit.blocks_to_take - self._free_blocks(), 0
        while missing > 0 or not (victims or self._batch.free_slots):
            if victims == len(candidates):
                return False
            missing, victims = missing - next(freed), victims + 1
        for victim in candidates[:victims]:
            self._batch.preempt(victim)
        return True

    def _preemptible_by(self, sequence: Sequence) -> list[Sequence]:
        """The running sequences that it may preempt, in the order in which it would."""
        batch, rank = self._batch, sequence.waiting_rank
        found = [
            e for e in reversed(batch.running) if e.is_masked and self._is_stalled(e, sequence)
        ]
        is_overdue = sequence.blocked_steps >= PATIENCE_STEPS
        for other, each in batch.ranking():
            if other < rank or (other.is_peer_of(rank) and not is_overdue):
                break
            found.append(each)
        return [each for each in dict.fromkeys(found) if each not in batch.step.pinned]

    def _is_stalled(self, running: Sequence, waiting: Sequence) -> bool:
        """Whether one has waited so long for a mask that the other may have its place."""
        # Sequences with slow grammars would otherwise preempt each other at every token.
        if not running.is_waiting_for_mask or (waiting.is_masked and waiting.ever_computed):
            return False
        # So would these two, if the stalled one could take its place back once it has its mask.
        would_return = running.priority < waiting.priority or waiting.request.running > 0
        steps = self._batch.step.plan.number - running.last_masked_step
        return self._is_idle or steps > (PATIENCE_STEPS if would_return else _STALL_STEPS)
