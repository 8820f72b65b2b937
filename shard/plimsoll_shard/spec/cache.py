"""What a layer keeps between steps, and where in the pool's pages each part of that lies.

Layers with the same kind of cache form a group. One block of a group is the parts of all its
layers, such as 32 tokens of every KV head, laid end to end over as many pages as they need. All
pages are of one size, so any page can serve any group, and there is no ratio to choose.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.cache_groups import STATE_BLOCKS
from plimsoll_proto.sizes import ceil_div, round_up

BLOCK_TOKENS = 32
# The CPU kernels read a head in whole vectors.
HEAD_ALIGNMENT = 16
PART_ALIGNMENT = 256
# A convolution's state has a part for every so many channels, so that no part needs a large page.
CONVOLUTION_CHANNELS = 512
# The types of an 8-bit KV cache, by torch's names for them.
Fp8Type = Literal["float8_e4m3fn", "float8_e5m2"]

# Smaller pages waste less, but each is one more entry that the router and the tables keep.
_TOLERATED_WASTE = 0.04
_MOST_PAGES_FOR_SMALLEST_GROUP = 16


class Cache(NamedTuple):
    """What one layer caches on one rank."""

    kind: "pb.CacheKind.ValueType"
    # The size in bytes of each part of one block. For attention, a part is one KV head's keys and
    # values. A part never spans two pages.
    parts: tuple[int, ...]
    window: int = 0


def kv_cache(kv_heads: int, head_size: int, item_bytes: int, window: int = 0) -> Cache:
    head_bytes = 2 * BLOCK_TOKENS * round_up(head_size, HEAD_ALIGNMENT) * item_bytes
    kind = pb.CACHE_KIND_WINDOW if window else pb.CACHE_KIND_FULL
    return Cache(kind, (head_bytes,) * kv_heads, window)


def latent_cache(size: int, item_bytes: int) -> Cache:
    """One vector for each token, which is both its key and its value."""
    return Cache(pb.CACHE_KIND_FULL, (BLOCK_TOKENS * round_up(size, HEAD_ALIGNMENT) * item_bytes,))


def convolution_parts(channels: int, taps: int) -> tuple[int, ...]:
    """A convolution's state: its last `taps - 1` inputs, in float32."""
    starts = range(0, channels, CONVOLUTION_CHANNELS)
    widths = (round_up(min(CONVOLUTION_CHANNELS, channels - x), HEAD_ALIGNMENT) for x in starts)
    return tuple(4 * (taps - 1) * width for width in widths)


def recurrent_parts(heads: int, key_size: int, value_size: int) -> tuple[int, ...]:
    """A recurrent state: a float32 matrix for each head."""
    return (4 * key_size * round_up(value_size, HEAD_ALIGNMENT),) * heads


class Place(NamedTuple):
    """Where one part lies in each block of its cache group."""

    page: int  # which of the block's pages, and so which of the group's tables
    offset: int  # in bytes


class LayerPlaces(NamedTuple):
    group: int
    parts: tuple[Place, ...]


@dataclass(frozen=True)
class PageLayout:
    """One rank's page layout. All ranks have the same `groups`, as one router allocates for all."""

    page_bytes: int
    groups: tuple[pb.CacheGroup, ...]
    layers: tuple[LayerPlaces, ...]  # one for each layer that has a cache

    def table_widths(self, context: int) -> list[int]:
        """For each group, the entries that one slot has in each of the group's block tables."""
        return [
            STATE_BLOCKS if group.kind == pb.CACHE_KIND_STATE else ceil_div(context, BLOCK_TOKENS)
            for group in self.groups
        ]

    def table_bytes(self, slots: int, context: int) -> int:
        pairs = zip(self.groups, self.table_widths(context), strict=True)
        return 4 * slots * sum(group.pages_per_block * width for group, width in pairs)

    @property
    def padding_pages(self) -> int:
        """The pages that a CUDA graph's padding rows write to: one block, shared by all groups."""
        return max(group.pages_per_block for group in self.groups)


def lay_out_pages(caches_by_rank: Sequence[Sequence[Cache]]) -> list[PageLayout]:
    """Each rank's layout, from the caches of its layers."""
    keys = sorted({(cache.kind, cache.window) for cache in caches_by_rank[0]})
    # Most ranks have the same caches, so each distinct layout is computed once.
    parts_by_rank = {
        tuple(each): _group_parts(each, keys) for each in set(map(tuple, caches_by_rank))
    }
    pages = _choose_pages_per_block(parts_by_rank[tuple(caches_by_rank[0])])
    groups = tuple(
        pb.CacheGroup(kind=kind, window=window, pages_per_block=count)
        for (kind, window), count in zip(keys, pages, strict=True)
    )
    layouts = {}
    for caches, parts in parts_by_rank.items():
        page_bytes = max(map(_least_page_bytes, parts, pages))
        places = [iter(_fill_pages(each, page_bytes)) for each in parts]
        layers = []
        for cache in caches:
            group = keys.index((cache.kind, cache.window))
            layers.append(LayerPlaces(group, tuple(next(places[group]) for _ in cache.parts)))
        layouts[caches] = PageLayout(page_bytes, groups, tuple(layers))
    return [layouts[tuple(caches)] for caches in caches_by_rank]


def _group_parts(caches: Sequence[Cache], keys: Iterable[tuple[int, int]]) -> list[list[int]]:
    return [
        [
            round_up(part, PART_ALIGNMENT)
            for cache in caches
            if (cache.kind, cache.window) == key
            for part in cache.parts
        ]
        for key in keys
    ]


def _choose_pages_per_block(groups: list[list[int]]) -> list[int]:
    """Take the largest page at which every group wastes little, or else the least wasteful."""
    smallest, largest_part = min(groups, key=sum), max(map(max, groups))
    choices = []
    for count in range(1, _MOST_PAGES_FOR_SMALLEST_GROUP + 1):
        page_bytes = max(_least_page_bytes(smallest, count), largest_part)
        pages = [_count_pages(parts, page_bytes) for parts in groups]
        waste = max(1 - sum(p) / (n * page_bytes) for p, n in zip(groups, pages, strict=True))
        if waste <= _TOLERATED_WASTE:
            return pages
        choices.append((waste, pages))
    return min(choices)[1]


def _least_page_bytes(parts: list[int], pages: int) -> int:
    """The smallest page size at which the parts fit in `pages` pages."""
    size = round_up(max(*parts, ceil_div(sum(parts), pages)), PART_ALIGNMENT)
    most = size + max(parts)
    while size < most:
        middle = (size + most) // 2 // PART_ALIGNMENT * PART_ALIGNMENT
        if _count_pages(parts, middle) <= pages:
            most = middle
        else:
            size = middle + PART_ALIGNMENT
    return size


def _count_pages(parts: list[int], page_bytes: int) -> int:
    return max(_fill_pages(parts, page_bytes)).page + 1


def _fill_pages(parts: list[int], page_bytes: int) -> list[Place]:
    """Place the parts in pages, largest first, so that small ones leave no gap in every page."""
    places, page, offset = {}, 0, 0
    for index in sorted(range(len(parts)), key=parts.__getitem__, reverse=True):
        if offset + parts[index] > page_bytes:
            page, offset = page + 1, 0
        places[index] = Place(page, offset)
        offset += parts[index]
    return [places[index] for index in range(len(parts))]
