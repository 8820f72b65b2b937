"""The running sequences, and the moves that start, prefill, preempt and finish a sequence."""

import math
from bisect import bisect_right, insort
from collections import Counter
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from plimsoll_router.engine.scheduling.cache.coordinator import CacheCoordinator, CacheHit
from plimsoll_router.engine.scheduling.encoder import EncoderScheduler
from plimsoll_router.engine.scheduling.flow import Flow, rotate
from plimsoll_router.engine.scheduling.queue import Queue
from plimsoll_router.engine.scheduling.sequence import FlowRank, Rank, Sequence
from plimsoll_router.engine.scheduling.step import Step
from plimsoll_router.messages import FinishReason

# The oldest waiting sequence is promoted once later, more urgent ones have run for this many steps.
AGING_STEPS = 512
# Each step looks for such a sequence among this many callers.
_AGED_CALLERS = 4
# How many running prompts, and how many waiting ones, a chunk is compared with for a branch point.
_COMPARED_PROMPTS = 8

_TICKET = attrgetter("ticket")


@dataclass
class Counts:
    """The fields of `SchedulerStats` that are counted as things happen."""

    queued: int = 0
    preempted: int = 0
    recomputed_tokens: int = 0
    preemptions: int = 0
    swapped_out_pages: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    draft_prefill_tokens: int = 0


class Ranked(NamedTuple):
    flow_rank: FlowRank
    rank: Rank
    sequence: Sequence


