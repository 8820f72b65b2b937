"""Plans each step within one token budget, which decodes and chunked prefills share.

Decodes get their pages first. Prompts then get the tokens that `prefill_budget` allows, and the
decodes fill the rest. Scheduling is asynchronous: a step is planned while the previous one runs.

Every sequence has a rank: its priority, then how many running sequences of its request come before
it, then its ticket (its place in the order of arrival). The queue is served in that order, and the
batch is preempted in reverse.

A recurrent state is known only at the ends of a step. So if any of a draft is rejected, a sequence
that has a state goes back to where the step began. It then "lags": its next step computes the
accepted tokens again, together with the new one and perhaps another draft.

Why it cannot deadlock, and nobody starves:

- Only running sequences hold pages, and the pool is large enough for the longest sequence on its
  own, in all its cache groups: see `pages_for_sequence`.
- A running sequence that needs pages preempts those that come later in that order. So the first
  runnable sequence is never preempted for pages, and can have the whole pool.
- A sequence that is paused, or stalled on a grammar mask, gives its slot and pages to the others.
- At equal priority, only finitely many tickets are older than a waiting request's. So it reaches
  the head of the queue, where those that overtake it can delay it for a bounded number of steps.
- If priorities keep the oldest request waiting, it is promoted above them all. The promoted
  sequence is preempted only if its request is paused or its own grammar mask is slow.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator

from plimsoll_proto import NO_TOKEN
from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.engine.scheduling.admission import Admission
from plimsoll_router.engine.scheduling.batch import Batch
from plimsoll_router.engine.scheduling.cache.coordinator import CacheCoordinator
from plimsoll_router.engine.scheduling.drafts import Drafter, draft_allowance
from plimsoll_router.engine.scheduling.prefill import PrefillPlanner, prefill_budget
from plimsoll_router.engine.scheduling.queue import Queue
from plimsoll_router.engine.scheduling.sequence import Request, Sequence
from plimsoll_router.engine.scheduling.step import Step
from plimsoll_router.messages import AddRequest, FinishReason, SchedulerStats, StepOutput

STEPS_IN_FLIGHT = 2


class Scheduler:
    def __init__(
        self,
        capacity: pb.Capacity,
        step_tokens: int,
        batch_size: int,
        caches_prefixes: bool = True,
        draft_tokens: int = 0,
    ) -> None:
        assert batch_size <= step_tokens, "a full batch must be able to decode in one step"
        self.cache = CacheCoordinator(capacity, step_tokens, caches_prefixes)
        self.queue = Queue()
        self.batch = Batch(self.cache, self.queue, batch_size)
        self.admission = Admission(self.batch)
        self.running = self.batch.running
        self.in_flight: deque[Step] = deque()
        self.prefills = PrefillPlanner(self.batch, self.admission)
        self._requests: dict[int, Request] = {}
        self._max_total_tokens = capacity.max_total_tokens
        self._step_tokens = step_tokens
        self._draft_tokens = draft_tokens
        self._may_lag = draft_tokens > 0 and not self.cache.can_rewind

    def add(self, message: AddRequest) -> None:
        assert all(0 < len(p) <= self._max_total_tokens - new for p, new, *_ in message.prompts)
        request = self._requests[message.id] = Request(message, self.batch.step.plan.number)
        self.batch.counts.queued += request.uncreated
        self.queue.add_next(request)

    def abort(self, request_id: int) -> None:
        if request := self._requests.get(request_id):
            self.batch.counts.queued -= request.uncreated
            for sequence in list(request.sequences.values()):
                self._release(sequence, FinishReason.CANCELLED)

    def stop(self, request_id: int, sequence_id: int) -> None:
        """End a sequence whose text has reached a stop string, or whose grammar has failed."""
        request = self._requests.get(request_id)
        if request and (sequence := request.sequences.get(sequence_id)) and sequence.ever_computed:
            self._release(sequence, FinishReason.STOP_STRING)

    def pause(self, request_id: int) -> None:
        """Preempt a request's sequences, and keep them out of the queue until `resume`."""
        if request := self._requests.get(request_id):
            request.is_paused = True
            for sequence in request.sequences.values():
                if sequence.slot is not None:
                    self.batch.preempt(sequence)
                self.batch.demote(sequence)
            self.queue.reorder(request)

    def resume(self, request_id: int) -> None:
        if request := self._requests.get(request_id):
            request.is_paused = False
            self.queue.reorder(request)

    def discard_pending(self, sequence: Sequence) -> None:
        """Preempt a sequence whose grammar mask came too late for a step that is in flight.

        The tokens that such steps sample for it are dropped. It samples those positions again
        later.
        """
        if sequence.finish is not None:
            return
        for step in self.in_flight:
            step.discarded.add(sequence)
        if sequence.slot is not None:
            self.batch.preempt(sequence)
        self.cache.swap.rewind(sequence, sequence.confirmed - 1)

    def stats(self) -> SchedulerStats:
        return SchedulerStats(
            running=len(self.running),
            used_pages=self.cache.pool.held,
            swapped_pages=self.cache.swap.held,
            **vars(self.batch.counts),
        )

    def plan(self) -> Step | None:
        """Plan the next step. Return None if two are in flight, or there is nothing to compute."""
        if len(self.in_flight) == STEPS_IN_FLIGHT:
            return None
        batch, step, counts = self.batch, self.batch.step, self.batch.counts
        preemptions = counts.preemptions
        decodes = self._prepare_decodes()
        if batch.prefilling or self.queue:
            is_idle = not (decodes or self.in_flight or batch.runnable_prefills())
            self.admission.begin_step(is_idle)
            decoding = len(self.running) - len(batch.prefilling)
            if self._may_lag:
                decoding += sum(each.lag for each in decodes)
            prompts = len(batch.prefilling) + counts.queued + counts.preempted
            self.prefills.plan(prefill_budget(self._step_tokens, decoding, prompts))
        if has_preempted := counts.preemptions != preemptions:
            # Drop the decodes that were preempted. A pinned one has been admitted again since, and
            # is already in this step as a prefill.
            decodes = [e for e in decodes if e.slot is not None and e not in step.pinned]
        if len(decodes) > (room := self._step_tokens - len(step.token_ids)):
            # Not all decodes fit beside the prompts. The requests with the most running sequences
            # have some of theirs skip this step.
            siblings = {each: rank.siblings_ahead for rank, each in batch.ranking()}
            decodes = sorted(decodes, key=siblings.__getitem__)[:room]
        if not has_preempted and (allowance := self._draft_allowance()):
            decodes = [each for each in decodes if not self._speculate(each, allowance)]
        if self._may_lag:
            decodes = self._recompute_lagging(decodes)
        step.decode(decodes)
        if not step.token_ids:
            step.pinned.clear()
            is_waiting = any(each.is_waiting_for_mask for each in self.running)
            assert self.in_flight or is_waiting or not (self.running or self.queue), "deadlock"
            assert self.running or self.cache.pool.held == 0, "pages have leaked"
            return None
        batch.age()
        batch.end_step()
        step.seal()
        self.in_flight.append(step)
        batch.step = Step(step.plan.number + 1)
        return step

    def complete(self, result: pb.StepResult) -> StepOutput:
        """Apply the result of the oldest step in flight, and return the front end's output."""
        step = self.in_flight.popleft()
        assert result.number == step.plan.number
        assert len(result.token_ids) == len(step.sampled) + sum(step.plan.drafts)
        output = step.begin_output(result)
        self.admission.headroom.count_tokens(len(step.sampled))
        for sequence in step.sampled:
            sequence.pending -= 1
        if step.drafts or step.discarded:
            self._verify(step, iter(result.token_ids), output)
        else:
            self._accept(zip(step.sampled, result.token_ids[:], strict=True), output)
        for sequence in step.discarded:
            if sequence.finish is None and sequence.slot is None:
                self.queue.refresh(sequence)  # it now needs the mask of an earlier position
        if result.scores.logprobs:
            step.add_logprobs(result.scores, output)
        return output

    def audit(self) -> None:
        """Assert that the block pool and the block tables agree. The tests call this."""
        self.cache.audit(self.running)

    def _prepare_decodes(self) -> list[Sequence]:
        """Return the sequences that can decode in this step, and allocate their new blocks."""
        # This is the hot path, so it avoids a function call for each sequence.
        decodes = [
            each
            for each in self.running
            if each.computed < each.compute_limit and not each.is_prefilling
        ]
        if self.in_flight and (unverified := self.in_flight[0].drafts):
            decodes = [each for each in decodes if each not in unverified]
        size = self.cache.block_tokens
        for sequence in [each for each in decodes if not each.computed % size]:
            if sequence.slot is not None:
                self.cache.advance(sequence)
                if not self.batch.allocate(sequence, 1):
                    decodes.remove(sequence)
        return decodes

    def _draft_allowance(self) -> int:
        """Return the longest draft that a sequence may have in this step, or 0 for none.

        Drafts use only the tokens and pages that no prompt or waiting request needs.
        """
        batch = self.batch
        if not (self._draft_tokens and self.running) or batch.step.token_ids:
            return 0
        if self.queue and batch.free_slots:
            return 0
        longest = draft_allowance(self._draft_tokens, self._step_tokens, len(self.running))
        if not longest:
            return 0
        steps = longest + STEPS_IN_FLIGHT
        cache = self.cache
        blocks = sum(cache.blocks_to_decode(each, steps) for each in self.running)
        pages = blocks * cache.pages_per_token_block + len(self.running) * cache.pages_per_draft
        return longest if pages <= cache.pool.available else 0

    def _speculate(self, sequence: Sequence, allowance: int) -> bool:
        """Add the sequence to the step with a draft, or make it skip the step to draft later.

        Return False if it has no draft, and should decode as usual.
        """
        longest = min(allowance, sequence.max_samples - sequence.produced - 1)
        known = sequence.tokens_to_compute
        if self._may_lag:
            longest = min(longest, self._longest_span(sequence, allowance) - known)
        # A grammar's mask is known for one position only.
        if longest < 1 or not sequence.output or sequence.is_masked:
            return False
        sequence.drafter = sequence.drafter or Drafter()
        draft = sequence.drafter.draft(sequence, longest)
        if not draft:
            return False
        # A draft continues from the last sampled token, so that token must have arrived. The
        # sequence also waits for any drafts in flight. That brings all drafting sequences into the
        # same step, so the weights are read once for all of them.
        if not (sequence.pending or (self.in_flight and self.in_flight[0].drafts)):
            has_pages = self.batch.allocate(sequence, known + len(draft))
            assert has_pages, "the draft allowance counts only available pages"
            self.cache.begin_draft(sequence)
            self.batch.step.compute(sequence, known)
            self.batch.step.add_draft(draft)
            self.batch.counts.drafted_tokens += len(draft)
            if self._may_lag:
                sequence.computed -= known
        return True

    def _longest_span(self, sequence: Sequence, allowance: int) -> int:
        """How many tokens a sequence that has a recurrent state may have in a step with a draft."""
        # The state at the end of each block is needed for a snapshot. Stopping there also means
        # that a sequence that lags needs no more pages than one that decodes.
        to_block_end = self.cache.block_tokens - sequence.computed % self.cache.block_tokens
        # Each rejection in a row adds to the lag, which only a step without a draft is sure to end.
        return min(to_block_end, 2 * (1 + allowance), self._step_tokens // len(self.running))

    def _recompute_lagging(self, decodes: list[Sequence]) -> list[Sequence]:
        """Add the sequences that lag to the step, as far as they fit. Return the others."""
        step, others = self.batch.step, []
        spare = self._step_tokens - len(step.token_ids) - len(decodes)
        for sequence in decodes:
            if lag := sequence.lag:
                extra = min(lag, spare)
                spare -= extra
                step.compute(sequence, 1 + extra)
            else:
                others.append(sequence)
        return others

    def _verify(self, step: Step, tokens: Iterator[int], output: StepOutput) -> None:
        """Accept a step's tokens when it has drafts or discarded sequences.

        The token sampled after a drafted token is kept only if the drafted token was right.
        """
        for sequence in step.sampled:
            first = next(tokens)
            rest = [(guess, next(tokens)) for guess in step.drafts.get(sequence, ())]
            if sequence in step.discarded:
                continue
            self._accept([(sequence, first)], output)
            for count, (guess, token) in enumerate(rest, 1):
                if sequence.finish is not None or guess != sequence.output[-1]:
                    break
                self.batch.counts.accepted_tokens += 1
                # A preempted sequence has given up the KV cache of its drafts.
                if sequence.slot is not None and (count == len(rest) or not self._may_lag):
                    sequence.ever_computed = sequence.computed = sequence.confirmed
                self._accept([(sequence, token)], output)
            if rest and sequence.slot is not None:
                self.batch.end_draft(sequence)

    def _accept(self, samples: Iterable[tuple[Sequence, int]], output: StepOutput) -> None:
        """Append sampled tokens to their sequences, and release the sequences that finish.

        It takes many tokens at once, because a function call for each would double the cost.
        """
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
            output.finished[sequence.id] = finish
            self._release(sequence, finish)

    def _release(self, sequence: Sequence, finish: FinishReason) -> None:
        self.admission.on_release(sequence)
        self.batch.release(sequence, finish)
        if not sequence.request.sequences:
            del self._requests[sequence.request_id]
