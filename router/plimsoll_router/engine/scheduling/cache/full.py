"""Full attention: a sequence holds the blocks of all its tokens, and any prefix can be reused.

Sequences share only a prefix of their block tables. A sequence that computes a duplicate of another
running sequence's block stops using the prefix cache from there on. So reference counts never rise
along a table, and a binary search finds how many blocks a sequence shares.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise

from plimsoll_proto.sizes import ceil_div
from plimsoll_router.engine.scheduling.cache.attention import AttentionManager
from plimsoll_router.engine.scheduling.cache.manager import GroupHit
from plimsoll_router.engine.scheduling.sequence import Sequence


class FullManager(AttentionManager):
    caches_every_position = True

    def needed_at(self, tokens: int) -> range:
        return range(-(-tokens // self._block_tokens))

    def longest_prefix(self, sequence: Sequence, blocks: int) -> int:
        start, table = sequence.computed // self._block_tokens, self.tables.get(sequence)
        if table and table.has_duplicate:
            return start
        return start + len(self._pool.find(self._keys(sequence, range(start, blocks))))

    def look_up(self, sequence: Sequence, tokens: int) -> GroupHit:
        blocks, ref_counts = self.find(sequence, tokens), self._pool.ref_counts
        held = _first_false(0, len(blocks), lambda index: ref_counts[blocks[index]] > 0)
        total = ceil_div(sequence.confirmed + sequence.pending, self._block_tokens)
        return GroupHit(blocks, blocks, (total - held) * self.pages_per_block)

    def pages_to_prefill(self, sequence: Sequence) -> int:
        return self.pages_to_add(sequence, sequence.confirmed)

    def pages_to_decode(self, sequence: Sequence, blocks: int) -> int:
        return blocks * self.pages_per_block

    def own_pages(self, sequence: Sequence) -> int:
        blocks, ref_counts = self.tables[sequence].blocks, self._pool.ref_counts
        shared = _first_false(0, len(blocks), lambda index: ref_counts[blocks[index]] > 1)
        return (len(blocks) - shared) * self.pages_per_block

    def pages_freed_by(self, victims: list[Sequence], kept: list[int]) -> Iterator[int]:
        # A run of shared blocks is identified by its first block. It is freed once every sequence
        # that holds it has been preempted.
        gone: Counter[int] = Counter()
        for victim in victims:
            freed = 0
            for first, length in self._runs(self.tables[victim].blocks, kept):
                gone[first] += 1
                if gone[first] == self._pool.ref_counts[first]:
                    freed += length
            yield freed * self.pages_per_block

    def audit(self) -> None:
        ref_counts = self._pool.ref_counts
        for table in self.tables.values():
            assert all(
                ref_counts[block] >= ref_counts[later] for block, later in pairwise(table.blocks)
            )

    def _runs(self, blocks: list[int], kept: list[int]) -> Iterator[tuple[int, int]]:
        """The first block and length of each run with the same holders, apart from `kept`."""
        ref_counts = self._pool.ref_counts

        def end_of_run(start: int) -> int:
            count = ref_counts[blocks[start]]
            return _first_false(start, len(blocks), lambda i: ref_counts[blocks[i]] == count)

        start = _first_false(0, min(len(blocks), len(kept)), lambda i: blocks[i] == kept[i])
        while start < len(blocks):
            stop = end_of_run(start)
            yield blocks[start], stop - start
            start = stop


def _first_false(start: int, stop: int, condition: Callable[[int], bool]) -> int:
    """The first index at which a condition is false, or `stop`. Once false, it must stay false."""
    if start == stop or not condition(start):
        return start
    return bisect_left(range(stop), True, lo=start, key=lambda index: not condition(index))
