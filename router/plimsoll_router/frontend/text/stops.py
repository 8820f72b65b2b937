"""Finds stop strings in a sequence's text incrementally, and holds back a partial match.

A special token that is skipped ("hidden") is still part of what the model wrote. So a stop string
is searched for in the visible text, and also in the text that includes the hidden tokens. There a
match must cover whole tokens: "end" does not match inside a hidden <|im_end|>.
"""

import sys
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

REPLACEMENT = "\ufffd"
_INSIDE_A_TOKEN = -1


class _Match(NamedTuple):
    """Positions are in the visible text. The first match to be completed sorts first."""

    end: int
    start: int
    stop: str


class StopFinder:
    """All positions count from the start of `_tail`."""

    __slots__ = (
        "_exempt_characters",
        "_exempt_hidden",
        "_hidden",
        "_hidden_at",
        "_include_stop",
        "_spelled_from",
        "_stops",
        "_tail",
        "found",
    )

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self.found: str | None = None
        self._stops, self._include_stop = stops, include_stop
        self._tail = ""  # the end of the text, as far as it could be the start of a stop string
        # The hidden tokens that could be part of a match, and where such a match could start.
        self._hidden: list[str] = []
        self._hidden_at = array("i")
        self._spelled_from = 0
        # What came before min_tokens. A stop string that ends within it does not count.
        self._exempt_characters = self._exempt_hidden = 0

    def add_hidden(self, spelling: str, distance: int) -> None:
        """Note a hidden token that comes `distance` characters after the text fed so far."""
        self._hidden.append(sys.intern(spelling))
        self._hidden_at.append(len(self._tail) + distance)
        self._drop_hidden(len(self._hidden) - max(map(len, self._stops)))

    def feed(self, fresh: str, pending: str, may_stop: bool) -> str:
        """Return the text that can be sent. `pending` follows `fresh`, and may still change."""
        text = self._tail + fresh
        if not may_stop:
            length = len(text) + len(pending.rstrip(REPLACEMENT))
            self._exempt_characters = max(self._exempt_characters, length)
            self._exempt_hidden = len(self._hidden)
        elif match := min(self._matches(text + pending), default=None):
            text += pending
            kept = text[len(self._tail) : match.end] if self._include_stop else text[: match.start]
            self._tail, self.found = "", match.stop
            return kept
        start = self._start_of_any(text)
        if self._hidden:
            self._forget_hidden(text)
            start = min(start, self._spelled_from)
            self._hidden_at = array("i", [at - start for at in self._hidden_at])
        self._tail = text[start:]
        if self._spelled_from or self._exempt_characters:
            self._spelled_from = max(0, self._spelled_from - start)
            self._exempt_characters = max(0, self._exempt_characters - start)
        return fresh if self._include_stop else text[:start]

    def held_back(self) -> str:
        return "" if self._include_stop else self._tail

    def _matches(self, text: str) -> Iterator[_Match]:
        exempt = self._exempt_characters
        for stop in self._stops:
            if (at := text.find(stop, exempt and max(0, exempt - len(stop) + 1))) >= 0:
                yield _Match(at + len(stop), at, stop)
        if self._hidden:
            yield from self._spelled_matches(text)

    def _spelled_matches(self, text: str) -> Iterator[_Match]:
        spelled, places = self._spell(text)
        exempt = max(0, self._exempt_characters - self._spelled_from)
        exempt += sum(map(len, self._hidden[: self._exempt_hidden]))
        for stop in self._stops:
            at = max(0, exempt - len(stop) + 1)
            while (at := spelled.find(stop, at)) >= 0:
                start, end = places[at], places[at + len(stop)]
                if _INSIDE_A_TOKEN not in (start, end):
                    yield _Match(end, start, stop)
                    break
                at += 1

    def _spell(self, text: str) -> tuple[str, list[int]]:
        """The text with its hidden tokens, and for each position in it, the one in `text`."""
        spelled, done = "", self._spelled_from
        places: list[int] = []
        for spelling, at in zip(self._hidden, self._hidden_at, strict=True):
            if at > len(text):
                break
            at = max(at, done)
            spelled += text[done:at] + spelling
            places += [*range(done, at + 1), *[_INSIDE_A_TOKEN] * (len(spelling) - 1)]
            done = at
        return spelled + text[done:], [*places, *range(done, len(text) + 1)]

    def _forget_hidden(self, text: str) -> None:
        """Drop the hidden tokens that come before any unfinished match."""
        spelled, places = self._spell(text)
        start = self._start_of_any(spelled)
        while places[start] == _INSIDE_A_TOKEN:
            start += 1
        hidden_characters = start - (places[start] - self._spelled_from)
        count = 0
        while hidden_characters > 0:
            hidden_characters -= len(self._hidden[count])
            count += 1
        self._drop_hidden(count)
        self._spelled_from = places[start]

    def _drop_hidden(self, count: int) -> None:
        if count > 0:
            del self._hidden[:count], self._hidden_at[:count]
            self._exempt_hidden = max(0, self._exempt_hidden - count)

    def _start_of_any(self, text: str) -> int:
        return min([partial_match_start(text, stop) for stop in self._stops])


def partial_match_start(text: str, stop: str) -> int:
    """The start of the longest suffix of `text` that is a proper prefix of `stop`."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
