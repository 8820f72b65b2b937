"""Adds drafts to a step, from the tokens and pages that no prompt or waiting request needs.

A recurrent state is known only at the ends of a step. So if any of a draft is rejected, a sequence
that has a state goes back to where the step began. It then "lags": its next step computes the
accepted tokens again, together with the new one and perhaps another draft.
"""

from array import array

from plimsoll_router.engine.scheduling.batch import Batch
from plimsoll_router.engine.scheduling.sequence import Sequence
from plimsoll_router.engine.scheduling.speculation.proposer import Proposer
from plimsoll_router.engine.scheduling.step import STEPS_IN_FLIGHT, Step


class DraftPlanner:
    def __init__(self, batch: Batch, step_tokens: int, proposer: Proposer) -> None:
        self.proposer = proposer
        self.may_lag = not batch.cache.can_rewind
        self._batch, self._cache, self._running = batch, batch.cache, batch.running
        self._step_tokens = step_tokens

    def plan(self, decodes: list[Sequence], in_flight: Step | None) -> list[Sequence]:
        """Add the sequences that have a draft to the step. Return those that decode as usual."""
        if not (decodes and (allowance := self._allowance())):
            return decodes
        limits = {each: self._longest_draft(each, allowance) for each in decodes}
        drafts = self.proposer.propose(limits, in_flight)
        for sequence, draft in drafts.items():
            if draft:
                self._add(sequence, draft)
        return [each for each in decodes if each not in drafts]

    def recompute_lagging(self, decodes: list[Sequence]) -> list[Sequence]:
        """Add the sequences that lag to the step, as far as they fit. Return the others."""
        step, others = self._batch.step, []
        spare = self._step_tokens - len(step.token_ids) - len(decodes)
        for sequence in decodes:
            if lag := sequence.lag:
                extra = min(lag, spare)
                spare -= extra
                step.compute(sequence, 1 + extra)
            else:
                others.append(sequence)
        return others

    def end_draft(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        self._batch.counts.accepted_tokens += accepted
        if sequence.slot is not None:
            self._batch.end_draft(sequence)
            self.proposer.on_verified(sequence, drafted, accepted)

    def _allowance(self) -> int:
        """The longest draft that a sequence may have in this step, or 0 for none."""
        batch, cache, running = self._batch, self._cache, self._running
        if batch.step.token_ids or (batch.queue and batch.free_slots):
            return 0
        if not (longest := self.proposer.allowance(len(running))):
            return 0
        blocks = sum(cache.blocks_to_decode(each, longest + STEPS_IN_FLIGHT) for each in running)
        pages = blocks * cache.pages_per_token_block + len(running) * cache.pages_per_draft
        return longest if pages <= cache.pool.available else 0

    def _longest_draft(self, sequence: Sequence, allowance: int) -> int:
        # A grammar's mask is known for one position only.
        if not sequence.output or sequence.is_masked:
            return 0
        longest = min(allowance, sequence.max_samples - sequence.produced - 1)
        if self.may_lag:
            span = self._longest_span(sequence, allowance)
            longest = min(longest, span - sequence.tokens_to_compute)
        return max(0, longest)

    def _longest_span(self, sequence: Sequence, allowance: int) -> int:
        """How many tokens a sequence that has a recurrent state may have in a step with a draft."""
        # The state at the end of each block is needed for a snapshot. Stopping there also means
        # that a sequence that lags needs no more pages than one that decodes.
        to_block_end = self._cache.block_tokens - sequence.computed % self._cache.block_tokens
        # Each rejection in a row adds to the lag, which only a step without a draft is sure to end.
        return min(to_block_end, 2 * (1 + allowance), self._step_tokens // len(self._running))

    def _add(self, sequence: Sequence, draft: "array[int]") -> None:
        batch, known = self._batch, sequence.tokens_to_compute
        has_pages = batch.allocate(sequence, known + len(draft))
        assert has_pages, "the draft allowance counts only available pages"
        self._cache.begin_draft(sequence)
        batch.step.compute(sequence, known)
        batch.step.add_draft(draft)
        batch.counts.drafted_tokens += len(draft)
        if self.may_lag:
            sequence.computed -= known
