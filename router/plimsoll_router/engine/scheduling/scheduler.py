"""Plans each step within one token budget, which decodes and chunked prefills share.

Decodes get their pages first. Prompts then get the tokens that `prefill_budget` allows, and the
decodes fill the rest. Scheduling is asynchronous: a step is planned while the previous one runs.

A caller's requests form a flow. In it, every sequence has a rank: its priority, then how many
running sequences of its request come before it, then its ticket (its place in the order of
arrival). The flows are interleaved: each one's first sequence, then each one's second, and so on,
with low-priority flows last. The queue is served in that order, and the batch is preempted in
reverse.

Why it cannot deadlock, and nobody starves:

- Only running sequences hold pages, and the pool is large enough for the longest sequence on its
  own, in all its cache groups: see `pages_for_sequence`.
- A running sequence that needs pages preempts those that come later in that order. So the first
  runnable sequence is never preempted for pages, and can have the whole pool.
- A sequence that is paused, or stalled on a grammar mask, gives its slot and pages to the others.
- Images hold nothing between steps. With none in flight, a step's first tile always fits.
- At equal priority, only finitely many tickets are older than a waiting request's, so it reaches
  the head of its flow. Only finitely many turns are older than its flow's. Those that overtake it
  can delay it for a bounded number of steps, after which it may preempt them.
- If priorities keep a caller's oldest request waiting, it is promoted to the first place in that
  caller's ordinary flow. It keeps that place until it ends, is paused or stalls.
- Each flow has a first sequence, running or waiting. Of those, the first in that order is never
  preempted to admit another, since only a flow's head may use its turn to preempt. So prefills
  cannot preempt each other in a cycle.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Iterator

from plimsoll_proto import NO_TOKEN
from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.engine.scheduling.admission import Admission
from plimsoll_router.engine.scheduling.batch import Batch
from plimsoll_router.engine.scheduling.cache.coordinator import CacheCoordinator
from plimsoll_router.engine.scheduling.encoder import EncoderScheduler
from plimsoll_router.engine.scheduling.flow import Flow
from plimsoll_router.engine.scheduling.prefill import PrefillPlanner, prefill_budget
from plimsoll_router.engine.scheduling.queue import Queue
from plimsoll_router.engine.scheduling.sequence import Request, Sequence
from plimsoll_router.engine.scheduling.speculation.draft_model import DraftModelProposer
from plimsoll_router.engine.scheduling.speculation.ngrams import NgramProposer
from plimsoll_router.engine.scheduling.speculation.planner import DraftPlanner
from plimsoll_router.engine.scheduling.speculation.proposer import Proposer
from plimsoll_router.engine.scheduling.step import STEPS_IN_FLIGHT, Step
from plimsoll_router.messages import AddRequest, FinishReason, SchedulerStats, StepOutput, Wait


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
        self.encoder = EncoderScheduler(capacity.encoder)
        self.batch = Batch(self.cache, self.encoder, self.queue, batch_size)
        self.admission = Admission(self.batch)
        self.running = self.batch.running
        self.in_flight: deque[Step] = deque()
        self.prefills = PrefillPlanner(self.batch, self.admission)
        self._requests: dict[int, Request] = {}
        self._max_total_tokens = capacity.max_total_tokens
        self._step_tokens = step_tokens
        proposer: Proposer = NgramProposer(draft_tokens, step_tokens)
        if capacity.HasField("draft_cache"):
            mean_output = self.admission.headroom.mean_output
            proposer = DraftModelProposer(
                self.batch, capacity.draft_cache, draft_tokens, step_tokens, mean_output
            )
        self.drafts = DraftPlanner(self.batch, step_tokens, proposer)
        self._may_lag = draft_tokens > 0 and self.drafts.may_lag

    def add(self, message: AddRequest) -> None:
        assert all(0 < len(p) <= self._max_total_tokens - new for p, new, *_ in message.prompts)
        self._requests[message.id] = self.queue.open(message, self.batch.step.plan.number)
        self.batch.counts.queued += message.sequence_count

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
        self.batch.demote(sequence)
        self.cache.swap.rewind(sequence, sequence.confirmed - 1)

    def stats(self) -> SchedulerStats:
        return SchedulerStats(
            running=len(self.running),
            used_pages=self.cache.pool.held,
            swapped_pages=self.cache.swap.held,
            encoded_tokens=self.encoder.encoded_tokens,
            encoder_cache_hit_tokens=self.encoder.hit_tokens,
            **vars(self.batch.counts),
        )

    @property
    def bottleneck(self) -> Wait:
        """What the queue is waiting for."""
        if not self.batch.free_slots:
            return Wait.SLOT
        return Wait.BLOCKS if self.admission.is_short_of_pages else Wait.PREFILL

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
            self.encoder.begin_step(step.plan.number, bool(self.in_flight))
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
            decodes = self._in_fair_order(decodes)[:room]  # not all fit beside the prompts
        if not has_preempted:
            decodes = self.drafts.plan(decodes, self.in_flight[0] if self.in_flight else None)
        if self._may_lag:
            decodes = self.drafts.recompute_lagging(decodes)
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

    def complete(self, result: pb.StepResult, seconds: float = 0) -> StepOutput:
        """Apply the result of the oldest step in flight, and return the front end's output.

        `seconds` is how long the router waited for it, since the later of its plan and the last
        result.
        """
        step = self.in_flight.popleft()
        assert result.number == step.plan.number
        assert len(result.token_ids) == len(step.sampled) + sum(step.plan.drafts)
        self.drafts.proposer.on_result(step, result, seconds)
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
        self.encoder.audit()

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

    def _in_fair_order(self, decodes: list[Sequence]) -> list[Sequence]:
        """One of each flow in turn, and within a flow one of each request in turn."""
        siblings = {each: rank.siblings_ahead for _, rank, each in self.batch.ranking()}
        counts: Counter[Flow] = Counter()
        places = {}
        for each in sorted(decodes, key=siblings.__getitem__):
            places[each] = counts[each.flow] = counts[each.flow] + 1
        return sorted(places, key=places.__getitem__)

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
            accepted = 0
            for guess, token in rest:
                if sequence.finish is not None or guess != sequence.output[-1]:
                    break
                accepted += 1
                # A preempted sequence has given up the KV cache of its drafts.
                if sequence.slot is not None and (accepted == len(rest) or not self._may_lag):
                    sequence.ever_computed = sequence.computed = sequence.confirmed
                self._accept([(sequence, token)], output)
            if rest:
                self.admission.headroom.count_tokens(accepted)
                self.drafts.end_draft(sequence, len(rest), accepted)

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
            self.queue.close(sequence.request)
            self.batch.running_changes.pop(sequence.request_id, None)
