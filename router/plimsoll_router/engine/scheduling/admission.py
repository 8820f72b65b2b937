"""Admission by projected peak: run the batch forward on paper, and see if it ever overflows."""

from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Callable

import numpy as np

from plimsoll_proto.sizes import ceil_div
from plimsoll_router.engine.scheduling.cache.full_attention import FullAttentionCache
from plimsoll_router.engine.scheduling.sequence import Sequence

STEPS_IN_FLIGHT = 2

_HISTORY = 256
_LEAST_HISTORY = 8


class RecentLengths:
    """Guesses how long a reply will be, where limits have lately said little about that."""

    def __init__(self) -> None:
        self._recent: deque[tuple[int, bool]] = deque()
        self._sorted: list[int] = []
        self._well_short = 0

    def record(self, sequence: Sequence) -> None:
        if not _may_end_early(sequence):
            return
        length = len(sequence.output)
        self._recent.append((length, length < 0.75 * sequence.max_new_tokens))
        self._well_short += self._recent[-1][1]
        insort(self._sorted, length)
        if len(self._recent) > _HISTORY:
            length, was_short = self._recent.popleft()
            self._well_short -= was_short
            self._sorted.remove(length)

    def expected(self, sequence: Sequence) -> int:
        limit, count = sequence.max_samples, len(self._sorted)
        if count < _LEAST_HISTORY or 2 * self._well_short <= count or not _may_end_early(sequence):
            return limit
        longer = bisect_right(self._sorted, sequence.produced)
        return limit if longer == count else min(limit, self._sorted[(longer + count) // 2])


def _may_end_early(sequence: Sequence) -> bool:
    return bool(sequence.params.end_tokens or sequence.params.has_stop_strings)


def prompt_budget(step_tokens: int, decoding: int, wanting: int) -> int:
    """What prompts may have of a step, while so many sequences decode and so many want to begin.

    A full step clears a backlog soonest, but stalls every stream. Once there are more than two
    streams for each prompt, there are steps enough to ride on, and prompts yield up to half.
    """
    share = max(2 * step_tokens * wanting // max(1, decoding), ceil_div(step_tokens, 2))
    return min(share, step_tokens - decoding)


class Admission:
    def __init__(self, blocks: FullAttentionCache, step_tokens: int) -> None:
        self.lengths = RecentLengths()
        self._blocks = blocks
        self._step_tokens = step_tokens
        self._worst_case = 0  # blocks, if all that run reached their limits together

    def count_in(self, sequence: Sequence) -> None:
        self._worst_case += self._most_blocks(sequence)

    def count_out(self, sequence: Sequence) -> None:
        self._worst_case -= self._most_blocks(sequence)

    def surely_fits(self, candidate: Sequence) -> bool:
        return self._worst_case + self._most_blocks(candidate) <= self._blocks.pool.size

    def fits(
        self, candidate: Sequence, matched: list[int], running: list[Sequence], budget: int
    ) -> bool:
        """Asked with `budget` left in the step, once all that run have closed their gaps in it."""
        size = self._blocks.pool.size
        return (
            self.surely_fits(candidate)
            or self._projected_peak(candidate, matched, running, budget) <= size
        )

    def allows_drafts(self, running: list[Sequence], longest: int) -> bool:
        """Drafts change who ends first, so all must fit at once, and have room for two steps."""
        size, needed = self._blocks.pool.size, 0
        if self._worst_case <= size:
            return True
        for sequence in running:
            soon = sequence.produced + longest + STEPS_IN_FLIGHT
            samples = min(max(self.lengths.expected(sequence), soon), sequence.max_samples)
            needed += self._blocks.needed_for(len(sequence.prompt) + samples - 1)
        return needed <= size

    def _projected_peak(
        self, candidate: Sequence, matched: list[int], running: list[Sequence], budget: int
    ) -> int:
        pool, block_tokens = self._blocks.pool, self._blocks.block_tokens
        # Shared blocks are counted once, as if they were never given back.
        borrowed = _leading(len(matched), lambda i: pool.holders(matched[i]) > 0)
        shared = pool.shared + borrowed - _leading(borrowed, lambda i: pool.holders(matched[i]) > 1)

        def in_common(table: list[int]) -> int:
            return _leading(
                len(table) if shared else 0,
                lambda i: pool.holders(table[i]) > 1 or (i < borrowed and table[i] == matched[i]),
            )

        # For each sequence: tokens now, tokens still to come, its last step, blocks shared.
        rows = []
        for sequence in running:
            left = max(0, self.lengths.expected(sequence) - sequence.produced)
            rows.append((sequence.computed, left, left, in_common(sequence.blocks)))
        left = self.lengths.expected(candidate) - candidate.produced - 1
        beyond_this_step = max(0, candidate.confirmed - len(matched) * block_tokens - budget)
        least_budget = prompt_budget(self._step_tokens, len(running), wanting=1)
        prefill_steps = ceil_div(beyond_this_step, least_budget)
        rows.append((candidate.confirmed, left, prefill_steps + left, borrowed))

        tokens, growth, last_step, shared_by_each = np.array(rows).T
        # Its blocks come back only with its last result. Use peaks just before each such moment.
        held_until = last_step + STEPS_IN_FLIGHT - 1
        moments = held_until[:, None]
        own = -(-(tokens + np.minimum(moments, growth)) // block_tokens) - shared_by_each
        return shared + int((own * (held_until >= moments)).sum(axis=1).max())

    def _most_blocks(self, sequence: Sequence) -> int:
        return self._blocks.needed_for(sequence.max_computed)


def _leading(count: int, holds: Callable[[int], bool]) -> int:
    """For how many indexes below `count` something holds that, once false, stays false."""
    if count == 0 or not holds(0):
        return 0
    return bisect_left(range(count), True, key=lambda index: not holds(index))
