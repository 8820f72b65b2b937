"""The interface between the coordinator and the manager of one cache group."""

from abc import ABC, abstractmethod
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.engine.scheduling.cache.block_pool import BlockPool
from plimsoll_router.engine.scheduling.cache.prefixes import block_keys
from plimsoll_router.engine.scheduling.sequence import Sequence
from plimsoll_router.engine.scheduling.step import Step


class CacheSettings(NamedTuple):
    block_tokens: int
    step_tokens: int
    caches_prefixes: bool


@dataclass(slots=True)
class BlockTable:
    """The blocks that a running sequence holds in one group."""

    blocks: list[int] = field(default_factory=list)
    first: int = 0  # the logical index of blocks[0]; above 0 once a window has moved on
    published: int = 0  # blocks before this index have been offered to the prefix cache
    # Whether it computed a block that another running sequence had already put in the prefix cache.
    # From then on it neither reads from the prefix cache nor adds to it: see full.py.
    has_duplicate: bool = False


class GroupHit(NamedTuple):
    """What a waiting sequence would get in one group if it started now."""

    # From the prefix cache.
    blocks: list[int]
    # Those of them that it would still hold at the end of its prefill.
    kept: list[int]
    # The most pages that it would take from the pool's available ones during its prefill.
    pages_to_take: int


class Manager(ABC):
    # Whether every prefix of a cached prefix is cached too.
    caches_every_position = False
    # Whether a sequence can go back a few tokens. If not, a draft takes a block of its own.
    can_rewind = True

    def __init__(
        self, group: pb.CacheGroup, first_table: int, pool: BlockPool, settings: CacheSettings
    ) -> None:
        self.group, self.pages_per_block = group, group.pages_per_block
        self.tables: dict[Sequence, BlockTable] = {}
        self._first_table, self._pool, self._settings = first_table, pool, settings
        self._block_tokens = settings.block_tokens
        self._table_numbers = array("i", range(first_table, first_table + group.pages_per_block))
        self._key_prefix = first_table.to_bytes(2)

    # Finding blocks.

    @abstractmethod
    def needed_at(self, tokens: int) -> range:
        """The indexes of the blocks that a sequence needs to continue after `tokens` tokens."""

    @abstractmethod
    def longest_prefix(self, sequence: Sequence, blocks: int) -> int:
        """The longest prefix cache hit in this group, in blocks, up to a limit of `blocks`."""

    @abstractmethod
    def find(self, sequence: Sequence, tokens: int) -> list[int]:
        """The cached blocks among those that the sequence lacks to continue after `tokens`."""

    @abstractmethod
    def look_up(self, sequence: Sequence, tokens: int) -> GroupHit:
        """What a waiting sequence would reuse and allocate if it skipped `tokens` tokens."""

    @abstractmethod
    def held_at(self, sequence: Sequence, tokens: int) -> BlockTable | None:
        """The blocks that it needs to continue after `tokens`, or None if it has freed some."""

    # Counting pages.

    @abstractmethod
    def pages_to_add(self, sequence: Sequence, tokens: int) -> int:
        """How many more pages a running sequence needs to reach `tokens` tokens in this step."""

    @abstractmethod
    def pages_to_prefill(self, sequence: Sequence) -> int:
        """How many pages the rest of its prefill adds, apart from `pages_for_chunk`."""

    def pages_for_chunk(self, sequence: Sequence) -> int:
        """The extra pages that one prefill chunk takes, and frees once its step is planned."""
        return 0

    @abstractmethod
    def pages_to_decode(self, sequence: Sequence, blocks: int) -> int:
        """How many pages it adds when it decodes `blocks` more blocks of tokens."""

    def own_pages(self, sequence: Sequence) -> int:
        """How many of the sequence's pages no other sequence shares."""
        ref_counts = list(map(self._pool.ref_counts.__getitem__, self.tables[sequence].blocks))
        return ref_counts.count(1) * self.pages_per_block

    def pages_freed_by(self, victims: list[Sequence], kept: list[int]) -> Iterator[int]:
        """Yield the pages that each victim frees if preempted in this order, except in `kept`."""
        gone, ref_counts, excluded = Counter[int](), self._pool.ref_counts, set(kept)
        for victim in victims:
            blocks = [block for block in self.tables[victim].blocks if block not in excluded]
            gone.update(blocks)
            yield sum(gone[block] == ref_counts[block] for block in blocks) * self.pages_per_block

    # Changing tables.

    @abstractmethod
    def skip_to(self, sequence: Sequence, tokens: int, found: list[int], step: Step) -> list[int]:
        """Make the sequence's table continue after `tokens` tokens, using the `found` blocks.

        The caller has taken references to those. Return the new blocks that swap has to fill.
        """

    def chunk_length(self, sequence: Sequence, longest: int) -> int:
        """How many tokens the sequence may prefill in this step."""
        return longest

    @abstractmethod
    def grow(self, sequence: Sequence, tokens: int, step: Step) -> None:
        """Take the pages that `pages_to_add` counted."""

    @abstractmethod
    def publish(self, sequence: Sequence) -> None:
        """Add the full blocks of the chunk that has just been planned to the prefix cache."""

    def advance(self, sequence: Sequence) -> None:  # noqa: B027
        """Between a sequence's steps, cache its full blocks and free those behind its window."""

    def begin_draft(self, sequence: Sequence) -> None:  # noqa: B027
        """Before a step with a draft, take what lets the sequence go back to where it is."""

    @abstractmethod
    def end_draft(self, sequence: Sequence) -> None:
        """After that step, keep only the blocks that are for its computed tokens."""

    def finish_plan(self, step: Step) -> None:  # noqa: B027
        """Make optional allocations, now that every sequence in the step has its pages."""

    def end_step(self, step: Step) -> None:  # noqa: B027
        """Free the blocks that only this step reads. No more pages are allocated for it."""

    def release(self, sequence: Sequence) -> None:
        self._pool.release(self.tables.pop(sequence).blocks)

    def audit(self) -> None:  # noqa: B027
        """Assert the manager's invariants."""

    def _keys(self, sequence: Sequence, indexes: range) -> Iterator[bytes]:
        return block_keys(sequence, indexes, self._block_tokens, self._key_prefix)

    def _write_entry(self, sequence: Sequence, index: int, block: int, step: Step) -> None:
        """Put a block in the shards' block tables. A group has a table for each page of a block."""
        slot = sequence.slot
        assert slot is not None
        if self.pages_per_block == 1:
            step.table_writes[slot].fromlist([self._first_table, slot, index, block])
            return
        writes = array("i", (0, slot, index, 0)) * self.pages_per_block
        writes[0::4], writes[3::4] = self._table_numbers, array("i", self._pool.pages(block))
        step.table_writes[slot] += writes
