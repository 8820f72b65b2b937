"""Ends reasoning that has used up its budget, by allowing only the tokens that close it."""

from collections.abc import Sequence

from llguidance import LLMatcher

from plimsoll_router.messages import REASONING_CLOSED, REASONING_OPENED, ReasoningLimit


class ReasoningCloser:
    """It depends on the tokens alone, so a matcher that replays them gets the same masks."""

    __slots__ = ("_count", "_limit", "_since_limit")

    def __init__(self, limit: ReasoningLimit) -> None:
        self._limit, self._count = limit, 0
        # How many of the closing tokens have been written since the limit was reached.
        self._since_limit = 0

    def add(self, tokens: Sequence[int]) -> None:
        position, closing, _ = self._limit
        for token in tokens[max(0, position - self._count) :]:
            is_next = token == closing[self._since_limit]
            self._since_limit = (self._since_limit + 1) % len(closing) if is_next else 0
        self._count += len(tokens)

    def restrict(self, matcher: LLMatcher, mask: bytes) -> bytes:
        position, closing, is_open = self._limit
        if self._count < position or matcher.get_capture(REASONING_CLOSED) is not None:
            return mask
        if not is_open and matcher.get_capture(REASONING_OPENED) is None:
            return mask
        byte, bit = divmod(closing[self._since_limit], 8)
        if not mask[byte] & 1 << bit:  # in the middle of a character
            return mask
        return bytes(byte) + bytes([1 << bit]) + bytes(len(mask) - byte - 1)
