"""Pools for a scheduler that has no real shard."""

from plimsoll_proto import shard_pb2 as pb


def full(pages_per_block=1):
    return pb.CacheGroup(kind=pb.CACHE_KIND_FULL, pages_per_block=pages_per_block)


def window(tokens, pages_per_block=1):
    return pb.CacheGroup(kind=pb.CACHE_KIND_WINDOW, window=tokens, pages_per_block=pages_per_block)


def state(pages_per_block=1):
    return pb.CacheGroup(kind=pb.CACHE_KIND_STATE, pages_per_block=pages_per_block)


def pool_of(pages, max_total_tokens, groups=None, block_tokens=32, swap_pages=0):
    """By default it has one full group, so that a page is a block."""
    return pb.Capacity(
        block_tokens=block_tokens,
        pages=pages,
        swap_pages=swap_pages,
        max_total_tokens=max_total_tokens,
        cache_groups=groups or [full()],
    )
