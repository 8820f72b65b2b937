"""The KV cache manager: it allocates and frees a sequence's blocks in every cache group.

A cache group is the layers that have the same kind of cache. A block is what those layers keep for
`block_tokens` tokens, and takes one or more of the pool's equal pages. Blocks of different groups
differ in size, so the rest of the scheduler counts only pages. A block is newly allocated, found in
the prefix cache or swapped in.

Shards run plans in order, so a block may be reallocated while steps that use it are in flight.
"""

from collections.abc import Iterator
from typing import NamedTuple

from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.cache_groups import pages_for_sequence, pages_per_token_block
from plimsoll_router.engine.scheduling.cache.block_pool import BlockPool
from plimsoll_router.engine.scheduling.cache.branch_points import BranchPoints
from plimsoll_router.engine.scheduling.cache.full import FullManager
from plimsoll_router.engine.scheduling.cache.manager import (
    BlockTable,
    CacheSettings,
    GroupHit,
    Manager,
)
from plimsoll_router.engine.scheduling.cache.state import StateManager
from plimsoll_router.engine.scheduling.cache.swap import SwapSpace
from plimsoll_router.engine.scheduling.cache.window import WindowManager
from plimsoll_router.engine.scheduling.sequence import Sequence
from plimsoll_router.engine.scheduling.step import Step

_MANAGERS: dict[int, type[Manager]] = {
    pb.CACHE_KIND_FULL: FullManager,
    pb.CACHE_KIND_WINDOW: WindowManager,
    pb.CACHE_KIND_STATE: StateManager,
}


class CacheHit(NamedTuple):
    """What a waiting sequence would get if it started now."""

    # How many tokens it would not have to compute, thanks to the prefix cache or to swap.
    tokens: int
    # The most pages that it would take from the pool's available ones during its prefill.
    pages_to_take: int
    groups: list[GroupHit]


