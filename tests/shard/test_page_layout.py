"""Where `lay_out_pages` puts each layer's cache, and how much of the pages that leaves unused."""

import random
from collections import defaultdict
from itertools import pairwise

import pytest

from plimsoll_proto import shard_pb2 as pb
from plimsoll_shard.spec.cache import PART_ALIGNMENT, Cache, kv_cache, lay_out_pages
from plimsoll_shard.spec.partition import all_ranks
from tests.support.real_caches import REAL_MODELS, caches_by_rank


def waste(caches, layout):
    """For each group, the share of its blocks that holds nothing."""
    used = [0] * len(layout.groups)
    for cache, layer in zip(caches, layout.layers, strict=True):
        used[layer.group] += sum(cache.parts)
    return [
        1 - size / (group.pages_per_block * layout.page_bytes)
        for size, group in zip(used, layout.groups, strict=True)
    ]


def random_model(pick):
    """A few kinds of layer in any order, on ranks that may have unequal numbers of heads."""
    ranks = all_ranks(pick.randint(1, 8))

    def attention():
        heads, size = pick.randint(1, 12), pick.choice([8, 40, 64, 128, 256])
        item, window = pick.choice([1, 2, 4]), pick.choice([0, 0, 128, 1024])
        return [
            kv_cache(len(r.share_heads(8 * heads, heads)[1]), size, item, window) for r in ranks
        ]

    def recurrent():
        heads, size, extra = pick.randint(8, 24), pick.randint(1, 70_000), pick.randint(1, 4000)
        counts = [len(rank.share(heads)) for rank in ranks]
        return [Cache(pb.CACHE_KIND_STATE, (*count * [size], count * extra)) for count in counts]

    kinds = [pick.choice([attention, attention, recurrent])() for _ in range(pick.randint(1, 4))]
    return list(zip(*pick.choices(kinds, k=pick.randint(1, 16)), strict=True))


def test_parts_lie_inside_their_pages_without_overlap_and_all_ranks_have_the_same_groups():
    for seed in range(300):
        model = random_model(random.Random(seed))
        layouts = lay_out_pages(model)
        for caches, layout in zip(model, layouts, strict=True):
            assert layout.groups == layouts[0].groups, seed
            assert layout.page_bytes % PART_ALIGNMENT == 0, seed
            pages = defaultdict(list)
            for cache, layer in zip(caches, layout.layers, strict=True):
                group = layout.groups[layer.group]
                assert (group.kind, group.window) == (cache.kind, cache.window), seed
                for size, (page, offset) in zip(cache.parts, layer.parts, strict=True):
                    assert 0 <= page < group.pages_per_block, seed
                    assert offset % PART_ALIGNMENT == 0, seed
                    assert 0 <= offset <= layout.page_bytes - size, seed
                    pages[layer.group, page].append((offset, offset + size))
            for extents in pages.values():
                assert all(a[1] <= b[0] for a, b in pairwise(sorted(extents))), seed
            if layout is layouts[0]:  # it has the most heads, and no page of a block is empty there
                assert len(pages) == sum(each.pages_per_block for each in layout.groups), seed


def test_a_model_with_one_kind_of_cache_has_one_page_in_a_block_and_wastes_nothing():
    caches = 32 * [kv_cache(8, 128, 2)]
    (layout,) = lay_out_pages([caches])
    assert ([each.pages_per_block for each in layout.groups], waste(caches, layout)) == ([1], [0])


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
@pytest.mark.parametrize("model", REAL_MODELS)
def test_kinds_of_different_sizes_waste_little_of_their_pages(model, ranks):
    by_rank = caches_by_rank(model, ranks)
    for caches, layout in zip(by_rank, lay_out_pages(by_rank), strict=True):
        assert max(waste(caches, layout)) < 0.04
    blocks = [each.pages_per_block for each in layout.groups]
    print(f"{layout.page_bytes} bytes a page, {blocks} a block, {max(waste(caches, layout)):.1%}")
