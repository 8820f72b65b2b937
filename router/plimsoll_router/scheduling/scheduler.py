"""First come, first served, on one token budget a step.

It cannot deadlock: a sequence that is not running holds no block, the youngest is always the one
to give way, and no sequence may be longer than the pool. So the oldest can always go on.
"""

from bisect import bisect_left, insort
from collections import deque
from dataclasses import dataclass
from itertools import count
from operator import attrgetter

from plimsoll_proto import MAX_TABLE_WRITES, NO_TOKEN
from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.scheduling.admission import STEPS_IN_FLIGHT, Admission
from plimsoll_router.scheduling.blocks import Blocks
from plimsoll_router.scheduling.sequence import Call, Finish, Sequence, Work
from plimsoll_router.scheduling.step import Step

_SENIORITY = attrgetter("seniority")


@dataclass
class Totals:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    recomputed_tokens: int = 0
    parked: int = 0
    swapped_blocks: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those drafted


class Scheduler:
    def __init__(
        self,
        capacity: pb.Capacity,
        step_tokens: int,
        batch_size: int,
        caches_prefixes: bool = True,
        draft_tokens: int = 0,
    ) -> None:
        assert batch_size <= step_tokens, "every running sequence must fit in every step"
        self.blocks = Blocks(capacity, caches_prefixes)
        self.admission = Admission(self.blocks, step_tokens)
        self.totals = Totals()
        # Both are in order of seniority.
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self.queued = 0  # sequences that have never run, made yet or not
        self.parked = 0  # sequences that have run and will again
        self._max_total_tokens = capacity.max_total_tokens
        self._step_tokens = step_tokens
        self._free_slots = list(reversed(range(batch_size)))
        self._arrivals = count()
        self.in_flight: deque[Step] = deque()
        # Open between plans too: pausing a call adds its swaps here.
        self._step = Step(0)

    def add(self, work: Work) -> Call:
        assert all(0 < len(p) <= self._max_total_tokens - new for p, new in work.prompts)
        call = Call(work, next(self._arrivals))
        self.queued += work.sequence_count
        self._queue_next(call)
        return call

    def pause(self, call: Call) -> None:
        """Set a call aside, blocks and all, because its reader has stalled."""
        if not call.is_paused:
            call.is_paused = True
            for sequence in call.sequences:
                if sequence.slot is not None:
                    self._park(sequence)
                _discard(self.waiting, sequence)

    def resume(self, call: Call) -> None:
        if call.is_paused:
            call.is_paused = False
            for sequence in call.sequences:
                if sequence.finish is None:
                    insort(self.waiting, sequence, key=_SENIORITY)

    def end(self, call: Call, finish: Finish) -> list[Sequence]:
        """End whatever is left of a call, and return that."""
        while call.next_sequence():
            pass
        left = [sequence for sequence in call.sequences if sequence.finish is None]
        for sequence in left:
            self._release(sequence, finish)
        return left

    def plan(self) -> Step | None:
        """The next step, if there is work and room for one more in flight."""
        if len(self.in_flight) == STEPS_IN_FLIGHT:
            return None
        self._advance_running()
        self._admit()
        step = self._step
        if not step.token_ids:
            assert self.in_flight or not (self.running or self.waiting), "deadlock"
            assert self.running or self.blocks.ledger.held == 0, "blocks have leaked"
            return None
        assert len(step.token_ids) <= self._step_tokens
        step.seal()
        self.in_flight.append(step)
        self._step = Step(step.plan.number + 1)
        return step

    def complete(self, result: pb.StepResult) -> list[Sequence]:
        """Take in the oldest step's result. Return the sequences that have news."""
        step = self.in_flight.popleft()
        assert result.number == step.plan.number
        for sequence, scores in zip(step.scored, result.prompt_scores, strict=True):
            assert sequence.prompt_scores is not None
            rows, tops = range(len(scores.logprobs)), range(len(scores.top_ids))
            sequence.prompt_scores.extend(scores, rows, tops)

        news = []
        rows = tops = range(0)
        for sequence, token in zip(step.sampled, result.token_ids, strict=True):
            sequence.pending -= 1
            if sequence.scores is not None:
                rows = range(rows.stop, rows.stop + 1)
                tops = range(tops.stop, tops.stop + sequence.call.work.sampling.top_tokens)
            if sequence.finish is not None:
                continue  # it ended while this step was in flight
            news.append(sequence)
            if token == NO_TOKEN:
                self._release(sequence, Finish.ERROR)
            elif sequence.max_new_tokens == 0:
                self._release(sequence, Finish.LENGTH)
            else:
                if sequence.scores is not None:
                    sequence.scores.extend(result.scores, rows, tops)
                self._accept(sequence, token)
        return news

    def audit(self) -> None:
        self.blocks.ledger.audit([sequence.blocks for sequence in self.running])

    def _advance_running(self) -> None:
        # Decodes come first: prompts share what they leave of the budget.
        spare = self._step_tokens - sum(sequence.gap == 1 for sequence in self.running)
        # Parking shortens the list from its end, which this loop has not reached.
        for sequence in self.running:
            length = sequence.gap
            if length > 1:
                self.blocks.reuse(sequence, self.blocks.match(sequence), self._step.plan)
                length = min(sequence.gap, spare)
                spare -= length
            if length:
                self._advance(sequence, length)

    def _admit(self) -> None:
        writes = self._step.plan.table_writes
        while self.waiting and self._free_slots and len(writes) < 3 * MAX_TABLE_WRITES:
            sequence, budget = self.waiting[0], self._step_tokens - len(self._step.token_ids)
            # One that was parked with a step in flight waits for that token.
            if budget == 0 or sequence.pending:
                return
            matched = self.blocks.match(sequence)
            if not self.admission.fits(sequence, matched, self.running, budget):
                return
            self._start(self.waiting.pop(0))
            self.blocks.reuse(sequence, matched, self._step.plan)
            self.blocks.swap_in(sequence, self._step.plan)
            self._advance(sequence, min(sequence.gap, budget))

    def _advance(self, sequence: Sequence, length: int) -> None:
        start, stop = sequence.computed, sequence.computed + length
        if missing := self.blocks.needed_for(stop) - len(sequence.blocks):
            while self.blocks.ledger.available < missing:
                self._park(self.running[-1])
                if sequence.slot is None:
                    return
            self.blocks.grow(sequence, missing, self._step.plan)
        self._step.compute(sequence, length, samples=length == sequence.gap)
        self.blocks.publish(sequence)
        if start < sequence.most_computed:
            self.totals.recomputed_tokens += min(stop, sequence.most_computed) - start
        sequence.most_computed = max(sequence.most_computed, stop)

    def _accept(self, sequence: Sequence, token: int) -> None:
        sequence.output.append(token)
        self.totals.generated_tokens += 1
        if token in sequence.call.work.end_tokens:
            finish = Finish.END_TOKEN
        elif sequence.stop_check is not None and sequence.stop_check(token):
            finish = Finish.STOP_STRING
        elif len(sequence.output) == sequence.max_new_tokens:
            finish = Finish.LENGTH
        else:
            return
        self.admission.lengths.record(sequence)
        self._release(sequence, finish)

    def _queue_next(self, call: Call) -> None:
        if sequence := call.next_sequence():
            insort(self.waiting, sequence, key=_SENIORITY)

    def _start(self, sequence: Sequence) -> None:
        if sequence.most_computed:
            self.parked -= 1
        else:
            self.queued -= 1
            self._queue_next(sequence.call)
        sequence.slot = self._free_slots.pop()
        insort(self.running, sequence, key=_SENIORITY)
        self.admission.count_in(sequence)
        self._step.start_slot(sequence)

    def _park(self, sequence: Sequence) -> None:
        self.blocks.swap_out(sequence, self._step.plan)
        self.totals.swapped_blocks += len(sequence.host_blocks)
        self.totals.parked += 1
        self.parked += 1
        self._vacate(sequence)
        insort(self.waiting, sequence, key=_SENIORITY)

    def _vacate(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self._free_slots.append(sequence.slot)
        sequence.slot = None
        _discard(self.running, sequence)
        self.admission.count_out(sequence)
        self.blocks.release_device(sequence)

    def _release(self, sequence: Sequence, finish: Finish) -> None:
        """The one way out, whatever the reason and wherever the sequence is."""
        assert sequence.finish is None
        if sequence.slot is not None:
            self._vacate(sequence)
        elif sequence.most_computed:
            self.parked -= 1
        else:
            self.queued -= 1
        _discard(self.waiting, sequence)
        self.blocks.release_host(sequence)
        sequence.finish, sequence.stop_check = finish, None
        sequence.call.unfinished -= 1
        self.totals.prompt_tokens += min(sequence.most_computed, len(sequence.prompt))
        self.totals.cached_tokens += sequence.cached_tokens


def _discard(ordered: list[Sequence], sequence: Sequence) -> None:
    index = bisect_left(ordered, sequence.seniority, key=_SENIORITY)
    if index < len(ordered) and ordered[index] is sequence:
        del ordered[index]
