"""Guesses a sequence's next tokens: what followed when its last few tokens occurred before.

There is no index, so it takes no memory that grows with the text. It follows one earlier passage
for as long as the sequence repeats it, and otherwise searches a bounded part of the context.
"""

from __future__ import annotations

from array import array

from plimsoll_proto.sizes import ceil_div
from plimsoll_router.engine.scheduling.sequence import Sequence

_NGRAM_SIZES = (3, 4, 6, 8, 12)
_WINDOW_TOKENS = 4096
# A draft costs its sequence the second step in flight, which this many right guesses repay.
_WORTHWHILE_RUN = 4
_MOST_EVIDENCE = 64
# Drafts use arithmetic that a small step leaves idle while it reads the weights. The step budget
# is sized to the device's arithmetic, and a step is small up to this part of it.
_SMALL_STEP = 1 / 8
_SHORTEST_ALLOWANCE = 3


def draft_allowance(draft_tokens: int, step_tokens: int, batch: int) -> int:
    """The longest draft for each of so many decodes. 0 if they are too many for drafts to pay."""
    width = min(step_tokens, max(int(step_tokens * _SMALL_STEP), 1 + draft_tokens))
    allowance = min(draft_tokens, width // batch - 1)
    return allowance if batch == 1 or allowance >= min(draft_tokens, _SHORTEST_ALLOWANCE) else 0


class Drafter:
    """For one sequence."""

    __slots__ = ("_evidence", "_matched", "_seen", "_source", "_trusted_at", "_window")

    def __init__(self) -> None:
        # The last `_matched` of the `_seen` tokens are the same as those before `_source`.
        self._seen = self._source = self._matched = 0
        self._evidence = _WORTHWHILE_RUN  # how many have to match before it drafts
        self._trusted_at = 0  # how many did when it began to, or 0
        self._window = 0  # where the next search of older text starts

    def draft(self, sequence: Sequence, longest: int) -> array[int] | None:
        """What may follow the confirmed tokens. The longer the match, the further it guesses."""
        if sequence.confirmed > self._seen:
            self._catch_up(sequence)
        if self._matched < self._evidence:
            return None
        self._trusted_at = self._trusted_at or self._matched
        length = min(longest, self._matched)
        tokens = sequence.tokens(self._source, self._source + length)
        # A passage that runs into the present is a loop.
        return (tokens * ceil_div(length, len(tokens)))[:length]

    def _catch_up(self, sequence: Sequence) -> None:
        seen, self._seen = self._seen, sequence.confirmed
        news = self._seen - seen
        if self._matched and news <= _MOST_EVIDENCE:
            expected = sequence.tokens(self._source, self._source + news)
            if sequence.tokens(seen, self._seen) == expected:
                self._source += news
                self._matched += news
                return
            if self._trusted_at:
                self._learn(run=self._matched + news - 1 - self._trusted_at)
        self._trusted_at = 0
        self._search(sequence)

    def _learn(self, run: int) -> None:
        if run >= _WORTHWHILE_RUN:
            self._evidence = max(self._evidence // 2, _NGRAM_SIZES[0])
        else:
            self._evidence = min(self._evidence * 2, _MOST_EVIDENCE)

    def _search(self, sequence: Sequence) -> None:
        """In the latest text, and in a window that moves through the rest until it finds some."""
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
    """Of the sequence's ending, in the window from `start`: its size, and where it last ends."""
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