class CacheCoordinator:
    def __init__(self, capacity: pb.Capacity, step_tokens: int, caches_prefixes: bool) -> None:
        self.block_tokens = capacity.block_tokens
        self.pool = BlockPool(capacity.pages)
        self._groups = list(capacity.cache_groups)
        self._step_tokens, self._caches_prefixes = step_tokens, caches_prefixes
        assert self._groups, "a model has at least one cache group"
        assert self.peak_pages(capacity.max_total_tokens) <= capacity.pages, "the pool is too small"
        self.pages_per_token_block = pages_per_token_block(self._groups)

        settings = CacheSettings(self.block_tokens, step_tokens, caches_prefixes)
        self.managers: list[Manager] = []
        for group in self._groups:
            first_table = sum(each.pages_per_block for each in self.managers)
            self.managers.append(_MANAGERS[group.kind](group, first_table, self.pool, settings))
        self.swap = SwapSpace(capacity.swap_pages, self.pool, self.managers)
        self.can_rewind = all(each.can_rewind for each in self.managers)
        # What a sequence with a draft takes, apart from the blocks for its tokens.
        self.pages_per_draft = sum(e.pages_per_block for e in self.managers if not e.can_rewind)
        # "Dense" groups (full attention) can resume from the prefix cache after any block. "Sparse"
        # groups (sliding windows and recurrent states) can do so only at some positions.
        self._dense = [each for each in self.managers if each.caches_every_position]
        self._sparse = [each for each in self.managers if not each.caches_every_position]
        self.branch_points: BranchPoints | None = None
        if caches_prefixes and self._sparse:
            self.branch_points = BranchPoints(capacity.pages, self.block_tokens)

    # Counting pages.

    def peak_pages(self, tokens: int) -> int:
        """The most pages that a sequence holds at any time while it grows to `tokens` tokens."""
        return pages_for_sequence(self._groups, self.block_tokens, tokens, self._step_tokens)

    def look_up(self, sequence: Sequence) -> CacheHit:
        """Find what a waiting sequence can reuse. Its cached blocks are marked as just used."""
        tokens = max(self._cached_prefix(sequence), sequence.swapped_tokens)
        groups, pages = [], 0
        for manager in self.managers:
            groups.append(hit := manager.look_up(sequence, tokens))
            pages += hit.pages_to_take
            # Otherwise a preempted sequence's blocks would be evicted before those of sequences
            # that have finished since.
            self.pool.evict_last(hit.blocks)
        return CacheHit(tokens, pages, groups)

    def pages_to_add(self, sequence: Sequence, tokens: int) -> int:
        """How many more pages a running sequence needs to reach `tokens` tokens in this step."""
        pages = 0
        for manager in self.managers:
            pages += manager.pages_to_add(sequence, tokens)
        return pages

    def pages_to_prefill(self, sequences: list[Sequence]) -> int:
        """How many more pages these sequences need to finish their prefills.

        A window group needs extra pages while it computes a chunk. The sequences share one token
        budget, so only the largest of those extras is counted.
        """
        pages = chunk = 0
        for sequence in sequences:
            for manager in self.managers:
                pages += manager.pages_to_prefill(sequence)
            if self._sparse:
                chunk = max(chunk, sum(each.pages_for_chunk(sequence) for each in self._sparse))
        return pages + chunk

    def blocks_to_decode(self, sequence: Sequence, steps: int) -> int:
        """The most new blocks that the sequence starts in its next `steps` decode steps."""
        now, size = sequence.computed, self.block_tokens
        if sequence.is_prefilling or not now:
            now = sequence.confirmed
        later = now + steps if now + steps < sequence.max_computed else sequence.max_computed
        # This is ceil(later / size) - ceil(now / size), without the function calls.
        return -now // size - -later // size if later > now else 0

    def pages_to_decode(self, sequence: Sequence, steps: int) -> int:
        """By how many pages the sequence is expected to grow in its next `steps` decode steps."""
        pages = 0
        if blocks := self.blocks_to_decode(sequence, steps):
            for manager in self.managers:
                pages += manager.pages_to_decode(sequence, blocks)
        return pages

    def own_pages(self, sequence: Sequence) -> int:
        """The pages that a running sequence does not share, plus those that its prefill adds."""
        pages = 0
        for manager in self.managers:
            pages += manager.own_pages(sequence) + manager.pages_to_prefill(sequence)
        return pages

    def pages_freed_by(self, victims: list[Sequence], hit: CacheHit) -> Iterator[int]:
        """Yield the pages that each victim frees, if they are preempted in this order.

        Blocks that `hit` would keep using are not counted as freed.
        """
        by_group = [
            manager.pages_freed_by(victims, group.kept)
            for manager, group in zip(self.managers, hit.groups, strict=True)
        ]
        return map(sum, zip(*by_group, strict=True))

    # Allocating and freeing blocks.

    def start(self, sequence: Sequence, hit: CacheHit, step: Step) -> None:
        if self.branch_points and not sequence.ever_computed:
            self.branch_points.choose(sequence)
        for manager, group in zip(self.managers, hit.groups, strict=True):
            manager.tables[sequence] = BlockTable()
            # Reference every group's hits first, or one group's allocations could evict another's.
            self.pool.share(group.blocks)
        if hit.tokens:
            self._skip_to(sequence, hit.tokens, [group.blocks for group in hit.groups], step)
        self.swap.release(sequence)

    def catch_up(self, sequence: Sequence, step: Step) -> None:
        """Skip the part of a running prefill that has entered the prefix cache since it started."""
        if (tokens := self._cached_prefix(sequence)) > sequence.computed:
            found = [manager.find(sequence, tokens) for manager in self.managers]
            for blocks in found:
                self.pool.share(blocks)
            self._skip_to(sequence, tokens, found, step)

    def chunk_length(self, sequence: Sequence, longest: int) -> int:
        """How many tokens the sequence may prefill in this step. If 0, it waits for the next."""
        for manager in self._sparse:
            longest = manager.chunk_length(sequence, longest)
        return longest

    def grow(self, sequence: Sequence, tokens: int, step: Step) -> None:
        """Take the pages that `pages_to_add` counted."""
        for manager in self.managers:
            manager.grow(sequence, tokens, step)

    def publish(self, sequence: Sequence) -> None:
        """Add the full blocks of the chunk that has just been planned to the prefix cache."""
        for manager in self.managers:
            manager.publish(sequence)

    def advance(self, sequence: Sequence) -> None:
        """Between a sequence's steps, cache its full blocks and free those behind its window."""
        for manager in self.managers:
            manager.advance(sequence)

    def begin_draft(self, sequence: Sequence) -> None:
        """Take `pages_per_draft` pages, for the state that a step with a draft writes."""
        for manager in self.managers:
            manager.begin_draft(sequence)

    def end_draft(self, sequence: Sequence) -> None:
        """After that step, keep only the blocks that are for its computed tokens."""
        for manager in self.managers:
            manager.end_draft(sequence)

    def swap_out(self, sequence: Sequence, step: Step) -> int:
        """Swap out the sequence's blocks, or a prefix if not all fit. Return the pages copied."""
        room = self.swap.available // max(1, self.pages_per_token_block) * self.block_tokens
        copies = len(step.plan.swap_out)
        for tokens in sequence.computed, room:
            if 0 < tokens <= sequence.computed and self.swap.swap_out(sequence, tokens, step):
                break
        return len(step.plan.swap_out) - copies

    def release(self, sequence: Sequence) -> None:
        """Take back its blocks in the pool. What it has in swap stays there."""
        # Windows and states go first, and so are evicted first: they serve only one position.
        for manager in *self._sparse, *self._dense:
            manager.release(sequence)
        sequence.computed, sequence.digests = 0, bytearray()

    def end_step(self, step: Step) -> None:
        """Call it once the step has all its tokens, and before it is sealed."""
        for manager in self._sparse:
            manager.finish_plan(step)
        for manager in self._sparse:
            manager.end_step(step)
        self.swap.end_step()

    def audit(self, running: list[Sequence]) -> None:
        held = []
        for manager in self.managers:
            assert manager.tables.keys() == set(running)
            manager.audit()
            for table in manager.tables.values():
                held += table.blocks
        self.pool.audit(held)

    def _cached_prefix(self, sequence: Sequence) -> int:
        """The longest prefix, in tokens, that the prefix cache can supply in every group."""
        blocks = sequence.reusable_tokens // self.block_tokens
        if not self._caches_prefixes or blocks * self.block_tokens <= sequence.computed:
            return 0
        for manager in self._dense:
            blocks = manager.longest_prefix(sequence, blocks)
        # If one sparse group shortens the prefix, another may have nothing cached at the new end.
        # So repeat until they all agree.
        agreed = None
        while self._sparse and blocks != agreed:
            agreed = blocks
            for manager in self._sparse:
                blocks = manager.longest_prefix(sequence, blocks)
        return blocks * self.block_tokens

    def _skip_to(self, sequence: Sequence, tokens: int, found: list[list[int]], step: Step) -> None:
        for group, (manager, blocks) in enumerate(zip(self.managers, found, strict=True)):
            if new := manager.skip_to(sequence, tokens, blocks, step):
                self.swap.swap_in(sequence, group, new, step)
        reused = min(tokens, len(sequence.prompt)) - sequence.ever_computed
        sequence.cached_tokens += max(0, reused)
        sequence.computed, sequence.ever_computed = tokens, max(tokens, sequence.ever_computed)
