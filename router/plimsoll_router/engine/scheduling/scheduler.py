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
from plimsoll_router.engine.scheduling.cache.full_attention import FullAttentionCache
from plimsoll_router.engine.scheduling.drafts import Drafter, draft_allowance
from plimsoll_router.engine.scheduling.queue import SENIORITY, Queue, discard_from
from plimsoll_router.engine.scheduling.sequence import Request, Sequence
from plimsoll_router.engine.scheduling.step import Step
from plimsoll_router.messages import AddRequest, FinishReason, SchedulerStats, StepOutput


@dataclass
class Totals:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    recomputed_tokens: int = 0
    preemptions: int = 0
    swapped_out_blocks: int = 0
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
        self.cache = FullAttentionCache(capacity, caches_prefixes)
        self.admission = Admission(self.cache, step_tokens)
        self.totals = Totals()
        self.running: list[Sequence] = []  # in order of seniority
        self.waiting = Queue()
        self.queued = 0  # sequences that have never run, made yet or not
        self.preempted = 0  # sequences that have run and will again
        self._max_total_tokens = capacity.max_total_tokens
        self._step_tokens = step_tokens
        self._free_slots = list(reversed(range(batch_size)))
        self._draft_tokens = draft_tokens
        self._drafters: dict[int, Drafter] = {}  # by slot
        self._arrivals = count()
        self._requests: dict[int, Request] = {}
        self.in_flight: deque[Step] = deque()
        # Open between plans too: pausing a call adds its swaps here.
        self._step = Step(0)

    def add(self, message: AddRequest) -> None:
        assert all(0 < len(p) <= self._max_total_tokens - new for p, new, _ in message.prompts)
        request = self._requests[message.id] = Request(message, next(self._arrivals))
        self.queued += request.uncreated
        self.waiting.arrive(request)

    def abort(self, request_id: int) -> None:
        if request := self._requests.get(request_id):
            self.queued -= request.uncreated
            request.uncreated = 0
            for sequence in list(request.sequences.values()):
                self._release(sequence, FinishReason.CANCELLED)

    def stop(self, request_id: int, sequence_id: int) -> None:
        """End a sequence whose text has reached a stop string."""
        request = self._requests.get(request_id)
        if request and (sequence := request.sequences.get(sequence_id)) and sequence.ever_computed:
            self.admission.lengths.record(sequence)
            self._release(sequence, FinishReason.STOP_STRING)

    def pause(self, request_id: int) -> None:
        """Preempt a request's sequences, and keep them out of the queue until `resume`."""
        if (request := self._requests.get(request_id)) and not request.is_paused:
            request.is_paused = True
            for sequence in request.sequences.values():
                if sequence.slot is not None:
                    self._preempt(sequence)
                self.waiting.discard(sequence)

    def resume(self, request_id: int) -> None:
        if (request := self._requests.get(request_id)) and request.is_paused:
            request.is_paused = False
            for sequence in request.sequences.values():
                self.waiting.put_back(sequence)

    def discard_pending(self, sequence: Sequence) -> None:
        """Preempt a sequence and drop its samples in flight. It samples them again later."""
        if sequence.finish is not None:
            return
        for step in self.in_flight:
            step.discarded.add(sequence)
        self.cache.rewind(sequence, sequence.confirmed - 1)
        if sequence.slot is not None:
            self._preempt(sequence)

    def stats(self) -> SchedulerStats:
        return SchedulerStats(
            running=len(self.running),
            queued=self.queued,
            preempted=self.preempted,
            used_blocks=self.cache.pool.held,
            swapped_blocks=self.cache.swapped,
            **vars(self.totals),
        )

    def plan(self) -> Step | None:
        """The next step, if there is work and room for one more in flight."""
        if len(self.in_flight) == STEPS_IN_FLIGHT:
            return None
        unverified = self.in_flight[0].drafts if self.in_flight else {}
        self._admit(self._advance_running(unverified), unverified)
        step = self._step
        if not step.token_ids:
            blocked = self.running or ([self.waiting.head] if self.waiting else [])
            assert self.in_flight or all(each.is_waiting_for_mask for each in blocked), "deadlock"
            assert self.running or self.cache.pool.held == 0, "blocks have leaked"
            return None
        assert len(step.token_ids) <= self._step_tokens
        step.seal()
        self.in_flight.append(step)
        self._step = Step(step.plan.number + 1)
        return step

    def complete(self, result: pb.StepResult) -> StepOutput:
        """Take in the result of the oldest step in flight."""
        step = self.in_flight.popleft()
        assert result.number == step.plan.number
        assert len(result.token_ids) == len(step.sampled) + sum(step.plan.drafts)
        output = step.begin_output(result)
        for sequence in step.sampled:
            sequence.pending -= 1
        if step.drafts or step.discarded:
            self._verify(step, iter(result.token_ids), output)
        else:
            self._accept(zip(step.sampled, result.token_ids[:], strict=True), output)
        if result.scores.logprobs:
            step.add_logprobs(result.scores, output)
        return output

    def audit(self) -> None:
        self.cache.pool.audit([sequence.blocks for sequence in self.running])

    def _advance_running(self, unverified: Collection[Sequence]) -> int:
        """Decodes come first. Return what is left of the prompts' part of the budget."""
        prompts = len([each for each in self.running if not each.pending and each.gap > 1])
        wanting = prompts + self.queued + self.preempted
        spare = prompt_budget(self._step_tokens, len(self.running) - prompts, wanting)
        allowance = 0 if prompts else self._draft_allowance()
        decoding, block_tokens = [], self.cache.block_tokens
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
                if sequence.computed < sequence.compute_limit and (
                    sequence.computed % block_tokens or self._begin_block(sequence)
                ):
                    decoding.append(sequence)
            elif sequence.gap == 1:
                self._advance(sequence, 1)
            elif sequence.gap:
                self.cache.reuse(sequence, self.cache.match(sequence), self._step.plan)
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
            if sequence.is_waiting_for_mask:
                return
            matched = self.cache.match(sequence)
            if not self.admission.fits(sequence, matched, self.running, spare):
                return
            self._start(sequence)
            self.cache.reuse(sequence, matched, self._step.plan)
            self.cache.swap_in(sequence, self._step.plan)
            length = min(sequence.gap, spare)
            spare -= length
            self._advance(sequence, length)

    def _begin_block(self, sequence: Sequence) -> bool:
        self.cache.publish(sequence)
        return self._make_room(sequence, 1)

    def _advance(self, sequence: Sequence, length: int) -> None:
        start, stop = sequence.computed, sequence.computed + length
        if not self._make_room(sequence, length):
            return
        self._step.compute(sequence, length)
        self.cache.publish(sequence)
        if start < sequence.ever_computed:
            self.totals.recomputed_tokens += min(stop, sequence.ever_computed) - start
        sequence.ever_computed = max(sequence.ever_computed, stop)

    def _make_room(self, sequence: Sequence, length: int) -> bool:
        """For so many more tokens. False if the sequence had to give way itself."""
        missing = self.cache.needed_for(sequence.computed + length) - len(sequence.blocks)
        while self.cache.pool.available < missing:
            self._preempt(self.running[-1])
            if sequence.slot is None:
                return False
        self.cache.grow(sequence, missing, self._step.plan)
        return True

    def _draft_allowance(self) -> int:
        """Drafts take only what nobody else wants, of the step and of the pool."""
        if not (self._draft_tokens and self.running) or (self.waiting and self._free_slots):
            return 0
        longest = draft_allowance(self._draft_tokens, self._step_tokens, len(self.running))
        return longest if longest and self.admission.allows_drafts(self.running, longest) else 0

    def _draft(self, sequence: Sequence, allowance: int) -> array[int] | None:
        longest = min(allowance, sequence.max_samples - sequence.produced - 1)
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

    def _verify(self, step: Step, tokens: Iterator[int], output: StepOutput) -> None:
        """A token sampled after a drafted one is kept only if the draft was right."""
        for sequence in step.sampled:
            first = next(tokens)
            rest = [(guess, next(tokens)) for guess in step.drafts.get(sequence, ())]
            if sequence in step.discarded:
                continue
            self._accept([(sequence, first)], output)
            for guess, token in rest:
                if sequence.finish is not None or guess != sequence.output[-1]:
                    break
                self.totals.accepted_tokens += 1
                if sequence.slot is not None:  # if preempted, it kept only what was known then
                    sequence.ever_computed = sequence.computed = sequence.confirmed
                self._accept([(sequence, token)], output)
            if rest:
                self.cache.trim(sequence)

    def _accept(self, samples: Iterable[tuple[Sequence, int]], output: StepOutput) -> None:
        """Takes many at once, because a function call for each token would double the cost."""
        sequence_ids, token_ids = output.sequence_ids, output.token_ids
        for sequence, token in samples:
            if sequence.finish is not None:  # it ended while this step was in flight
                continue
            if token == NO_TOKEN or not sequence.max_new_tokens:
                finish = FinishReason.ERROR if token == NO_TOKEN else FinishReason.LENGTH
            else:
                sequence.output.append(token)
                sequence_ids.append(sequence.id)
                token_ids.append(token)
                if token in sequence.end_tokens:
                    finish = FinishReason.END_TOKEN
                elif len(sequence.output) == sequence.max_new_tokens:
                    finish = FinishReason.LENGTH
                else:
                    continue
                self.admission.lengths.record(sequence)
            output.finished[sequence.id] = finish
            self._release(sequence, finish)

    def _start(self, sequence: Sequence) -> None:
        if sequence.ever_computed:
            self.preempted -= 1
        else:
            self.queued -= 1
        self.waiting.take(sequence)
        sequence.slot = self._free_slots.pop()
        self._drafters[sequence.slot] = Drafter()
        insort(self.running, sequence, key=SENIORITY)
        self.admission.count_in(sequence)
        self._step.start_slot(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        self.cache.swap_out(sequence, self._step.plan)
        self.totals.swapped_out_blocks += len(sequence.host_blocks)
        self.totals.preemptions += 1
        self.preempted += 1
        self._vacate(sequence)
        self.waiting.put_back(sequence)

    def _vacate(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self._free_slots.append(sequence.slot)
        sequence.slot = None
        discard_from(self.running, sequence)
        self.admission.count_out(sequence)
        self.cache.release_device(sequence)

    def _release(self, sequence: Sequence, finish: FinishReason) -> None:
        """The one way out, whatever the reason and wherever the sequence is."""
        assert sequence.finish is None
        if sequence.slot is not None:
            self._vacate(sequence)
        elif sequence.ever_computed:
            self.preempted -= 1
        else:
            self.queued -= 1
        self.waiting.discard(sequence)
        self.cache.release_host(sequence)
        sequence.finish = finish
        request = sequence.request
        del request.sequences[sequence.id]
        if not request.sequences:
            request.newest = None
            del self._requests[request.id]
        self.totals.prompt_tokens += min(sequence.ever_computed, len(sequence.prompt))
        self.totals.cached_tokens += sequence.cached_tokens
