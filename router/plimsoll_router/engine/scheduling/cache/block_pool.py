"""The pool's pages, and the blocks that are made of them.

A block is one or more pages from anywhere in the pool, and is named by its first page. Each page is
free, or in a block that sequences hold, or in one that only the prefix cache keeps.

To "publish" a block is to add it to the prefix cache under its hash. A published block whose
reference count falls to 0 stays there until it is evicted, least recently used first.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.available = size  # pages that are free, or that eviction would free
        self.ref_counts = [0] * size  # by block
        self._free = list(reversed(range(size)))
        self._pages: dict[int, list[int]] = {}  # only of the blocks that have several
        # The published blocks that no sequence holds, in order of eviction.
        self._cached: OrderedDict[int, None] = OrderedDict()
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
        """Allocate a block of `pages` pages, evicting if need be. Its reference count is 1."""
        free = self._free
        while len(free) < pages:
            self._evict(next(iter(self._cached)))
        block = free.pop()
        if pages > 1:
            self._pages[block] = [block, *free[1 - pages :]]
            del free[1 - pages :]
        self.ref_counts[block], self._is_useful[block] = 1, False
        self.available -= pages
        return block

    def share(self, blocks: list[int]) -> None:
        """Take a reference to each of the blocks that `find` returned."""
        for block in blocks:
            self.ref_counts[block] += 1
            self._is_useful[block] = True
            if self.ref_counts[block] == 1:
                del self._cached[block]
                self.available -= len(self._pages[block]) if block in self._pages else 1

    def publish(self, block: int, key: bytes) -> bool:
        """Add a held block to the prefix cache. Return False if another held block has its key."""
        twin = self._by_key.get(key, block)
        if twin != block:
            if self.ref_counts[twin]:
                return False
            self._is_useful[block] = self._is_useful[twin]
            self._evict(twin)
        self._by_key[key], self._keys[block] = block, key
        return True

    def release(self, blocks: list[int], is_useful: bool = True) -> None:
        """Drop a reference to each block. A published block stays in the prefix cache.

        It goes to the front of the eviction order if `is_useful` is False and it was never reused.
        """
        # Later blocks are released first, and so evicted first. They are useless without the blocks
        # before them.
        for block in reversed(blocks):
            self.ref_counts[block] -= 1
            self._is_useful[block] |= is_useful
            if self.ref_counts[block] > 0:
                continue
            self.available += len(self._pages[block]) if block in self._pages else 1
            if block not in self._keys:
                self._free += self._pages.pop(block, [block])
                continue
            self._cached[block] = None
            if not self._is_useful[block]:
                self._cached.move_to_end(block, last=False)

    def evict_last(self, blocks: list[int]) -> None:
        """Move the unreferenced ones of these blocks to the end of the eviction order (a touch)."""
        for block in reversed(blocks):
            if block in self._cached:
                self._cached.move_to_end(block)

    def evict_first(self, blocks: list[int]) -> None:
        """Move the unreferenced ones of these blocks to the front of the eviction order."""
        for block in blocks:
            if block in self._cached:
                self._cached.move_to_end(block, last=False)

    def audit(self, held: list[int]) -> None:
        """Check the pool against the blocks in the tables of all running sequences."""
        ref_counts = Counter(held)
        others = [page for pages in self._pages.values() for page in pages[1:]]
        assert sorted([*self._free, *self._cached, *ref_counts, *others]) == list(range(self.size))
        assert self.held == sum(len(self._pages.get(block) or [block]) for block in ref_counts)
        assert sum(self.ref_counts) == len(held)
        assert list(map(self.ref_counts.__getitem__, ref_counts)) == list(ref_counts.values())
        assert self._by_key == dict(zip(self._keys.values(), self._keys, strict=True))
        assert self._cached.keys() == self._keys.keys() - ref_counts.keys()

    def _evict(self, block: int) -> None:
        del self._cached[block], self._by_key[self._keys.pop(block)]
        self._free += self._pages.pop(block, [block])