class Batch:
    def __init__(
        self, cache: CacheCoordinator, encoder: EncoderScheduler, queue: Queue, size: int
    ) -> None:
        self.cache, self.encoder, self.queue, self.counts = cache, encoder, queue, Counts()
        # Both lists are sorted by ticket. A sequence is prefilling from its admission until it
        # first samples, which includes recomputing after a preemption.
        self.running: list[Sequence] = []
        self.prefilling: list[Sequence] = []
        self.free_slots = list(reversed(range(size)))
        # The step being planned. It exists between plans too, because pausing a request can add
        # swap-outs to it at any time.
        self.step = Step(0)
        self.max_pages = 0  # if all running sequences reached their token limits together
        # Goes up whenever a sequence starts, prefills, stops running or frees a step's extra pages.
        self.version = 0
        # By id: whether a request has a running sequence, where that has changed.
        self.running_changes: dict[int, bool] = {}
        self._ranking: list[Ranked] | None = None
        # For each flow that is running, and among them all: the lowest rank, without its last part.
        self._lowest: dict[Flow, tuple[float, int]] | None = None
        self._lowest_flow = False, 0

    def ranking(self) -> list[Ranked]:
        """The running sequences, from the first to be preempted to the last."""
        if self._ranking is None:
            siblings: Counter[int] = Counter()
            ranks = []
            for each in self.running:
                ranks.append((Rank(each.priority, siblings[each.request_id], each.ticket), each))
                siblings[each.request_id] += 1
            ahead: Counter[Flow] = Counter()
            self._ranking = []
            for rank, each in sorted(ranks):
                self._ranking.append(Ranked(each.flow_rank(ahead[each.flow]), rank, each))
                ahead[each.flow] += 1
            self._ranking.sort(reverse=True)
        return self._ranking

    def has_any_below(self, waiting: Sequence) -> bool:
        """Whether this sequence may outrank a running one, leaving tickets and turns aside.

        It is a quick check that avoids sorting the batch for `ranking`.
        """
        if self._lowest is None:
            lowest = self._lowest = {}
            for each in self.running:
                pair = each.priority, each.request.running - 1
                if each.flow not in lowest or pair > lowest[each.flow]:
                    lowest[each.flow] = pair
            pairs = [(flow.is_low_priority, flow.running - 1) for flow in lowest]
            self._lowest_flow = max(pairs, default=(False, 0))
        flow, own = waiting.flow, (waiting.priority, waiting.request.running)
        return self._lowest.get(flow, own) > own or self._lowest_flow > (
            flow.is_low_priority,
            flow.running,
        )

    def runnable_prefills(self, flow: Flow | None = None) -> list[Sequence]:
        """The prefilling sequences that are not waiting for a grammar mask, oldest first."""
        return [
            each for each in self.prefilling if flow in (None, each.flow) and each.tokens_to_compute
        ]

    def start(self, sequence: Sequence, hit: CacheHit) -> None:
        self._count_running(sequence, 1)
        if sequence.ever_computed:
            self.counts.preempted -= 1
        else:
            self.counts.queued -= 1
        self.queue.take(sequence)
        sequence.slot, sequence.is_prefilling = self.free_slots.pop(), True
        sequence.overtaken_at = None
        self.max_pages += self.cache.peak_pages(sequence.max_computed)
        insort(self.running, sequence, key=_TICKET)
        insort(self.prefilling, sequence, key=_TICKET)
        self._changed()
        self.step.start_slot(sequence)
        self.cache.start(sequence, hit, self.step)

    def prefill(self, sequence: Sequence, budget: int) -> int:
        """Add the sequence's next chunk to the step, if it can get pages. Return its length."""
        step = self.step
        is_new, is_plan_full = sequence in step.admitted, step.has_max_table_writes()
        # A plan that is at its limit of block table writes takes no more chunks, unless it has no
        # tokens yet. An empty step is never sent, so it would stay full and block all progress.
        if is_plan_full and step.token_ids and not is_new:
            return 0
        step.pinned[sequence] = None
        self.version += 1
        if not (is_new or is_plan_full):
            self.cache.catch_up(sequence, step)
        start, length = sequence.computed, min(sequence.tokens_to_compute, budget)
        if self.cache.branch_points:
            others = [each for each in self.prefilling if each.flow is sequence.flow]
            others[_COMPARED_PROMPTS:] = sequence.flow.front(_COMPARED_PROMPTS)
            self.cache.branch_points.add_for(sequence, length, others)
        length = self.cache.chunk_length(sequence, length)
        if sequence.tiles:
            length = self.encoder.chunk_length(sequence, length)
        if not (length and self.allocate(sequence, length)):
            return 0
        if sequence.tiles:
            self.encoder.add_chunk(sequence, length, step)
        self.counts.recomputed_tokens += max(0, min(length, sequence.ever_computed - start))
        step.prefill(sequence, length)
        self.cache.publish(sequence)
        if sequence.pending:
            sequence.is_prefilling = False
            self.prefilling.remove(sequence)
        return length

    def allocate(self, sequence: Sequence, tokens: int) -> bool:
        """Allocate the pages for `tokens` more tokens. If that fails, return False.

        If the pool is short, it preempts the sequences that this one outranks, and then those that
        wait for a grammar mask. A sequence that gets no pages skips the step.
        """
        missing = self.cache.pages_to_add(sequence, sequence.computed + tokens)
        if missing > self.cache.pool.available:
            ranked = [each.sequence for each in self.ranking()]
            stalled = [each for each in ranked if each.is_waiting_for_mask]
            for victim in ranked[: ranked.index(sequence)] + stalled:
                if victim.slot is not None and victim not in self.step.pinned:
                    self.preempt(victim)
                    if missing <= self.cache.pool.available:
                        break
            else:
                return False
        self.cache.grow(sequence, sequence.computed + tokens, self.step)
        return True

    def end_step(self) -> None:
        """Free the pages that only the planned step needs. A waiting sequence may then fit."""
        available = self.cache.pool.available
        self.cache.end_step(self.step)
        self.version += self.cache.pool.available > available

    def end_draft(self, sequence: Sequence) -> None:
        self.cache.end_draft(sequence)
        self.cache.advance(sequence)
        self.version += 1

    def preempt(self, sequence: Sequence) -> None:
        self.counts.swapped_out_pages += self.cache.swap_out(sequence, self.step)
        self.counts.preemptions += 1
        self.counts.preempted += 1
        self._vacate(sequence)
        self.queue.add(sequence)
        # Any other keeps its promotion. If it did not, each caller's promoted sequence could
        # preempt an urgent one and be preempted by another caller's, in a cycle with no output.
        if sequence.is_waiting_for_mask:
            self.demote(sequence)

    def release(self, sequence: Sequence, finish: FinishReason) -> None:
        """Finish a sequence, whether it is running or waiting. Every sequence ends here."""
        assert sequence.finish is None
        if sequence.slot is not None:
            self._vacate(sequence)
        elif sequence.ever_computed:
            self.counts.preempted -= 1
        else:
            self.counts.queued -= 1
        self.queue.remove(sequence)
        self.cache.swap.release(sequence)
        if sequence is sequence.request.caller.promoted:
            sequence.request.caller.promoted = None
        sequence.finish = finish
        del sequence.request.sequences[sequence.id]

    def age(self) -> None:
        """Once a step: promote a caller's oldest sequence if it has starved for `AGING_STEPS`.

        It becomes the most urgent in its caller's ordinary flow, so it takes nothing from other
        callers' shares. Raising its priority gradually would never end, since priorities may be
        2**64 apart. A caller has one promoted sequence at a time, so a backlog of old requests
        cannot crowd out its urgent ones.
        """
        callers, now = self.queue.callers, self.step.plan.number + 1
        for caller in map(callers.__getitem__, rotate(callers, _AGED_CALLERS)):
            steps, caller.aged_at = now - caller.aged_at, now
            if caller.promoted is not None or not caller.by_age:
                continue
            ticket, oldest = caller.by_age[0]
            flow, priority = oldest.flow, oldest.priority
            oldest.age += steps * any(
                each.priority < priority
                if each.flow is flow
                else each.flow.is_low_priority < flow.is_low_priority
                for each in self.running[bisect_right(self.running, ticket, key=_TICKET) :]
            )
            if oldest.age >= AGING_STEPS:
                caller.promoted = oldest
                self.queue.move(oldest, caller.flows[False], -math.inf)

    def demote(self, sequence: Sequence) -> None:
        """Take the top priority back from a promoted sequence that is paused or stalled."""
        request = sequence.request
        if sequence is request.caller.promoted:
            request.caller.promoted, sequence.age = None, 0
            self.queue.move(sequence, request.flow, request.priority)

    def _changed(self) -> None:
        self.version += 1
        self._ranking = self._lowest = None

    def _count_running(self, sequence: Sequence, change: int) -> None:
        request = sequence.request
        was_running = request.running > 0
        request.running += change
        sequence.flow.running += change
        if was_running != (request.running > 0):
            self.running_changes[request.id] = not was_running

    def _vacate(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self.step.table_writes.pop(sequence.slot, None)
        self.free_slots.append(sequence.slot)
        sequence.slot = sequence.drafter = None
        self._count_running(sequence, -1)
        self.running.remove(sequence)
        self.max_pages -= self.cache.peak_pages(sequence.max_computed)
        if sequence.is_prefilling:
            self.prefilling.remove(sequence)
        self._changed()
        self.encoder.on_stop(sequence)
        self.cache.release(sequence)
