"""Gives sequences their blocks, from the free list, the prefix cache or swap, and takes them back.

Shards run plans in order. So a block may be handed on while steps that use it are in flight, and
may be shared as soon as the step that fills it has been planned.

Sequences share only the start of their block tables: one that has had to make its own copy of a
block that another holds takes no further part in the prefix cache. So the number of holders never
rises along a table, and a binary search finds what a sequence shares.

Admission knows nothing of how tokens map to blocks. It asks `look_up`, `blocks_to_add`,
`blocks_to_decode`, `own_blocks` and `blocks_freed_by`, which all answer in blocks of the pool.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from hashlib import blake2b
from typing import NamedTuple

from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.sizes import ceil_div
from plimsoll_router.engine.scheduling.cache.block_pool import BlockPool
from plimsoll_router.engine.scheduling.sequence import Sequence
from plimsoll_router.engine.scheduling.step import Step

_DIGEST_BYTES = 16


class CacheHit(NamedTuple):
    """What a waiting sequence would get if it started now."""

    # From the prefix cache.
    blocks: list[int]
    # How many tokens it would not have to compute, thanks to those blocks or to swap.
    tokens: int
    # By how many the pool's available blocks would fall, once all its tokens are computed.
    blocks_to_take: int


class FullAttentionCache:
    def __init__(self, capacity: pb.Capacity, caches_prefixes: bool) -> None:
        self.block_tokens = capacity.block_tokens
        self.pool = BlockPool(capacity.pages)
        self._swap_size = capacity.swap_pages
        self._free_host_blocks = list(range(capacity.swap_pages))
        # A shard runs all of a step's swap-outs first, so these cannot be reused in the same step.
        self._released_host_blocks: list[int] = []
        self._caches_prefixes = caches_prefixes

    @property
    def swapped(self) -> int:
        return self._swap_size - len(self._free_host_blocks) - len(self._released_host_blocks)

    def needed_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.block_tokens)

    def look_up(self, sequence: Sequence) -> CacheHit:
        blocks = self.match(sequence)
        held = _first_false(0, len(blocks), lambda index: self.pool.holders(blocks[index]) > 0)
        # Otherwise those of a preempted sequence would be evicted before those of finished ones.
        self.pool.touch(blocks[held:])
        tokens = max(len(blocks) * self.block_tokens, sequence.swapped_tokens)
        return CacheHit(
            blocks, tokens, self.needed_for(sequence.confirmed + sequence.pending) - held
        )

    def blocks_to_add(self, sequence: Sequence, tokens: int) -> int:
        """For a running sequence to hold so many tokens in all."""
        return max(0, self.needed_for(tokens) - len(sequence.blocks))

    def blocks_to_decode(self, sequence: Sequence, steps: int) -> int:
        """For it to decode for so many steps after its prefill, or up to its token limit."""
        now, size = sequence.computed, self.block_tokens
        if sequence.is_prefilling or not now:
            now = sequence.confirmed
        return max(0, -now // size - -min(now + steps, sequence.max_computed) // size)

    def own_blocks(self, sequence: Sequence) -> int:
        """Those that a running sequence does not share, counting any that its prefill will add."""
        table, holders = sequence.blocks, self.pool.holders
        shared = _first_false(0, len(table), lambda index: holders(table[index]) > 1)
        return len(table) - shared + self.blocks_to_add(sequence, sequence.confirmed)

    def blocks_freed_by(self, victims: list[Sequence], hit: CacheHit) -> Iterator[int]:
        """For each victim, what preempting it would gain after those before it, for this hit."""
        # A shared run of blocks is named by its first. It is freed when all its holders have gone.
        gone: Counter[int] = Counter()
        for victim in victims:
            freed = self.blocks_to_add(victim, victim.confirmed) if victim.is_prefilling else 0
            for first, length in self._runs(victim.blocks, hit.blocks):
                gone[first] += 1
                if gone[first] == self.pool.holders(first):
                    freed += length
            yield freed

    def match(self, sequence: Sequence) -> list[int]:
        """The cached blocks that follow the sequence's computed tokens."""
        found: list[int] = []
        if self._caches_prefixes and not sequence.has_own_copy:
            size = self.block_tokens
            for index in range(sequence.computed // size, sequence.reusable // size):
                block = self.pool.find(self._digest(sequence, index))
                if block is None:
                    break
                found.append(block)
        return found

    def reuse(self, sequence: Sequence, matched: list[int], step: Step) -> None:
        if not matched:
            return
        whole = sequence.computed // self.block_tokens
        for block in matched:
            self.pool.share(block)
        self.pool.release(sequence.blocks[whole:])  # a block that it had only partly filled
        del sequence.blocks[whole:]
        for block in matched:
            self._append(sequence, block, step)
        sequence.published = len(sequence.blocks)
        sequence.computed = len(sequence.blocks) * self.block_tokens
        reused = min(sequence.computed, len(sequence.prompt)) - sequence.ever_computed
        sequence.cached_tokens += max(0, reused)
        sequence.ever_computed = max(sequence.ever_computed, sequence.computed)

    def grow(self, sequence: Sequence, count: int, step: Step) -> None:
        for _ in range(count):
            self._append(sequence, self.pool.take(), step)

    def trim(self, sequence: Sequence) -> None:
        """Take back the blocks past its computed tokens, such as those of rejected drafts."""
        needed = self.needed_for(sequence.computed)
        self.pool.release(sequence.blocks[needed:])
        del sequence.blocks[needed:]

    def publish(self, sequence: Sequence) -> None:
        """Add to the prefix cache each block that is full, and whose tokens are all known."""
        full = min(sequence.computed, sequence.confirmed) // self.block_tokens
        while sequence.published < full and self._caches_prefixes and not sequence.has_own_copy:
            block, digest = (
                sequence.blocks[sequence.published],
                self._digest(sequence, sequence.published),
            )
            sequence.has_own_copy = not self.pool.publish(block, digest)
            sequence.published += 1

    def swap_out(self, sequence: Sequence, step: Step) -> None:
        """Copy as many of its leading blocks to the host as there is room for."""
        self.trim(sequence)
        for block in sequence.blocks[: len(self._free_host_blocks)]:
            sequence.host_blocks.append(self._free_host_blocks.pop())
            step.plan.swap_out.add(device_page=block, host_page=sequence.host_blocks[-1])
        saved = len(sequence.host_blocks) * self.block_tokens
        sequence.swapped_tokens = min(sequence.computed, saved)

    def swap_in(self, sequence: Sequence, step: Step) -> None:
        """Copy back what the cache could not supply."""
        for host_block in sequence.host_blocks[len(sequence.blocks) :]:
            self.grow(sequence, 1, step)
            step.plan.swap_in.add(device_page=sequence.blocks[-1], host_page=host_block)
        sequence.computed = max(sequence.computed, sequence.swapped_tokens)
        self.release_host(sequence)

    def rewind(self, sequence: Sequence, tokens: int) -> None:
        """Forget what a sequence has computed past so many tokens, in the pool and in swap."""
        sequence.computed = min(sequence.computed, tokens)
        sequence.swapped_tokens = min(sequence.swapped_tokens, tokens)
        needed = self.needed_for(sequence.swapped_tokens)
        self._released_host_blocks += sequence.host_blocks[needed:]
        del sequence.host_blocks[needed:]

    def release_device(self, sequence: Sequence) -> None:
        self.publish(sequence)
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.digests, sequence.has_own_copy = [], bytearray(), False
        sequence.computed = sequence.published = 0

    def release_host(self, sequence: Sequence) -> None:
        self._released_host_blocks += sequence.host_blocks
        sequence.host_blocks, sequence.swapped_tokens = [], 0

    def end_step(self) -> None:
        self._free_host_blocks += self._released_host_blocks
        self._released_host_blocks.clear()

    def _append(self, sequence: Sequence, block: int, step: Step) -> None:
        assert sequence.slot is not None
        step.table_writes[sequence.slot] += 0, sequence.slot, len(sequence.blocks), block
        sequence.blocks.append(block)

    def _runs(self, table: list[int], kept: list[int]) -> Iterator[tuple[int, int]]:
        """The first block and length of each run with the same holders, apart from `kept`."""

        def end_of_run(start: int) -> int:
            count = self.pool.holders(table[start])
            return _first_false(start, len(table), lambda i: self.pool.holders(table[i]) == count)

        start = _first_false(0, min(len(table), len(kept)), lambda i: table[i] == kept[i])
        while start < len(table):
            stop = end_of_run(start)
            yield table[start], stop - start
            start = stop

    def _digest(self, sequence: Sequence, index: int) -> bytes:
        """A block's key in the prefix cache: a hash of the salt and all tokens up to its end.

        It is cryptographic, because a collision would leak one request's text to another.
        """
        digests = sequence.digests
        while (count := len(digests) // _DIGEST_BYTES) <= index:
            start = count * self.block_tokens
            tokens = sequence.tokens(start, start + self.block_tokens).tobytes()
            parent = digests[-_DIGEST_BYTES:] or sequence.params.cache_root
            digests += blake2b(parent + tokens, digest_size=_DIGEST_BYTES).digest()
        return bytes(digests[index * _DIGEST_BYTES : (index + 1) * _DIGEST_BYTES])


def _first_false(start: int, stop: int, condition: Callable[[int], bool]) -> int:
    """The first index at which a condition is false, or `stop`. Once false, it must stay false."""
    if start == stop or not condition(start):
        return start
    return bisect_left(range(stop), True, lo=start, key=lambda index: not condition(index))
