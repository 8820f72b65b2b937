"""The blocks of the KV cache. Each is free, kept for the prefix cache, or held by sequences."""

from collections import Counter, OrderedDict
from itertools import pairwise


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        self._free = list(reversed(range(size)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    @property
    def held(self) -> int:
        return self.size - self.available

    def holders(self, block: int) -> int:
        return self._holders[block]

    def find(self, digest: bytes) -> int | None:
        return self._by_digest.get(digest)

    def take(self) -> int:
        if self._free:
            block = self._free.pop()
        else:
            block, _ = self._cached.popitem(last=False)
            del self._by_digest[self._digests.pop(block)]
        self._holders[block] = 1
        return block

    def share(self, block: int) -> None:
        """Hold a block that `find` gave."""
        self._holders[block] += 1
        if self._holders[block] == 1:
            del self._cached[block]

    def touch(self, blocks: list[int]) -> None:
        """Mark cached blocks that nobody holds as just used, so that they are evicted last."""
        for block in reversed(blocks):
            self._cached.move_to_end(block)

    def publish(self, block: int, digest: bytes) -> bool:
        """Let others find a held block, unless one with the same tokens is held already."""
        twin = self._by_digest.get(digest, block)
        if twin != block:
            if self._holders[twin]:
                return False
            del self._cached[twin], self._digests[twin]
            self._free.append(twin)
        self._by_digest[digest], self._digests[block] = block, digest
        return True

    def release(self, blocks: list[int]) -> None:
        # The last goes first, and so is evicted first: it is no use without those before it.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] > 0:
                continue
            if block in self._digests:
                self._cached[block] = None
            else:
                self._free.append(block)

    def audit(self, tables: list[list[int]]) -> None:
        """Check the pool against the block tables of all running sequences."""
        holders = Counter(block for table in tables for block in table)
        assert sorted([*self._free, *self._cached, *holders]) == list(range(self.size))
        assert self._holders == [holders[block] for block in range(self.size)]
        for table in tables:
            assert all(holders[block] >= holders[later] for block, later in pairwise(table))
        assert self._by_digest == {digest: block for block, digest in self._digests.items()}
        assert self._cached.keys() == self._digests.keys() - holders.keys()
