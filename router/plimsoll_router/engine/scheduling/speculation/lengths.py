"""Chooses the length of a draft model's drafts, from the measured acceptance and cost of steps.

A step's time is not a line in its tokens: it is flat while memory bandwidth bounds it, and jumps
where a kernel or a CUDA graph changes. So it is measured for each batch size and draft length. A
length of 0 is an ordinary decode step.
"""

from __future__ import annotations

from collections.abc import Collection
from math import sqrt

# Each verified token multiplies the weight of the earlier ones by this.
_DECAY = 0.98
# A sequence's acceptance rate starts at the server's, which counts as this many of its own tokens.
_PRIOR_TOKENS = 12
# After this many steps in a row of one length, a change in their time is put down to something that
# affects all lengths, such as longer contexts or a busier machine.
_SETTLING_STEPS = 4
# An interruption can make one step many times longer, but nothing makes one shorter.
_FASTEST_RISE = 1.1


class Acceptance:
    """The recent share of drafted tokens that were right, of those with no wrong one before."""

    __slots__ = ("_accepted", "_verified")

    def __init__(self, accepted: float = 0, verified: float = 0) -> None:
        self._accepted, self._verified = accepted, verified

    def count(self, drafted: int, accepted: int) -> None:
        verified = min(drafted, accepted + 1)
        kept = _DECAY**verified
        self._accepted = kept * self._accepted + accepted
        self._verified = kept * self._verified + verified

    def rate(self, server: Acceptance | None = None) -> float:
        """A sequence has few tokens to go by, so its rate is blended with the server's."""
        if server is None:
            return self._accepted / self._verified
        return (self._accepted + server.rate() * _PRIOR_TOKENS) / (self._verified + _PRIOR_TOKENS)


def expected_tokens(rates: Collection[float], batch_size: int, longest: int) -> list[float]:
    """By draft length: the tokens that a step gives, if the sequences with these rates draft."""
    tokens = [float(batch_size)]
    for length in range(1, longest + 1):
        tokens.append(tokens[-1] + sum(rate**length for rate in rates))
    return tokens


class StepCosts:
    """The seconds that steps of one batch size take, by the length of their drafts."""

    def __init__(self) -> None:
        self._seconds: dict[int, float] = {}  # from the least recently measured length to the most
        self._measured: set[int] = set()  # the others are assumed
        self._run = 0

    def __contains__(self, length: int) -> bool:
        return length in self._seconds

    def __getitem__(self, length: int) -> float:
        """A length that has not been measured is taken to cost no more than a shorter one."""
        while length not in self._seconds:
            length -= 1
        return self._seconds[length]

    def measure(self, length: int, seconds: float) -> None:
        known = self._seconds
        self._run = self._run + 1 if next(reversed(known), None) == length else 1
        estimate = known.pop(length, seconds)
        known[length] = estimate if length in self._measured else seconds
        self._measured.add(length)
        change = min(sqrt(seconds / known[length]), _FASTEST_RISE)
        for each in known if self._run > _SETTLING_STEPS else [length]:
            known[each] *= change

    def assume_ratios_of(self, other: StepCosts) -> None:
        """Until they are measured, take drafts to lengthen a step as they do in a similar batch."""
        scale = self[0] / other[0]
        self._seconds = {n: scale * each for n, each in other._seconds.items() if n} | self._seconds

    def quickest(self, tokens: list[float]) -> int:
        """The length above 0 that gives the most tokens a second, given `expected_tokens`.

        Lengths are tried one at a time, so none is tried once the ones below it have shown a loss.
        """
        lengths = range(1, min(len(tokens), max(self._seconds) + 2))
        return max(lengths, key=lambda length: tokens[length] / self[length])

    def stalest(self, lengths: Collection[int]) -> int:
        """Of these lengths, the one that has gone the longest without being measured."""
        order = [*(each for each in lengths if each not in self._seconds), *self._seconds]
        return next(each for each in order if each in lengths)
