"""The pool's pages, and the blocks that are made of them.

A block is one or more pages from anywhere in the pool, and is named by its first page. Each page is
free, or in a block that sequences hold, or in one that only the prefix cache keeps.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.available = size  # pages that are free, or that eviction would free
        self.holders = [0] * size  # by block
        self._free = list(reversed(range(size)))
        self._pages: dict[int, list[int]] = {}  # only of the blocks that have several
        self._cached: OrderedDict[int, None] = OrderedDict()  # the first is evicted first
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        # By block: whether any sequence has reused it, or has released it as worth keeping.
        self._is_useful = bytearray(size)

    @property
    def held(self) -> int:
        return self.size - self.available

    def pages(self, block: int) -> list[int]:
        return self._pages.get(block) or [block]

    def is_published(self, block: int) -> bool:
        return block in self._keys

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks that have these keys, up to the first that is missing."""
        found = []
        for block in map(self._by_key.get, keys):
            if block is None:
                break
            found.append(block)
        return found

    def take(self, pages: int) -> int:
        """Make a block of so many pages, and hold it."""
        free = self._free
        while len(free) < pages:
            self._evict(next(iter(self._cached)))
        block = free.pop()
        if pages > 1:
            self._pages[block] = [block, *free[1 - pages :]]
            del free[1 - pages :]
        self.holders[block], self._is_useful[block] = 1, False
        self.available -= pages
        return block

    def share(self, blocks: list[int]) -> None:
        """Hold blocks that `find` gave."""
        for block in blocks:
            self.holders[block] += 1
            self._is_useful[block] = True
            if self.holders[block] == 1:
                del self._cached[block]
                self.available -= len(self._pages[block]) if block in self._pages else 1

    def publish(self, block: int, key: bytes) -> bool:
        """Let others find a held block, unless a block with the same key is held already."""
        twin = self._by_key.get(key, block)
        if twin != block:
            if self.holders[twin]:
                return False
            self._is_useful[block] = self._is_useful[twin]
            self._evict(twin)
        self._by_key[key], self._keys[block] = block, key
        return True

    def release(self, blocks: list[int], is_useful: bool = True) -> None:
        """A published block stays cached. If it is useful to nobody, it is the next to go."""
        # The last goes first, and so is evicted first: it is no use without those before it.
        for block in reversed(blocks):
            self.holders[block] -= 1
            self._is_useful[block] |= is_useful
            if self.holders[block] > 0:
                continue
            self.available += len(self._pages[block]) if block in self._pages else 1
            if block not in self._keys:
                self._free += self._pages.pop(block, [block])
                continue
            self._cached[block] = None
            if not self._is_useful[block]:
                self._cached.move_to_end(block, last=False)

    def evict_last(self, blocks: list[int]) -> None:
        """Mark as just used those of the blocks that nobody holds."""
        for block in reversed(blocks):
            if block in self._cached:
                self._cached.move_to_end(block)

    def evict_first(self, blocks: list[int]) -> None:
        for block in blocks:
            if block in self._cached:
                self._cached.move_to_end(block, last=False)

    def audit(self, held: list[int]) -> None:
        """Check the pool against the blocks in the tables of all running sequences."""
        holders = Counter(held)
        others = [page for pages in self._pages.values() for page in pages[1:]]
        assert sorted([*self._free, *self._cached, *holders, *others]) == list(range(self.size))
        assert self.held == sum(len(self._pages.get(block) or [block]) for block in holders)
        assert sum(self.holders) == len(held)
        assert list(map(self.holders.__getitem__, holders)) == list(holders.values())
        assert self._by_key == dict(zip(self._keys.values(), self._keys, strict=True))
        assert self._cached.keys() == self._keys.keys() - holders.keys()

    def _evict(self, block: int) -> None:
        del self._cached[block], self._by_key[self._keys.pop(block)]
        self._free += self._pages.pop(block, [block])
