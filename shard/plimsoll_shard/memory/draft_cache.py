"""The size and the block tables of a draft model's KV cache. Importing this does not load torch.

Each slot owns its pages for good, so the tables are written once and the router allocates nothing.

A recurrent state cannot go back, so a slot has two: one for its confirmed tokens, and one that runs
ahead with the draft. A forward pass chooses which it reads and writes by the row of the block
tables that it uses. The rows of a slot differ in nothing else.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Self

from plimsoll_proto import shard_pb2 as pb
from plimsoll_shard.config import Demand
from plimsoll_shard.spec.cache import PageLayout
from plimsoll_shard.spec.model import ModelSpec

# Tokens that are further back help a small model little, and would slow its prefill and its steps.
_CONTEXT = 2048
# The states that each row reads and writes: for confirmed tokens, for the first drafted token, and
# for the later ones.
_STATES_BY_ROW = (0, 0), (0, 1), (1, 1)


@dataclass(frozen=True)
class DraftCacheLayout:
    page_layout: PageLayout
    slots: int
    context: int

    @classmethod
    def of(cls, draft: ModelSpec, dtype: str, demand: Demand) -> Self:
        context = min(_CONTEXT, draft.max_positions, demand.longest_context)
        return cls(draft.page_layouts(1, dtype)[0], demand.draft_slots, context)

    @property
    def padding_row(self) -> int:
        """The last row of the tables, which is for the tokens that pad a CUDA graph's batch."""
        return self.slots * len(_STATES_BY_ROW)

    @property
    def pool_bytes(self) -> int:
        layout = self.page_layout
        widths = zip(layout.groups, layout.table_widths(self.context), strict=True)
        slot_pages = sum(group.pages_per_block * width for group, width in widths)
        return (self.slots * slot_pages + layout.padding_pages) * layout.page_bytes

    @property
    def nbytes(self) -> int:
        return self.pool_bytes + self.page_layout.table_bytes(self.padding_row + 1, self.context)

    def describe(self) -> pb.DraftCache:
        has_state = any(group.kind == pb.CACHE_KIND_STATE for group in self.page_layout.groups)
        return pb.DraftCache(slots=self.slots, context=self.context, can_rewind=not has_state)

    def row(self, slot: int, drafted: int) -> int:
        """The row for a forward pass of the slot's `drafted`-th drafted token, or 0 for others."""
        return slot * len(_STATES_BY_ROW) + min(drafted, len(_STATES_BY_ROW) - 1)

    def table_entries(self) -> Iterator[tuple[int, int, int, int]]:
        """Each is a table, a row, an index and a page. A sliding window keeps all its blocks."""
        layout, unused_pages = self.page_layout, count()
        widths = zip(layout.groups, layout.table_widths(self.context), strict=True)
        tables = [(each.kind, width) for each, width in widths for _ in range(each.pages_per_block)]
        for slot in range(self.slots):
            for table, (kind, width) in enumerate(tables):
                pages = [next(unused_pages) for _ in range(width)]
                for drafted, states in enumerate(_STATES_BY_ROW):
                    blocks = states if kind == pb.CACHE_KIND_STATE else range(width)
                    for index, block in enumerate(blocks):
                        yield table, self.row(slot, drafted), index, pages[block]
