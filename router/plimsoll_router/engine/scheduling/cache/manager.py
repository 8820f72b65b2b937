"""What the coordinator asks of the manager of each cache group."""

from abc import ABC, abstractmethod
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
    first: int = 0  # the index of blocks[0] in the sequence
    published: int = 0  # blocks before this index have been offered to the prefix cache
    has_duplicate: bool = False  # of a block that another sequence has published


class GroupHit(NamedTuple):
    """What a waiting sequence would get in one group if it started now."""

    # From the prefix cache.
    blocks: list[int]
    # Those of them that it would still hold at the end of its prefill.
    kept: list[int]
    # By how many the pool's available pages would fall during its prefill, at most.
    pages_to_take: int


class Manager(ABC):
    # Whether every prefix of a cached prefix is cached too.
    caches_every_position = False
    # Whether a sequence can go back a few tokens, as it must after a rejected draft.
    can_rewind = True

    def __init__(
        self, group: pb.CacheGroup, first_table: int, pool: BlockPool, settings: CacheSettings
    ) -> None:
        self.group, self.pages_per_block = group, group.pages_per_block
        self.tables: dict[Sequence, BlockTable] = {}
        self._first_table, self._pool, self._settings = first_table, pool, settings
        self._block_tokens = settings.block_tokens
        self._key_prefix = first_table.to_bytes(2)

    # Finding blocks.

    @abstractmethod
    def needed_at(self, tokens: int) -> range:
        """The indexes of the blocks that a sequence needs, to go on after so many tokens."""

    @abstractmethod
    def longest_prefix(self, sequence: Sequence, blocks: int) -> int:
        """The most blocks of tokens, up to so many, that the prefix cache lets a sequence skip."""

    @abstractmethod
    def find(self, sequence: Sequence, tokens: int) -> list[int]:
        """The blocks that it lacks to go on after so many tokens, as far as they are cached."""

    @abstractmethod
    def look_up(self, sequence: Sequence, tokens: int) -> GroupHit:
        """For a waiting sequence that would go on after so many tokens."""

    @abstractmethod
    def held_at(self, sequence: Sequence, tokens: int) -> BlockTable | None:
        """The part of its table that lets it go on after so many tokens, if it still has that."""

    # Counting pages.

    @abstractmethod
    def pages_to_add(self, sequence: Sequence, tokens: int) -> int:
        """For a running sequence to reach so many tokens in this step."""

    @abstractmethod
    def pages_to_prefill(self, sequence: Sequence) -> int:
        """What the rest of its prefill adds, apart from `pages_for_chunk`."""

    def pages_for_chunk(self, sequence: Sequence) -> int:
        """What a chunk of its prefill takes on top, and gives back once the step is planned."""
        return 0

    @abstractmethod
    def pages_to_decode(self, sequence: Sequence, blocks: int) -> int:
        """What it adds when it decodes so many more blocks of tokens."""

    def own_pages(self, sequence: Sequence) -> int:
        """Those that it holds and does not share."""
        ref_counts = list(map(self._pool.ref_counts.__getitem__, self.tables[sequence].blocks))
        return ref_counts.count(1) * self.pages_per_block

    def pages_freed_by(self, victims: list[Sequence], kept: list[int]) -> Iterator[int]:
        """For each victim, what preempting it after those before it frees, apart from `kept`."""
        gone, ref_counts, excluded = Counter[int](), self._pool.ref_counts, set(kept)
        for victim in victims:
            blocks = [block for block in self.tables[victim].blocks if block not in excluded]
            gone.update(blocks)
            yield sum(gone[block] == ref_counts[block] for block in blocks) * self.pages_per_block

    # Changing tables.

    @abstractmethod
    def skip_to(self, sequence: Sequence, tokens: int, found: list[int], step: Step) -> list[int]:
        """Put what `find` gave, which is now held, in its table. Return new blocks for the rest."""

    def chunk_length(self, sequence: Sequence, longest: int) -> int:
        """How many tokens the sequence may prefill in this step."""
        return longest

    @abstractmethod
    def grow(self, sequence: Sequence, tokens: int, step: Step) -> None:
        """Take the pages that `pages_to_add` counted."""

    @abstractmethod
    def publish(self, sequence: Sequence) -> None:
        """Add to the prefix cache what the chunk that has just been planned computes."""

    def advance(self, sequence: Sequence) -> None:  # noqa: B027
        """Between its steps: publish its full blocks, and release those that it has passed."""

    def trim(self, sequence: Sequence) -> None:  # noqa: B027
        """Release the blocks past its computed tokens, which were for rejected drafts."""

    def finish_plan(self, step: Step) -> None:  # noqa: B027
        """Every sequence in the step has the pages that it needs, so the rest are spare."""

    def end_step(self, step: Step) -> None:  # noqa: B027
        """No more pages will be taken for this step, so release those that only it reads."""

    def release(self, sequence: Sequence) -> None:
        self._pool.release(self.tables.pop(sequence).blocks)

    def audit(self) -> None:  # noqa: B027
        """Check what the manager relies on."""

    def _keys(self, sequence: Sequence, indexes: range) -> Iterator[bytes]:
        return block_keys(sequence, indexes, self._block_tokens, self._key_prefix)

    def _write_entry(self, sequence: Sequence, index: int, block: int, step: Step) -> None:
        """Put a block in the shards' tables, of which there is one for each of its pages."""
        slot = sequence.slot
        assert slot is not None
        writes = step.table_writes[slot]
        pages = self._pool.pages(block) if self.pages_per_block > 1 else [block]
        for table, page in enumerate(pages, self._first_table):
            writes += table, slot, index, page
