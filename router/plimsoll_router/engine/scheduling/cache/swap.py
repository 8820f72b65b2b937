"""Host memory for the blocks of preempted sequences."""

from typing import NamedTuple

from plimsoll_router.engine.scheduling.cache.block_pool import BlockPool
from plimsoll_router.engine.scheduling.cache.manager import Manager
from plimsoll_router.engine.scheduling.sequence import Sequence
from plimsoll_router.engine.scheduling.step import Step


class _Copy(NamedTuple):
    """The host copy of consecutive blocks of one cache group."""

    first: int  # the index of the first block
    host_pages: list[int]


class SwapSpace:
    def __init__(self, size: int, pool: BlockPool, managers: list[Manager]) -> None:
        self._size, self._pool, self._managers = size, pool, managers
        self._free = list(range(size))
        # Host pages freed in this step. A shard runs a step's swap-outs before its swap-ins, so
        # reusing one of these in the same step could overwrite it before it is read.
        self._released: list[int] = []
        self._copies: dict[Sequence, list[_Copy]] = {}

    @property
    def available(self) -> int:
        return len(self._free)

    @property
    def held(self) -> int:
        return self._size - len(self._free) - len(self._released)

    def swap_out(self, sequence: Sequence, tokens: int, step: Step) -> bool:
        """Swap out the blocks needed to continue after `tokens`. Return False if it cannot."""
        tables, room = [], len(self._free)
        for manager in self._managers:
            table = manager.held_at(sequence, tokens)
            if table is None or (room := room - len(table.blocks) * manager.pages_per_block) < 0:
                return False
            tables.append(table)
        copies = self._copies[sequence] = []
        for table in tables:
            copies.append(_Copy(table.first, []))
            for block in table.blocks:
                for page in self._pool.pages(block):
                    copies[-1].host_pages.append(host_page := self._free.pop())
                    step.plan.swap_out.add(device_page=page, host_page=host_page)
        sequence.swapped_tokens = tokens
        return True

    def swap_in(self, sequence: Sequence, group: int, blocks: list[int], step: Step) -> None:
        """Fill `blocks`, the last that it needs in a group. The prefix cache supplied the rest."""
        manager, copy = self._managers[group], self._copies[sequence][group]
        start = manager.needed_at(sequence.swapped_tokens).stop - len(blocks) - copy.first
        pages = [page for block in blocks for page in self._pool.pages(block)]
        host_pages = copy.host_pages[start * manager.pages_per_block :]
        for page, host_page in zip(pages, host_pages, strict=True):
            step.plan.swap_in.add(device_page=page, host_page=host_page)

    def rewind(self, sequence: Sequence, tokens: int) -> None:
        """Drop what is swapped out beyond `tokens` tokens, or all if a group cannot rewind."""
        if sequence.swapped_tokens <= tokens:
            return
        if not (tokens and all(each.can_rewind for each in self._managers)):
            self.release(sequence)
            return
        sequence.swapped_tokens = tokens
        for manager, copy in zip(self._managers, self._copies[sequence], strict=True):
            kept = (manager.needed_at(tokens).stop - copy.first) * manager.pages_per_block
            self._released += copy.host_pages[kept:]
            del copy.host_pages[kept:]

    def release(self, sequence: Sequence) -> None:
        for copy in self._copies.pop(sequence, ()):
            self._released += copy.host_pages
        sequence.swapped_tokens = 0

    def end_step(self) -> None:
        self._free += self._released
        self._released.clear()
