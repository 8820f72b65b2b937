"""How many pages sequences take. The shard sizes the pool by this, and the router relies on it."""

from collections.abc import Collection, Iterable

from plimsoll_proto import MAX_TABLE_WRITES
from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.sizes import ceil_div

# A step may read one state and write another, so that the first one can be kept.
STATE_BLOCKS = 2


def window_blocks(window: int, block_tokens: int, step_tokens: int) -> int:
    """The most that a sequence holds of a window, in a step that computes so many of its tokens.

    That is the window before the block in which the step starts, that block, and the rest.
    """
    return ceil_div(window, block_tokens) + 1 + ceil_div(step_tokens - 1, block_tokens)


def pages_for_sequence(
    groups: Iterable[pb.CacheGroup], block_tokens: int, tokens: int, step_tokens: int
) -> int:
    """The most that one sequence holds on its way to so many tokens. A pool has at least that."""
    pages, whole = 0, ceil_div(tokens, block_tokens)
    for group in groups:
        if group.kind == pb.CACHE_KIND_STATE:
            blocks = STATE_BLOCKS
        elif group.kind == pb.CACHE_KIND_WINDOW:
            blocks = min(whole, window_blocks(group.window, block_tokens, step_tokens))
        else:
            blocks = whole
        pages += blocks * group.pages_per_block
    return pages


def pages_per_token_block(groups: Iterable[pb.CacheGroup]) -> int:
    """What `block_tokens` tokens take in all layers, before any window has passed them."""
    return sum(group.pages_per_block for group in groups if group.kind != pb.CACHE_KIND_STATE)


def pool_tokens(capacity: pb.Capacity) -> int:
    """`max_batch_total_tokens`: the tokens that fit if no window gives any blocks back."""
    blocks = capacity.pages // max(1, pages_per_token_block(capacity.cache_groups))
    return max(blocks * capacity.block_tokens, capacity.max_total_tokens)


def state_tokens(capacity: pb.Capacity) -> int:
    """How many of `pool_tokens` one sequence's recurrent state takes the place of."""
    groups = capacity.cache_groups
    pages = max(1, pages_per_token_block(groups))
    return ceil_div(_state_pages(groups) * capacity.block_tokens, pages)


def sequences_that_fit(capacity: pb.Capacity, tokens: int, step_tokens: int) -> int:
    """How many sequences of this length the pool holds: one in its prefill, the rest decoding."""
    groups, size = capacity.cache_groups, capacity.block_tokens
    spare_states = (STATE_BLOCKS - 1) * _state_pages(groups)
    decoding = pages_for_sequence(groups, size, tokens, 1) - spare_states
    return 1 + (capacity.pages - pages_for_sequence(groups, size, tokens, step_tokens)) // decoding


def most_table_writes(
    groups: Collection[pb.CacheGroup],
    block_tokens: int,
    context: int,
    step_tokens: int,
    batch_size: int,
) -> int:
    """The most entries of block tables that one plan changes. It swaps in no more pages either."""
    last_admitted = pages_for_sequence(groups, block_tokens, context, step_tokens)
    # The limit does not hold back the blocks for the step's own tokens, nor those for states.
    new_blocks = (batch_size + step_tokens // block_tokens) * pages_per_token_block(groups)
    states = batch_size * STATE_BLOCKS * _state_pages(groups)
    return MAX_TABLE_WRITES + last_admitted + new_blocks + states


def _state_pages(groups: Iterable[pb.CacheGroup]) -> int:
    return sum(group.pages_per_block for group in groups if group.kind == pb.CACHE_KIND_STATE)
