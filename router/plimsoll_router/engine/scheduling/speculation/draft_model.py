"""Drafts from a small model with the same tokenizer, which runs on rank 0 within the same step.

The draft model does not compute prompts along with the target model. That would slow every request,
whether or not it ever drafts. Instead a sequence is prefilled in the draft model once the time that
drafts are expected to save on the rest of its output exceeds the time for that prefill.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable

from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.engine.scheduling.batch import Batch
from plimsoll_router.engine.scheduling.sequence import Sequence
from plimsoll_router.engine.scheduling.speculation.draft_cache import DraftCache, DraftSlot
from plimsoll_router.engine.scheduling.speculation.lengths import (
    Acceptance,
    StepCosts,
    expected_tokens,
)
from plimsoll_router.engine.scheduling.speculation.proposer import Drafts, Proposer
from plimsoll_router.engine.scheduling.step import Step

# The first estimate of the acceptance rate is as if so many tokens had been accepted, of so many.
_FIRST_ACCEPTANCE = 3, 5
# The first prefill is no longer than this, since its cost is not yet known.
_FIRST_PREFILL_TOKENS = 128
# A smaller share of the time than this may be noise in the measurements.
_LEAST_SAVING = 0.04
# A prefill's cost is certain and its saving is a guess, so the saving must be this many times more.
_PREFILL_MARGIN = 2
# The share of time that may be lost on steps that measure a length other than the quickest. Without
# them, a length that once looked slow would never be used again.
_EXPLORATION = 0.01
# Such a step is taken to lose at least this share of its time, so that they stay a small minority.
_LEAST_LOSS = 0.1
# Each prefill multiplies the weight of the earlier ones by this, in the estimate of their cost.
_PREFILL_DECAY = 0.8


class DraftModelProposer(Proposer):
    def __init__(
        self,
        batch: Batch,
        cache: pb.DraftCache,
        draft_tokens: int,
        step_tokens: int,
        mean_output: Callable[[], float],
    ) -> None:
        self._batch, self._step_tokens, self._mean_output = batch, step_tokens, mean_output
        self._cache = DraftCache(cache, batch.running)
        self._draft_tokens = min(draft_tokens, self._cache.longest_draft)
        self._acceptance = Acceptance(*_FIRST_ACCEPTANCE)
        self._costs = defaultdict[int, StepCosts](StepCosts)  # by batch size
        self._prefill_seconds = self._prefill_tokens = 0.0  # of recent prefills
        self._exploration_seconds = 0.0  # what may be lost on the next measurement

    def allowance(self, batch_size: int) -> int:
        if batch_size > self._cache.slots:
            return 0
        return min(self._draft_tokens, self._step_tokens // batch_size - 1)

    def propose(self, limits: dict[Sequence, int], in_flight: Step | None) -> Drafts:
        # Drafts are planned only between steps. All sequences wait for them, since a second step
        # for those without a draft would read the weights again.
        all_wait = dict.fromkeys(limits, array("i"))
        if in_flight and in_flight.drafts:
            return all_wait
        step, allowance = self._batch.step, self.allowance(len(self._batch.running))
        slots = {each: self._cache.slot_of(each, allowance) for each in limits if limits[each]}
        # The last confirmed token begins the draft. So do the few before it that the last step
        # accepted, which saves a forward pass.
        prefills = {
            each: missing - 1 if (missing := each.confirmed - slot.computed) > 1 + allowance else 0
            for each, slot in slots.items()
        }
        length, prefills, is_exploring = self._choose(slots, prefills, len(limits), allowance)
        budget = self._step_tokens
        if not self._prefill_tokens:
            budget = min(budget, _FIRST_PREFILL_TOKENS)
        is_ready = sum(prefills.values()) <= budget
        if length and is_ready and in_flight:
            return all_wait
        if is_exploring:
            cost = self._seconds_to_prefill(budget)
            self._exploration_seconds = 0 if is_ready else self._exploration_seconds - cost
        self._prefill(prefills, slots, budget)
        if not (length and is_ready):
            return {}
        step.draft_length = length
        drafts = {}
        for sequence in prefills:
            slot = slots[sequence]
            slot.compute(sequence, sequence.confirmed - slot.computed, step.plan.draft_starts)
            drafts[sequence] = array("i", [0]) * min(length, limits[sequence])
        return drafts

    def on_result(self, step: Step, result: pb.StepResult, seconds: float) -> None:
        tokens = iter(result.drafted_tokens)
        for draft in step.drafts.values():
            draft[:] = array("i", [next(tokens) for _ in draft])
        if prefilled := len(step.plan.draft_prefills.token_ids):
            self._prefill_tokens = _PREFILL_DECAY * self._prefill_tokens + prefilled
            self._prefill_seconds *= _PREFILL_DECAY
            self._prefill_seconds += result.draft_prefill_seconds
        batch_size = len(step.sampled)
        if step.is_prefill or not 0 < batch_size <= self._cache.slots:
            return
        # A step with drafts is the only one in flight, so it also costs the round trip.
        seconds = max(seconds, result.seconds) if step.drafts else result.seconds
        seconds -= result.draft_prefill_seconds
        self._exploration_seconds += _EXPLORATION * seconds
        # Drafts that were cut short, and tokens that are computed again, would mislead.
        if step.drafts:
            is_typical = max(map(len, step.drafts.values())) == step.draft_length
        else:
            is_typical = len(step.token_ids) == batch_size
        if is_typical and seconds > 0:
            self._costs[batch_size].measure(step.draft_length, seconds)

    def on_verified(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        slot = sequence.drafter
        assert isinstance(slot, DraftSlot)
        slot.acceptance.count(drafted, accepted)
        self._acceptance.count(drafted, accepted)
        self._cache.keep_accepted(slot, drafted, accepted)

    def _choose(
        self,
        slots: dict[Sequence, DraftSlot],
        prefills: dict[Sequence, int],
        batch_size: int,
        allowance: int,
    ) -> tuple[int, dict[Sequence, int], bool]:
        """The draft length, the prefills of the sequences that draft, and whether it explores."""
        if not (slots and (costs := self._known_costs(batch_size))):
            return 0, {}, False
        rates = [slot.acceptance.rate(self._acceptance) for slot in slots.values()]
        tokens = expected_tokens(rates, batch_size, allowance)
        best = costs.quickest(tokens)
        # In seconds for each token.
        saving = (1 - _LEAST_SAVING) * costs[0] / batch_size - costs[best] / tokens[best]
        paying = {
            each: count
            for each, count in prefills.items()
            if _PREFILL_MARGIN * self._seconds_to_prefill(count) < saving * self._tokens_left(each)
        }
        if 0 < len(paying) < len(prefills):
            return self._choose({e: slots[e] for e in paying}, paying, batch_size, allowance)
        if paying:
            usual, other = best, costs.stalest({0, best - 1, min(best + 1, allowance)} - {best})
        else:
            usual, other = 0, best
        loss = max(0, costs[other] - tokens[other] * costs[usual] / tokens[usual])
        if not paying:
            loss += self._seconds_to_prefill(sum(prefills.values()))
        if self._exploration_seconds > max(loss, _LEAST_LOSS * costs[usual]):
            return other, prefills if other else {}, True
        return usual, paying, False

    def _known_costs(self, batch_size: int) -> StepCosts | None:
        """None until there has been a step without drafts, to compare the others with."""
        if 0 not in (costs := self._costs[batch_size]):
            return None
        if 1 not in costs and (sizes := [n for n, e in self._costs.items() if 0 in e and 1 in e]):
            costs.assume_ratios_of(self._costs[min(sizes, key=lambda n: abs(n - batch_size))])
        return costs

    def _tokens_left(self, sequence: Sequence) -> float:
        left = sequence.max_samples - sequence.produced
        if sequence.may_end_early:  # the longer an output has gone on, the longer it tends to go on
            return min(left, max(self._mean_output(), sequence.produced))
        return left

    def _seconds_to_prefill(self, tokens: int) -> float:
        """0 until the first prefill has measured it."""
        return tokens * self._prefill_seconds / max(1, self._prefill_tokens)

    def _prefill(
        self, prefills: dict[Sequence, int], slots: dict[Sequence, DraftSlot], budget: int
    ) -> None:
        for sequence, count in prefills.items():
            if count := min(count, budget):
                slots[sequence].compute(sequence, count, self._batch.step.plan.draft_prefills)
                self._batch.counts.draft_prefill_tokens += count
                budget -= count
