"""How many pages admission keeps free, for the running sequences to grow into.

It does the job of a KV cache watermark, but adapts to the workload. With no headroom, preemption
makes a busy server recompute a quarter to a half of its tokens. So the batch is projected some
steps ahead (the horizon): every sequence grows, and those that reach their token limits give their
pages back. The peak of that projection is the headroom.
"""

from collections import deque

from plimsoll_proto.sizes import ceil_div
from plimsoll_router.engine.scheduling.batch import Batch
from plimsoll_router.engine.scheduling.cache.coordinator import CacheHit
from plimsoll_router.engine.scheduling.sequence import Sequence

# The horizon, as a share of the mean output length. Less means more recomputing, and more means a
# smaller batch. benchmarks/scheduler.py measures both.
_SHARE_OF_OUTPUT = 0.22
# The mean output length is estimated from this many sequences that ended before their limit.
_RECENT_ENDINGS = 32
# With n running sequences, the estimated growth is capped at n / (n + _LARGE_BATCH) of the pool. So
# an estimate that is too high cannot keep a small batch from growing.
_LARGE_BATCH = 32
# The horizon for a sequence that can only end at its token limit, as with `ignore_eos`. Its growth
# is certain, so it is projected further.
_EXACT_HORIZON = 512


# For how many steps a sequence grows, the pages that it takes at an even rate over those steps,
# and the pages that it then gives back.
_Growth = tuple[int, int, int]


class Headroom:
    def __init__(self, batch: Batch) -> None:
        self._batch, self._cache, self._running = batch, batch.cache, batch.running
        self._tokens = 0
        self._tokens_at_endings = deque([0], maxlen=_RECENT_ENDINGS)
        # Both are in steps. A sequence that is within `_limit_horizon` of its token limit is
        # expected to reach that limit, and is projected that far.
        self._horizon = self._limit_horizon = 0
        # The batch's growth, summed over the sequences that grow for the same number of steps. It
        # is computed at most once a step.
        self._projection: dict[int, _Growth] | None = None

    def count_tokens(self, count: int) -> None:
        self._tokens += count

    def count_early_ending(self) -> None:
        """Record that a sequence has ended before its token limit."""
        self._tokens_at_endings.append(self._tokens)

    def mean_output(self) -> float:
        """The mean length of an output, estimated as the tokens generated per early ending.

        Unlike the mean of finished outputs, this also rises while nothing finishes, as after a cold
        start or when outputs get longer.
        """
        endings = self._tokens_at_endings
        return (self._tokens - endings[0]) / len(endings)

    def begin_step(self) -> None:
        cache = self._cache
        pool_tokens = cache.pool.size * cache.block_tokens / max(1, cache.pages_per_token_block)
        limit = pool_tokens / (len(self._running) + _LARGE_BATCH)
        wanted = int(_SHARE_OF_OUTPUT * self.mean_output())
        self._horizon = max(cache.block_tokens, min(wanted, int(limit)))
        self._limit_horizon = max(self._horizon, min(wanted, _EXACT_HORIZON))
        self._projection = None

    def on_start(self, sequence: Sequence) -> None:
        if self._projection is not None:
            _add(self._projection, self._growth(sequence))

    def is_enough(self, pages: int, candidate: Sequence, hit: CacheHit) -> bool:
        """Whether `pages` free pages are enough headroom once the candidate has started."""
        # Try two cheap upper bounds first, so that a pool with plenty of room needs no projection.
        cache = self._cache
        each = ceil_div(max(self._horizon, _EXACT_HORIZON), cache.block_tokens)
        to_horizon = (len(self._running) + 1) * each * cache.pages_per_token_block
        to_limits = (
            self._batch.max_pages + cache.peak_pages(candidate.max_computed) - cache.pool.held
        )
        if not self._running or pages >= min(to_horizon, to_limits):
            return True
        if self._projection is None:
            self._projection = {}
            for sequence in self._running:
                _add(self._projection, self._growth(sequence))
        projection, own = self._projection.copy(), self._growth(candidate, hit)
        _add(projection, own)
        own_steps, _, own_freed = own

        # Check the usage each time some sequences stop growing. `settled` is the net change from
        # those that have stopped, and `rate` is the pages per step that the others take.
        settled, rate = 0, sum(gained / steps for steps, gained, _ in projection.values())
        for steps, gained, freed in sorted(projection.values()):
            if round(settled + rate * steps) > pages:
                return False
            if own_freed and steps == own_steps:
                break  # a shortage after the candidate has ended is no reason to keep it waiting
            settled, rate = settled + gained - freed, rate - gained / steps
        return True

    def _growth(self, sequence: Sequence, hit: CacheHit | None = None) -> _Growth:
        left = sequence.max_samples - len(sequence.output) - sequence.pending
        if not sequence.may_end_early:
            horizon = max(self._horizon, _EXACT_HORIZON)
        else:
            horizon = self._limit_horizon if left <= self._limit_horizon else self._horizon
        gained = self._cache.pages_to_decode(sequence, horizon)
        if left > horizon:
            return horizon + 1, gained, 0
        held = hit.pages_to_take if hit else self._cache.own_pages(sequence)
        # Its pages are freed when its last result arrives. By then one more step has been planned.
        return left + 1, gained, held + gained


def _add(projection: dict[int, _Growth], growth: _Growth) -> None:
    steps, gained, freed = growth
    _, others_gained, others_freed = projection.get(steps, (steps, 0, 0))
    projection[steps] = steps, gained + others_gained, freed + others_freed
