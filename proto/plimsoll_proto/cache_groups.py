"""How many pages sequences take. The shard sizes the pool by this, and the router relies on it."""

from collections.abc import Iterable

from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.sizes import ceil_div

# A step may read one state and write another, so that the first one can be kept.
STATE_BLOCKS = 2


def pages_for_sequence(
    groups: Iterable[pb.CacheGroup], block_tokens: int, tokens: int, step_tokens: int
) -> int:
    """The most that one sequence holds on its way to so many tokens. A pool has at least that."""
    pages, whole = 0, ceil_div(tokens, block_tokens)
    for group in groups:
        if group.kind == pb.CACHE_KIND_STATE:
            blocks = STATE_BLOCKS
        elif group.kind == pb.CACHE_KIND_WINDOW:
            blocks = min(whole, ceil_div(group.window + step_tokens, block_tokens) + 1)
        else:
            blocks = whole
        pages += blocks * group.pages_per_block
    return pages


def pages_per_token_block(groups: Iterable[pb.CacheGroup]) -> int:
    """What `block_tokens` tokens take in all layers, before any window has passed them."""
    return sum(group.pages_per_block for group in groups if group.kind != pb.CACHE_KIND_STATE)


def pool_tokens(capacity: pb.Capacity) -> int:
    """`max_batch_total_tokens`. It counts on no window giving blocks back, so it is a floor."""
    blocks = capacity.pages // max(1, pages_per_token_block(capacity.cache_groups))
    return max(blocks * capacity.block_tokens, capacity.max_total_tokens)
