"""Sliding-window attention: a sequence releases the blocks that its window has passed.

A prefix can be reused where the window before it is still cached. So passed blocks stay in the
prefix cache, but they are the first to be evicted, or one long prompt would flush everything else.
The exceptions are the window before each branch point, and any block that has been reused.
"""

from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.cache_groups import window_blocks
from plimsoll_proto.sizes import ceil_div
from plimsoll_router.engine.scheduling.cache.attention import AttentionManager
from plimsoll_router.engine.scheduling.cache.block_pool import BlockPool
from plimsoll_router.engine.scheduling.cache.manager import CacheSettings, GroupHit
from plimsoll_router.engine.scheduling.sequence import Sequence
from plimsoll_router.engine.scheduling.step import Step


class WindowManager(AttentionManager):
    def __init__(
        self, group: pb.CacheGroup, first_table: int, pool: BlockPool, settings: CacheSettings
    ) -> None:
        super().__init__(group, first_table, pool, settings)
        self._window = group.window
        # The most blocks that a sequence holds: as it decodes, and in a step that it has to itself.
        self._decode_blocks = window_blocks(group.window, settings.block_tokens, 1)
        self._chunk_blocks = window_blocks(group.window, self._block_tokens, settings.step_tokens)

    def needed_at(self, tokens: int) -> range:
        size = self._block_tokens
        return range(max(0, tokens + 1 - self._window) // size, -(-tokens // size))

    def longest_prefix(self, sequence: Sequence, blocks: int) -> int:
        own = sequence.computed // self._block_tokens
        while blocks > own:
            start = max(own, self.needed_at(blocks * self._block_tokens).start)
            end = start + len(self._pool.find(self._keys(sequence, range(start, blocks))))
            if end == blocks:
                break
            blocks = end  # every longer prefix needs the block that is missing
        return blocks

    def look_up(self, sequence: Sequence, tokens: int) -> GroupHit:
        blocks, first = self.find(sequence, tokens), self.needed_at(tokens).start
        last_window = self.needed_at(sequence.confirmed + sequence.pending)
        # Sharing a block saves nothing if the window passes it before the prefill ends.
        kept = blocks[last_window.start - first :]
        shared = sum(self._pool.ref_counts[block] > 0 for block in kept)
        most = min(last_window.stop - first, self._chunk_blocks)
        return GroupHit(blocks, kept, (most - shared) * self.pages_per_block)

    def pages_to_prefill(self, sequence: Sequence) -> int:
        return self._pages_up_to(sequence, self._decode_blocks)

    def pages_for_chunk(self, sequence: Sequence) -> int:
        return self._pages_up_to(sequence, self._chunk_blocks) - self.pages_to_prefill(sequence)

    def pages_to_decode(self, sequence: Sequence, blocks: int) -> int:
        if sequence.slot is None or sequence.is_prefilling:
            own = ceil_div(sequence.confirmed, self._block_tokens)
        else:
            own = self.own_pages(sequence) // self.pages_per_block
        return max(0, min(blocks, self._decode_blocks - own)) * self.pages_per_block

    def skip_to(self, sequence: Sequence, tokens: int, found: list[int], step: Step) -> list[int]:
        self._release_before(sequence, self.needed_at(tokens).start)
        return super().skip_to(sequence, tokens, found, step)

    def advance(self, sequence: Sequence) -> None:
        super().advance(sequence)
        # Keep the window before the end of the last full block, so that a later request can resume
        # there. Also keep the window before the last confirmed token, because the sequence goes
        # back to that token if its grammar mask is late.
        computed = sequence.computed
        position = min(computed - computed % self._block_tokens, sequence.confirmed - 1)
        self._release_before(sequence, self.needed_at(position).start)

    def end_step(self, step: Step) -> None:
        for sequence in step.pinned:
            self.advance(sequence)

    def release(self, sequence: Sequence) -> None:
        # The windows at the branch points were released long ago if the output is long. The next
        # turn of a chat needs them only now, so mark them as just used.
        for tokens in sequence.branch_points:
            self._pool.evict_last(self._pool.find(self._keys(sequence, self.needed_at(tokens))))
        super().release(sequence)

    def audit(self) -> None:
        assert all(len(table.blocks) <= self._chunk_blocks for table in self.tables.values())

    def _pages_up_to(self, sequence: Sequence, most_blocks: int) -> int:
        table = self.tables[sequence]
        blocks = min(ceil_div(sequence.confirmed, self._block_tokens) - table.first, most_blocks)
        return max(0, blocks - len(table.blocks)) * self.pages_per_block

    def _release_before(self, sequence: Sequence, stop: int) -> None:
        table = self.tables[sequence]
        count = min(stop, sequence.computed // self._block_tokens) - table.first
        if count <= 0:
            return
        useful = [self.needed_at(tokens) for tokens in sequence.branch_points]
        for index, block in enumerate(table.blocks[:count], table.first):
            self._pool.release([block], is_useful=any(index in each for each in useful))
        del table.blocks[:count]
        table.first += count
