"""First come, first served, on one token budget a step.

It cannot deadlock: a sequence that is not running holds no block, the youngest is always the one
to give way, and no sequence may be longer than the pool. So the oldest can always go on.
"""

from __future__ import annotations

from array import array
from bisect import insort
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import count

from plimsoll_proto import MAX_TABLE_WRITES, NO_TOKEN
from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.engine.scheduling.admission import STEPS_IN_FLIGHT, Admission, prompt_budget
from plimsoll_router.engine.scheduling.blocks import Blocks
from plimsoll_router.engine.scheduling.drafts import Drafter, draft_allowance
from plimsoll_router.engine.scheduling.queue import SENIORITY, Queue, discard_from
from plimsoll_router.engine.scheduling.sequence import Call, FinishReason, Sequence, Work
from plimsoll_router.engine.scheduling.step import Step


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
        self.running: list[Sequence] = []  # in order of seniority
        self.waiting = Queue()
        self.queued = 0  # sequences that have never run, made yet or not
        self.parked = 0  # sequences that have run and will again
        self._max_total_tokens = capacity.max_total_tokens
        self._step_tokens = step_tokens
        self._free_slots = list(reversed(range(batch_size)))
        self._draft_tokens = draft_tokens
        self._drafters: dict[int, Drafter] = {}  # by slot
        self._arrivals = count()
        self.in_flight: deque[Step] = deque()
        # Open between plans too: pausing a call adds its swaps here.
        self._step = Step(0)

    def add(self, work: Work) -> Call:
        assert all(0 < len(p) <= self._max_total_tokens - new for p, new in work.prompts)
        call = Call(work, next(self._arrivals))
        self.queued += work.sequence_count
        self.waiting.arrive(call)
        return call

    def pause(self, call: Call) -> None:
        """Set a call aside, blocks and all, because its reader has stalled."""
        if not call.is_paused:
            call.is_paused = True
            for sequence in call.sequences:
                if sequence.slot is not None:
                    self._park(sequence)
                self.waiting.discard(sequence)

    def resume(self, call: Call) -> None:
        if call.is_paused:
            call.is_paused = False
            for sequence in call.sequences:
                if sequence.finish is None:
                    self.waiting.put_back(sequence)

    def end(self, call: Call, finish: FinishReason) -> list[Sequence]:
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
        unverified = self.in_flight[0].drafts if self.in_flight else {}
        self._admit(self._advance_running(unverified), unverified)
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
        assert len(result.token_ids) == len(step.sampled) + sum(step.plan.drafts)
        # The others ended while this step was in flight.
        news = [sequence for sequence in step.sampled if sequence.finish is None]
        for sequence in step.sampled:
            sequence.pending -= 1
        if step.drafts:
            self._verify(step, iter(result.token_ids))
        else:
            self._accept(zip(step.sampled, result.token_ids[:], strict=True))
        step.log_scores(result)
        return news

    def audit(self) -> None:
        self.blocks.ledger.audit([sequence.blocks for sequence in self.running])

    def _advance_running(self, unverified: Collection[Sequence]) -> int:
        """Decodes come first. Return what is left of the prompts' part of the budget."""
        prompts = len([each for each in self.running if not each.pending and each.gap > 1])
        wanting = prompts + self.queued + self.parked
        spare = prompt_budget(self._step_tokens, len(self.running) - prompts, wanting)
        allowance = 0 if prompts else self._draft_allowance()
        decoding, block_tokens = [], self.blocks.block_tokens
        # Parking shortens the list from its end, which this loop has not reached.
        for sequence in self.running:
            if sequence in unverified:
                continue
            if allowance and (draft := self._draft(sequence, allowance)):
                # It has to know its last token. And drafts that share a step read the weights once.
                if not (sequence.pending or unverified):
                    self._advance_with_draft(sequence, draft)
            elif sequence.pending:
                # Nearly every token comes this way, so it looks at blocks only at the end of one.
                if sequence.computed < sequence.most_tokens and (
                    sequence.computed % block_tokens or self._begin_block(sequence)
                ):
                    decoding.append(sequence)
            elif sequence.gap == 1:
                self._advance(sequence, 1)
            else:
                self.blocks.reuse(sequence, self.blocks.match(sequence), self._step.plan)
                if length := min(sequence.gap, spare):
                    spare -= length
                    self._advance(sequence, length)
        self._step.decode(decoding)
        return spare

    def _admit(self, spare: int, unverified: Collection[Sequence]) -> None:
        writes = self._step.plan.table_writes
        while spare and self.waiting and self._free_slots and len(writes) < 3 * MAX_TABLE_WRITES:
            sequence = self.waiting.head
            # One that was parked with a step in flight waits for that token. And a projection
            # waits for drafts, since it cannot know how far they will get.
            if sequence.pending or (unverified and not self.admission.surely_fits(sequence)):
                return
            matched = self.blocks.match(sequence)
            if not self.admission.fits(sequence, matched, self.running, spare):
                return
            self._start(sequence)
            self.blocks.reuse(sequence, matched, self._step.plan)
            self.blocks.swap_in(sequence, self._step.plan)
            length = min(sequence.gap, spare)
            spare -= length
            self._advance(sequence, length)

    def _begin_block(self, sequence: Sequence) -> bool:
        self.blocks.publish(sequence)
        return self._make_room(sequence, 1)

    def _advance(self, sequence: Sequence, length: int) -> None:
        start, stop = sequence.computed, sequence.computed + length
        if not self._make_room(sequence, length):
            return
        self._step.compute(sequence, length)
        self.blocks.publish(sequence)
        if start < sequence.most_computed:
            self.totals.recomputed_tokens += min(stop, sequence.most_computed) - start
        sequence.most_computed = max(sequence.most_computed, stop)

    def _make_room(self, sequence: Sequence, length: int) -> bool:
        """For so many more tokens. False if the sequence had to give way itself."""
        missing = self.blocks.needed_for(sequence.computed + length) - len(sequence.blocks)
        while self.blocks.ledger.available < missing:
            self._park(self.running[-1])
            if sequence.slot is None:
                return False
        self.blocks.grow(sequence, missing, self._step.plan)
        return True

    def _draft_allowance(self) -> int:
        """Drafts take only what nobody else wants, of the step and of the pool."""
        if not (self._draft_tokens and self.running) or (self.waiting and self._free_slots):
            return 0
        longest = draft_allowance(self._draft_tokens, self._step_tokens, len(self.running))
        return longest if longest and self.admission.allows_drafts(self.running, longest) else 0

    def _draft(self, sequence: Sequence, allowance: int) -> array[int] | None:
        longest = min(allowance, sequence.samples_allowed - sequence.produced - 1)
        # A grammar's mask is known for one position only.
        if longest < 1 or not sequence.output or sequence.is_masked:
            return None
        assert sequence.slot is not None
        return self._drafters[sequence.slot].draft(sequence, longest)

    def _advance_with_draft(self, sequence: Sequence, draft: array[int]) -> None:
        self._advance(sequence, 1)
        self._make_room(sequence, len(draft))  # which parks nobody: admission has seen to that
        self._step.add_draft(draft)
        self.totals.drafted_tokens += len(draft)

    def _verify(self, step: Step, tokens: Iterator[int]) -> None:
        """A token sampled after a drafted one stands if that guess does."""
        for sequence in step.sampled:
            self._accept([(sequence, next(tokens))])
            if sequence not in step.drafts:
                continue
            for guess, token in [(guess, next(tokens)) for guess in step.drafts[sequence]]:
                if sequence.finish is not None or guess != sequence.output[-1]:
                    break
                self.totals.accepted_tokens += 1
                if sequence.slot is not None:  # or it was parked, with what was known then
                    sequence.most_computed = sequence.computed = sequence.confirmed
                self._accept([(sequence, token)])
            self.blocks.trim(sequence)

    def _accept(self, samples: Iterable[tuple[Sequence, int]]) -> None:
        """Many at once: a call for each token would cost more than the work."""
        generated = 0
        for sequence, token in samples:
            if sequence.finish is not None:
                continue
            if token == NO_TOKEN or not sequence.max_new_tokens:
                self._release(
                    sequence, FinishReason.ERROR if token == NO_TOKEN else FinishReason.LENGTH
                )
                continue
            sequence.output.append(token)
            generated += 1
            if token in sequence.end_tokens:
                finish = FinishReason.END_TOKEN
            elif sequence.stop_check is not None and sequence.stop_check(token):
                finish = FinishReason.STOP_STRING
            elif len(sequence.output) == sequence.max_new_tokens:
                finish = FinishReason.LENGTH
            else:
                continue
            self.admission.lengths.record(sequence)
            self._release(sequence, finish)
        self.totals.generated_tokens += generated

    def _start(self, sequence: Sequence) -> None:
        if sequence.most_computed:
            self.parked -= 1
        else:
            self.queued -= 1
        self.waiting.take(sequence)
        sequence.slot = self._free_slots.pop()
        self._drafters[sequence.slot] = Drafter()
        insort(self.running, sequence, key=SENIORITY)
        self.admission.count_in(sequence)
        self._step.start_slot(sequence)

    def _park(self, sequence: Sequence) -> None:
        self.blocks.swap_out(sequence, self._step.plan)
        self.totals.swapped_blocks += len(sequence.host_blocks)
        self.totals.parked += 1
        self.parked += 1
        self._vacate(sequence)
        self.waiting.put_back(sequence)

    def _vacate(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self._free_slots.append(sequence.slot)
        sequence.slot = None
        discard_from(self.running, sequence)
        self.admission.count_out(sequence)
        self.blocks.release_device(sequence)

    def _release(self, sequence: Sequence, finish: FinishReason) -> None:
        """The one way out, whatever the reason and wherever the sequence is."""
        assert sequence.finish is None
        if sequence.slot is not None:
            self._vacate(sequence)
        elif sequence.most_computed:
            self.parked -= 1
        else:
            self.queued -= 1
        self.waiting.discard(sequence)
        self.blocks.release_host(sequence)
        sequence.finish, sequence.stop_check = finish, None
        sequence.call.unfinished -= 1
        self.totals.prompt_tokens += min(sequence.most_computed, len(sequence.prompt))
        self.totals.cached_tokens += sequence.cached_tokens
