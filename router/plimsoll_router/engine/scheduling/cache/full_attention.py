"""Gives sequences their blocks, from the free list, the prefix cache or swap, and takes them back.

Shards run plans in order. So a block may be handed on while steps that use it are in flight, and
may be shared as soon as the step that fills it has been planned.

Sequences share only the start of their tables: one that has had to make its own copy of a block
that another holds takes no further part in the cache. Admission relies on that.
"""

from hashlib import blake2b

from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.sizes import ceil_div
from plimsoll_router.engine.scheduling.cache.block_pool import BlockPool
from plimsoll_router.engine.scheduling.sequence import Sequence

_DIGEST_BYTES = 16


class FullAttentionCache:
    def __init__(self, capacity: pb.Capacity, caches_prefixes: bool) -> None:
        self.block_tokens = capacity.block_tokens
        self.pool = BlockPool(capacity.blocks)
        self._swap_size = capacity.swap_blocks
        self._free_host_blocks = list(range(capacity.swap_blocks))
        self._caches_prefixes = caches_prefixes

    @property
    def swapped(self) -> int:
        return self._swap_size - len(self._free_host_blocks)

    def needed_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.block_tokens)

    def match(self, sequence: Sequence) -> list[int]:
        """The cached blocks that carry on from where a sequence has got to."""
        found: list[int] = []
        if self._caches_prefixes and not sequence.has_own_copy:
            size = self.block_tokens
            for index in range(sequence.computed // size, sequence.reusable // size):
                block = self.pool.find(self._digest(sequence, index))
                if block is None:
                    break
                found.append(block)
        return found

    def reuse(self, sequence: Sequence, matched: list[int], plan: pb.StepPlan) -> None:
        if not matched:
            return
        whole = sequence.computed // self.block_tokens
        for block in matched:
            self.pool.share(block)
        self.pool.release(sequence.blocks[whole:])  # one that it had only begun
        del sequence.blocks[whole:]
        for block in matched:
            self._append(sequence, block, plan)
        sequence.published = len(sequence.blocks)
        sequence.computed = len(sequence.blocks) * self.block_tokens
        reused = min(sequence.computed, len(sequence.prompt)) - sequence.ever_computed
        sequence.cached_tokens += max(0, reused)
        sequence.ever_computed = max(sequence.ever_computed, sequence.computed)

    def grow(self, sequence: Sequence, count: int, plan: pb.StepPlan) -> None:
        for _ in range(count):
            self._append(sequence, self.pool.take(), plan)

    def trim(self, sequence: Sequence) -> None:
        """Take back the blocks that hold nothing but drafts."""
        needed = self.needed_for(sequence.computed)
        self.pool.release(sequence.blocks[needed:])
        del sequence.blocks[needed:]

    def publish(self, sequence: Sequence) -> None:
        """Offer the cache each block that is full, and whose tokens the router has seen."""
        full = min(sequence.computed, sequence.confirmed) // self.block_tokens
        while sequence.published < full and self._caches_prefixes and not sequence.has_own_copy:
            block, digest = (
                sequence.blocks[sequence.published],
                self._digest(sequence, sequence.published),
            )
            sequence.has_own_copy = not self.pool.publish(block, digest)
            sequence.published += 1

    def swap_out(self, sequence: Sequence, plan: pb.StepPlan) -> None:
        """Copy as many of its leading blocks to the host as there is room for."""
        self.trim(sequence)
        for block in sequence.blocks[: len(self._free_host_blocks)]:
            sequence.host_blocks.append(self._free_host_blocks.pop())
            plan.swap_out.add(device_block=block, host_block=sequence.host_blocks[-1])
        saved = len(sequence.host_blocks) * self.block_tokens
        sequence.swapped_tokens = min(sequence.computed, saved)

    def swap_in(self, sequence: Sequence, plan: pb.StepPlan) -> None:
        """Copy back what the cache could not supply."""
        for host_block in sequence.host_blocks[len(sequence.blocks) :]:
            self.grow(sequence, 1, plan)
            plan.swap_in.add(device_block=sequence.blocks[-1], host_block=host_block)
        sequence.computed = max(sequence.computed, sequence.swapped_tokens)
        self.release_host(sequence)

    def rewind(self, sequence: Sequence, tokens: int) -> None:
        """Forget what a sequence has computed past so many tokens, in the pool and in swap."""
        sequence.computed = min(sequence.computed, tokens)
        sequence.swapped_tokens = min(sequence.swapped_tokens, tokens)
        needed = self.needed_for(sequence.swapped_tokens)
        self._free_host_blocks += sequence.host_blocks[needed:]
        del sequence.host_blocks[needed:]

    def release_device(self, sequence: Sequence) -> None:
        self.publish(sequence)
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.digests, sequence.has_own_copy = [], bytearray(), False
        sequence.computed = sequence.published = 0

    def release_host(self, sequence: Sequence) -> None:
        self._free_host_blocks += sequence.host_blocks
        sequence.host_blocks, sequence.swapped_tokens = [], 0

    def _append(self, sequence: Sequence, block: int, plan: pb.StepPlan) -> None:
        assert sequence.slot is not None
        plan.table_writes.extend((sequence.slot, len(sequence.blocks), block))
        sequence.blocks.append(block)

    def _digest(self, sequence: Sequence, index: int) -> bytes:
        """Names the salt and all tokens up to a block's end.

        It is cryptographic, because a collision would leak text.
        """
        digests = sequence.digests
        while (count := len(digests) // _DIGEST_BYTES) <= index:
            start = count * self.block_tokens
            tokens = sequence.tokens(start, start + self.block_tokens).tobytes()
            parent = digests[-_DIGEST_BYTES:] or sequence.params.cache_root
            digests += blake2b(parent + tokens, digest_size=_DIGEST_BYTES).digest()
        return bytes(digests[index * _DIGEST_BYTES : (index + 1) * _DIGEST_BYTES])
