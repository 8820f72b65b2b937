"""How many blocks admission keeps free, for the running sequences to grow into.

With none, a busy server recomputes a quarter to a half of its tokens. So the batch is projected a
little way ahead: every sequence grows, and those that reach their token limits give their blocks
back. The highest point is the headroom.
"""

from collections import deque

from plimsoll_router.engine.scheduling.cache.full_attention import CacheHit, FullAttentionCache
from plimsoll_router.engine.scheduling.sequence import Sequence

# The horizon, as a share of the mean output length. Less means more recomputing, and more means a
# smaller batch. benchmarks/scheduler.py measures both.
_SHARE_OF_OUTPUT = 0.22
_RECENT_ENDINGS = 32
# A guess never claims more than n / (n + this) of the pool for n sequences. So a wrong guess
# cannot hold back a small batch.
_LARGE_BATCH = 32
# For a sequence that can only end at its limit, growth is no guess, so it is projected further.
_EXACT_HORIZON = 512


class Headroom:
    def __init__(self, cache: FullAttentionCache) -> None:
        self._cache = cache
        self._tokens = 0
        self._tokens_at_endings = deque([0], maxlen=_RECENT_ENDINGS)

    def count_tokens(self, count: int) -> None:
        self._tokens += count

    def count_early_ending(self) -> None:
        """A sequence has ended before its token limit."""
        self._tokens_at_endings.append(self._tokens)

    def is_within(
        self, blocks: int, running: list[Sequence], candidate: Sequence, hit: CacheHit
    ) -> bool:
        """Whether so many blocks are enough headroom, once the candidate has started."""
        cache, count = self._cache, len(running) + 1
        guessed = self._horizon(count)
        exact = max(guessed, _EXACT_HORIZON)
        if blocks >= count * cache.needed_for(exact):
            return True

        # For each sequence: the steps for which it grows, and the blocks it gains and then frees.
        rows = []
        for each in [*running, candidate]:
            left = each.max_computed - max(each.computed, len(each.prompt) + len(each.output))
            horizon = guessed if each.may_end_early else exact
            gained, freed = cache.blocks_to_decode(each, horizon), 0
            if left <= horizon:
                freed = gained + (
                    hit.blocks_to_take if each is candidate else cache.own_blocks(each)
                )
            # Its blocks come back with its last result, when one more step has been planned.
            rows.append((max(0, min(left, horizon)) + 1, gained, freed))
        rows.sort()
        settled, rate = 0, sum(gained / steps for steps, gained, _ in rows)
        for steps, gained, freed in rows:
            if round(settled + rate * steps) > blocks:
                return False
            settled, rate = settled + gained - freed, rate - gained / steps
        return True

    def _horizon(self, sequences: int) -> int:
        # Tokens for each ending, and not the lengths of finished outputs: this also rises when
        # nothing finishes, as after a cold start or when outputs get longer.
        endings = self._tokens_at_endings
        mean_output = (self._tokens - endings[0]) / len(endings)
        limit = self._cache.pool.size * self._cache.block_tokens / (sequences + _LARGE_BATCH)
        return max(self._cache.block_tokens, int(min(_SHARE_OF_OUTPUT * mean_output, limit)))
