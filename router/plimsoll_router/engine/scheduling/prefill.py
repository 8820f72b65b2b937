"""Divides a step's tokens among the prompts: those in the batch, and those that can join it.

Prompts are prefilled one after another, which gives the lowest mean time to first token when they
are of similar length. But up to half of each step goes to prompts that are much shorter, or more
urgent, than those ahead of them.
"""

from heapq import heappop, heappush

from plimsoll_proto.sizes import ceil_div
from plimsoll_router.engine.scheduling.admission import Admission
from plimsoll_router.engine.scheduling.batch import Batch
from plimsoll_router.engine.scheduling.sequence import Request, Sequence, Ticket

# How many waiting requests, besides the head, each step considers.
_LOOK_AHEAD = 8


def prefill_budget(step_tokens: int, decoding: int, prompts: int) -> int:
    """How many of a step's tokens go to prefill.

    `decoding` counts the sequences that have finished their prefill, and `prompts` those that have
    not, whether they are running or waiting.

    A full step clears a backlog soonest, but gives the highest inter-token latency. So with more
    than two decoding sequences for each prompt, prompts get less, down to half a step. If decodes
    alone would fill the step, prompts still get a quarter, and some decodes skip the step.
    """
    share = max(2 * step_tokens * prompts // max(1, decoding), ceil_div(step_tokens, 2))
    return min(share, max(step_tokens - decoding, ceil_div(step_tokens, 4)))


class PrefillPlanner:
    def __init__(self, batch: Batch, admission: Admission) -> None:
        self._batch, self._queue, self._admission = batch, batch.queue, admission
        self._may_pass = True

    def plan(self, budget: int) -> None:
        """Add up to `budget` prompt tokens to the step, admitting sequences as they are reached."""
        others = self._queue.look_ahead(_LOOK_AHEAD)
        passed = self._let_short_prompts_pass(budget, others) if self._may_pass else 0
        self._prefill_in_order(budget - passed, others)
        # A short prompt with a long cached prefix takes few tokens, but many block table writes. A
        # stream of them could fill every plan, so the step after a full one lets none pass.
        self._may_pass = not (passed and self._batch.step.is_full())

    def _prefill_in_order(self, budget: int, others: list[Request]) -> None:
        batch, queue = self._batch, self._queue
        for sequence in batch.runnable_prefills():
            if budget and sequence.slot is not None and sequence not in batch.step.pinned:
                budget -= batch.prefill(sequence, budget)
        while budget and queue:
            head = queue.head
            if not self._admission.admit(head):
                if not head.pending:
                    self._backfill(budget, others)
                return
            budget -= batch.prefill(head, budget)

    def _let_short_prompts_pass(self, budget: int, others: list[Request]) -> int:
        """If the prompts in front would fill the step, give up to half of it to shorter ones.

        Return the number of tokens that they took.
        """
        batch, queue = self._batch, self._queue
        remaining = {each: each.tokens_to_compute for each in batch.runnable_prefills()}
        if queue and self._admission.might_admit(queue.head):
            remaining[queue.head] = self._tokens_left(queue.head)
        if sum(remaining.values()) <= budget:
            return 0
        leader = next(iter(remaining))
        # The leader is the prompt that would be prefilled next. Another may pass it if it is more
        # urgent, or equally urgent and at most half as long as the longest prompt in front.
        threshold = leader.priority, max(remaining.values()) // 2
        heap: list[tuple[float, int, int, Ticket, Sequence]] = []

        def consider(sequence: Sequence) -> None:
            tokens = self._tokens_left(sequence)
            if sequence is not leader and (sequence.priority, tokens) <= threshold:
                siblings = sequence.request.running - (sequence.slot is not None)
                heappush(heap, (sequence.priority, siblings, tokens, sequence.ticket, sequence))

        for sequence in remaining:
            consider(sequence)
        for first in filter(None, map(queue.first_of, others)):
            if (
                first not in remaining
                and self._is_peer(first)
                and self._admission.might_admit(first)
            ):
                consider(first)
        left = share = budget // 2
        while heap and left:
            sequence = heappop(heap)[-1]
            if sequence.slot is None and self._admit_if_first(sequence):
                left -= batch.prefill(sequence, left)
                if queue and queue.head.request is sequence.request:
                    consider(queue.head)
            elif sequence.slot is not None and sequence not in batch.step.pinned:
                left -= batch.prefill(sequence, left)
        return share - left

    def _admit_if_first(self, sequence: Sequence) -> bool:
        is_first = sequence is self._queue.first_of(sequence.request)
        return is_first and self._admission.admit(sequence)

    def _backfill(self, budget: int, others: list[Request]) -> None:
        """The head does not fit, so start others that do."""
        for request in others:
            while budget and (sequence := self._queue.first_of(request)):
                if sequence is self._queue.head or not self._admission.admit(sequence):
                    break
                budget -= self._batch.prefill(sequence, budget)

    def _is_peer(self, sequence: Sequence) -> bool:
        """Whether only its ticket puts it behind the head."""
        return sequence.waiting_rank.is_peer_of(self._queue.head.waiting_rank)

    def _tokens_left(self, sequence: Sequence) -> int:
        """How many tokens its prefill has to compute, after any prefix cache hit."""
        if sequence.slot is not None:
            return sequence.tokens_to_compute
        return sequence.confirmed - self._batch.cache.look_up(sequence).tokens
