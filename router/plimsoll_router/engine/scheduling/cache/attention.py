"""What full and sliding-window attention have in common: block i holds the i-th block of tokens.

A block may be shared as soon as the step that fills it has been planned, even within that step,
because a layer stores all of a step's keys and values before it reads any.
"""

from plimsoll_proto.sizes import ceil_div
from plimsoll_router.engine.scheduling.cache.manager import BlockTable, Manager
from plimsoll_router.engine.scheduling.sequence import Sequence
from plimsoll_router.engine.scheduling.step import Step


class AttentionManager(Manager):
    def find(self, sequence: Sequence, tokens: int) -> list[int]:
        if not (tokens and self._settings.caches_prefixes):
            return []
        size = self._block_tokens
        start = max(self.needed_at(tokens).start, sequence.computed // size)
        stop = min(tokens, sequence.reusable_tokens) // size
        return self._pool.find(self._keys(sequence, range(start, stop)))

    def held_at(self, sequence: Sequence, tokens: int) -> BlockTable | None:
        table, needed = self.tables[sequence], self.needed_at(tokens)
        if table.first > needed.start:
            return None
        return BlockTable(table.blocks[: needed.stop - table.first], table.first)

    def pages_to_add(self, sequence: Sequence, tokens: int) -> int:
        table = self.tables[sequence]
        missing = -(-tokens // self._block_tokens) - table.first - len(table.blocks)
        return missing * self.pages_per_block if missing > 0 else 0

    def skip_to(self, sequence: Sequence, tokens: int, found: list[int], step: Step) -> list[int]:
        table = self.tables[sequence]
        # Its last block may be only partly filled.
        self._release_from(table, sequence.computed // self._block_tokens)
        if not table.blocks:
            table.first = self.needed_at(tokens).start
        for index, block in enumerate(found, table.first + len(table.blocks)):
            self._write_entry(sequence, index, block, step)
        table.blocks += found
        count = len(table.blocks)
        table.published = table.first + count
        self.grow(sequence, tokens, step)
        return table.blocks[count:]

    def grow(self, sequence: Sequence, tokens: int, step: Step) -> None:
        table = self.tables[sequence]
        for index in range(table.first + len(table.blocks), -(-tokens // self._block_tokens)):
            block = self._pool.take(self.pages_per_block)
            table.blocks.append(block)
            self._write_entry(sequence, index, block, step)

    def publish(self, sequence: Sequence) -> None:
        table = self.tables[sequence]
        full = min(sequence.computed, sequence.confirmed) // self._block_tokens
        if table.published >= full or table.has_duplicate or not self._settings.caches_prefixes:
            return
        for key in self._keys(sequence, range(table.published, full)):
            is_new = self._pool.publish(table.blocks[table.published - table.first], key)
            table.published += 1
            if not is_new and self.caches_every_position:
                table.has_duplicate = True
                return

    def advance(self, sequence: Sequence) -> None:
        self.publish(sequence)

    def end_draft(self, sequence: Sequence) -> None:
        self._release_from(self.tables[sequence], ceil_div(sequence.computed, self._block_tokens))

    def release(self, sequence: Sequence) -> None:
        self.publish(sequence)
        super().release(sequence)

    def _release_from(self, table: BlockTable, index: int) -> None:
        if blocks := table.blocks[index - table.first :]:
            self._pool.release(blocks)
            del table.blocks[index - table.first :]
