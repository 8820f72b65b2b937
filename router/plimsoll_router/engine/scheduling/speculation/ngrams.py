"""N-gram speculative decoding, also called prompt lookup.

A draft is the tokens that followed when the sequence's last few tokens occurred earlier in it.

There is no index, so it takes no memory that grows with the text. It follows one earlier passage
for as long as the sequence repeats it, and otherwise searches a bounded part of the context.
"""

from __future__ import annotations

from array import array
from typing import cast

from plimsoll_proto.sizes import ceil_div
from plimsoll_router.engine.scheduling.sequence import Sequence
from plimsoll_router.engine.scheduling.speculation.proposer import Drafts, Proposer
from plimsoll_router.engine.scheduling.step import Step

_NGRAM_SIZES = (3, 4, 6, 8, 12)
_WINDOW_TOKENS = 4096  # how much text one search covers; unrelated to sliding-window attention
# A sequence that drafts has only one step in flight instead of two. A run of this many accepted
# tokens makes up for that loss.
_WORTHWHILE_RUN = 4
_LARGEST_MIN_MATCH = 64
# Drafts are nearly free while a step is bound by memory bandwidth, and not by compute. That is
# taken to hold up to this share of the step's token budget.
_SMALL_STEP = 1 / 8
_SHORTEST_ALLOWANCE = 3


class NgramProposer(Proposer):
    def __init__(self, draft_tokens: int, step_tokens: int) -> None:
        self._draft_tokens = draft_tokens
        self._width = min(step_tokens, max(int(step_tokens * _SMALL_STEP), 1 + draft_tokens))

    def allowance(self, batch_size: int) -> int:
        allowance = min(self._draft_tokens, self._width // batch_size - 1)
        shortest = min(self._draft_tokens, _SHORTEST_ALLOWANCE)
        return allowance if batch_size == 1 or allowance >= shortest else 0

    def propose(self, limits: dict[Sequence, int], in_flight: Step | None) -> Drafts:
        # Waiting for the drafts in flight brings all drafting sequences into the same step, so the
        # weights are read once for all of them.
        must_wait = bool(in_flight and in_flight.drafts)
        drafts = {}
        for sequence, longest in limits.items():
            if longest:
                drafter = sequence.drafter = cast("Drafter | None", sequence.drafter) or Drafter()
                if draft := drafter.draft(sequence, longest):
                    drafts[sequence] = array("i") if must_wait or sequence.pending else draft
        return drafts


class Drafter:
    """The state of one sequence's search."""

    __slots__ = ("_matched", "_matched_at_first_draft", "_min_match", "_seen", "_source", "_window")

    def __init__(self) -> None:
        # The sequence had `_seen` tokens at the last call. Its last `_matched` tokens also occur
        # just before position `_source`, so a draft is copied from `_source` on.
        self._seen = self._source = self._matched = 0
        self._min_match = _WORTHWHILE_RUN  # how many tokens have to match before it drafts
        self._matched_at_first_draft = 0  # how many matched when it began to draft, or 0
        self._window = 0  # where the next search of older text starts

    def draft(self, sequence: Sequence, longest: int) -> array[int] | None:
        """Propose the next tokens. A longer match gives a longer draft."""
        if sequence.confirmed > self._seen:
            self._catch_up(sequence)
        if self._matched < self._min_match:
            return None
        self._matched_at_first_draft = self._matched_at_first_draft or self._matched
        length = min(longest, self._matched)
        tokens = sequence.tokens(self._source, self._source + length)
        # If the passage reaches the end of the sequence, the text is looping, so repeat it.
        return (tokens * ceil_div(length, len(tokens)))[:length]

    def _catch_up(self, sequence: Sequence) -> None:
        """Extend the match over the new tokens, or search for another if they differ."""
        seen, self._seen = self._seen, sequence.confirmed
        added = self._seen - seen
        if self._matched and added <= _LARGEST_MIN_MATCH:
            expected = sequence.tokens(self._source, self._source + added)
            if sequence.tokens(seen, self._seen) == expected:
                self._source += added
                self._matched += added
                return
            if self._matched_at_first_draft:
                self._learn(run=self._matched + added - 1 - self._matched_at_first_draft)
        self._matched_at_first_draft = 0
        self._search(sequence)

    def _learn(self, run: int) -> None:
        """Require a shorter match after a long run of correct drafts, or else a longer one."""
        if run >= _WORTHWHILE_RUN:
            self._min_match = max(self._min_match // 2, _NGRAM_SIZES[0])
        else:
            self._min_match = min(self._min_match * 2, _LARGEST_MIN_MATCH)

    def _search(self, sequence: Sequence) -> None:
        """Search the latest text, and a window that moves through the rest until it matches."""
        recent = max(0, self._seen - 1 - _WINDOW_TOKENS)
        found = _longest_match(sequence, recent)
        if recent:
            older = _longest_match(sequence, self._window)
            if older[0] > found[0]:
                found = older
            else:
                self._window += _WINDOW_TOKENS - _NGRAM_SIZES[-1]
                if self._window > recent + _NGRAM_SIZES[-1]:
                    self._window = 0
        self._matched, self._source = found


def _longest_match(sequence: Sequence, start: int) -> tuple[int, int]:
    """The longest suffix that recurs in the window at `start`: its length, and where it ends."""
    count, item = sequence.confirmed, sequence.output.itemsize
    ending = sequence.tokens(max(0, count - _NGRAM_SIZES[-1]), count).tobytes()
    text = sequence.tokens(start, min(start + _WINDOW_TOKENS, count - 1)).tobytes()
    found, end = (0, 0), len(text)
    for size in _NGRAM_SIZES:
        at = text.rfind(ending[-size * item :], 0, end)
        # Bytes can also match across the borders of tokens, which is too rare to search past.
        if at < 0 or at % item:
            break
        end = at + size * item
        found = size, start + end // item
    return found
