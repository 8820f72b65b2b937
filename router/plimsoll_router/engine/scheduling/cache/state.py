"""Recurrent or convolution state: a sequence holds one block, which each step updates in place.

A prefix can be reused only where a snapshot was kept. To take one, a step reads the sequence's
block and writes a new one, and the old block stays in the prefix cache. That happens:

- At a sequence's branch points. Its prefill stops there for a step, and admission has counted the
  second block.
- At the end of any other block of tokens, if there are pages to spare, since the output may end
  before the next. Each of these snapshots replaces the one before.

A state cannot go back. So a step with a draft also writes a new block, and the sequence holds both
until the result is in. It keeps the new one only if the whole draft was accepted. A sequence that
has to sample a token again for any other reason restarts from its last snapshot.
"""

from collections import defaultdict

from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.cache_groups import STATE_BLOCKS
from plimsoll_router.engine.scheduling.cache.block_pool import BlockPool
from plimsoll_router.engine.scheduling.cache.manager import (
    BlockTable,
    CacheSettings,
    GroupHit,
    Manager,
)
from plimsoll_router.engine.scheduling.sequence import Sequence
from plimsoll_router.engine.scheduling.step import Step


class StateManager(Manager):
    """A step reads the first block of a table and writes the last.

    A block's index is the number of tokens that its state has consumed.
    """

    can_rewind = False

    def __init__(
        self, group: pb.CacheGroup, first_table: int, pool: BlockPool, settings: CacheSettings
    ) -> None:
        super().__init__(group, first_table, pool, settings)
        self._prefill_blocks = STATE_BLOCKS if settings.caches_prefixes else 1
        # The block table entries (read, write) that the shards have for each sequence, and the
        # sequences whose entries may be out of date.
        self._entries: dict[Sequence, tuple[int, int | None]] = {}
        self._changed: dict[Sequence, None] = {}
        # For the step being planned: the sequences that start it at a block boundary, and the
        # published snapshots that it has yet to write.
        self._at_block_end: dict[Sequence, int] = {}
        self._unwritten: set[int] = set()
        # The positions of each sequence's latest snapshots, apart from its branch points.
        self._latest: defaultdict[Sequence, list[int]] = defaultdict(list)
        # The sequences that have a draft in flight, and the position of the state before it.
        self._drafting: dict[Sequence, int] = {}

    def needed_at(self, tokens: int) -> range:
        return range(tokens, tokens + 1) if tokens else range(0)

    def longest_prefix(self, sequence: Sequence, blocks: int) -> int:
        own = sequence.computed // self._block_tokens
        while blocks > own and not self._snapshot(sequence, blocks * self._block_tokens):
            blocks -= 1
        return blocks

    def find(self, sequence: Sequence, tokens: int) -> list[int]:
        return self._snapshot(sequence, tokens) if tokens <= sequence.reusable_tokens else []

    def look_up(self, sequence: Sequence, tokens: int) -> GroupHit:
        pages = self._prefill_blocks * self.pages_per_block
        return GroupHit(self.find(sequence, tokens), [], pages)

    def held_at(self, sequence: Sequence, tokens: int) -> BlockTable | None:
        is_current = tokens == sequence.computed
        return BlockTable(self.tables[sequence].blocks[:1], tokens) if is_current else None

    def pages_to_add(self, sequence: Sequence, tokens: int) -> int:
        blocks = self.tables[sequence].blocks
        return self.pages_per_block if not blocks or self._pool.is_published(blocks[-1]) else 0

    def pages_to_prefill(self, sequence: Sequence) -> int:
        if not sequence.is_prefilling:
            return 0
        return (self._prefill_blocks - len(self.tables[sequence].blocks)) * self.pages_per_block

    def pages_to_decode(self, sequence: Sequence, blocks: int) -> int:
        return 0

    def skip_to(self, sequence: Sequence, tokens: int, found: list[int], step: Step) -> list[int]:
        table = self.tables[sequence]
        self._pool.release(table.blocks)
        new = [self._pool.take(self.pages_per_block)] if tokens and not found else []
        table.blocks = found + new
        # A block that it no longer holds may come back with the same name, and other pages.
        self._entries.pop(sequence, None)
        self._changed[sequence] = None
        return new

    def chunk_length(self, sequence: Sequence, longest: int) -> int:
        # A step's sequences run side by side, so none can read a state that another writes.
        if not self._unwritten.isdisjoint(self.tables[sequence].blocks):
            return 0
        start = sequence.computed
        return min([longest, *(each - start for each in sequence.branch_points if each > start)])

    def grow(self, sequence: Sequence, tokens: int, step: Step) -> None:
        if self.pages_to_add(sequence, tokens):
            self._add_block(sequence)
        elif self._settings.caches_prefixes and not sequence.computed % self._block_tokens:
            self._at_block_end[sequence] = sequence.computed

    def publish(self, sequence: Sequence) -> None:
        block, tokens = self.tables[sequence].blocks[-1], sequence.computed
        if tokens in sequence.branch_points and self._publish(sequence, tokens, block):
            self._unwritten.add(block)

    def begin_draft(self, sequence: Sequence) -> None:
        self._drafting[sequence] = sequence.computed
        self._add_block(sequence)

    def end_draft(self, sequence: Sequence) -> None:
        start, table = self._drafting.pop(sequence), self.tables[sequence]
        before, after = table.blocks
        if sequence.computed > start:
            self._publish_as_latest(sequence, start, before)
            kept, dropped = after, before
        else:
            kept, dropped = before, after
            # The next draft may get a block with the same name, and other pages.
            self._entries[sequence] = before, None
        table.blocks = [kept]
        self._pool.release([dropped])
        self._changed[sequence] = None

    def finish_plan(self, step: Step) -> None:
        for sequence, tokens in self._at_block_end.items():
            if sequence.computed > tokens:  # otherwise it has a draft, or sits out this step
                self._take_spare_snapshot(sequence, tokens)
        for sequence in self._changed:
            blocks = self.tables[sequence].blocks
            old, new = self._entries.get(sequence, (None, None)), (blocks[0], blocks[-1])
            for index in 0, 1:
                if new[index] != old[index]:
                    self._write_entry(sequence, index, new[index], step)
            self._entries[sequence] = new

    def end_step(self, step: Step) -> None:
        # These go back to updating one block in place, which changes an entry in the next step.
        self._changed = {
            each: None
            for each in self._changed
            if len(self.tables[each].blocks) > 1 and each not in self._drafting
        }
        for sequence in self._changed:
            self._pool.release([self.tables[sequence].blocks.pop(0)])
        self._at_block_end.clear()
        self._unwritten.clear()

    def release(self, sequence: Sequence) -> None:
        if sequence in self._drafting:
            self.end_draft(sequence)
        # The snapshots may have been taken long ago. The next turn of a chat needs them only now,
        # so mark them as just used.
        for tokens in *sequence.branch_points, *self._latest.pop(sequence, ()):
            self._pool.evict_last(self._snapshot(sequence, tokens))
        for block in self.tables[sequence].blocks:
            self._publish(sequence, sequence.computed, block)
        for each in self._entries, self._changed, self._at_block_end:
            each.pop(sequence, None)
        super().release(sequence)

    def _add_block(self, sequence: Sequence) -> None:
        self.tables[sequence].blocks.append(self._pool.take(self.pages_per_block))
        self._changed[sequence] = None

    def _key(self, sequence: Sequence, tokens: int) -> bytes | None:
        """None where no snapshot can be kept: inside a block, or past the confirmed tokens."""
        blocks, rest = divmod(tokens, self._block_tokens)
        if rest or not 0 < tokens <= sequence.confirmed or not self._settings.caches_prefixes:
            return None
        return next(self._keys(sequence, range(blocks - 1, blocks)))

    def _snapshot(self, sequence: Sequence, tokens: int) -> list[int]:
        key = self._key(sequence, tokens)
        return self._pool.find([key]) if key else []

    def _publish(self, sequence: Sequence, tokens: int, block: int) -> bool:
        """Make the block the snapshot after so many tokens, unless there is one."""
        key = self._key(sequence, tokens)
        if key is None or self._pool.find([key]):
            return False
        return self._pool.publish(block, key)

    def _publish_as_latest(self, sequence: Sequence, tokens: int, block: int) -> bool:
        """The same, for a snapshot that replaces an earlier one."""
        if not self._publish(sequence, tokens, block):
            return False
        latest = self._latest[sequence]
        latest.append(tokens)
        # The front end finds a stop string some tokens late, maybe after the end of a block.
        if len(latest) > 1 + sequence.params.has_stop_strings:
            self._pool.evict_first(self._snapshot(sequence, latest.pop(0)))
        return True

    def _take_spare_snapshot(self, sequence: Sequence, tokens: int) -> None:
        pool, block = self._pool, self.tables[sequence].blocks[-1]
        # A chunk that ends at a branch point has published the block that it writes.
        if pool.available < self.pages_per_block or pool.is_published(block):
            return
        if self._publish_as_latest(sequence, tokens, block):
            self._add_block(sequence)
