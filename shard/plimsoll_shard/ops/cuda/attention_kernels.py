"""Paged attention over a ragged step. A block holds one head: its keys, then its values."""

import triton
import triton.language as tl

from plimsoll_shard import config

_BLOCK_TOKENS = tl.constexpr(config.BLOCK_TOKENS)
_LOG2_E = tl.constexpr(1.4426950408889634)
# Stands in for the largest of no scores. Unlike -inf, it can be subtracted from itself.
_NO_SCORE = tl.constexpr(-1e30)
_PIECE = tl.constexpr(256)


@triton.jit(do_not_specialize=["spans"])
def lay_out(
    spans: tl.tensor,
    block_tables: tl.tensor,
    table_width: tl.tensor,
    row_places: tl.tensor,
    tiles: tl.tensor,
    tile_tokens: tl.constexpr,
) -> None:
    """For one span, write where its rows go in the cache, and cut it into tiles.

    A tile is a slot, a first row, a first position and a count of tokens. Each span has one tile,
    and one more for each multiple of `tile_tokens` that its further rows pass. So the number of
    tiles follows from the numbers of rows and spans alone, and a few of them are empty.
    """
    span = tl.program_id(0)
    slot, start = tl.load(spans + 3 * span), tl.load(spans + 3 * span + 1)
    length = tl.load(spans + 3 * span + 2)
    lanes = tl.arange(0, _PIECE)
    first_row = 0
    for at in range(0, span, _PIECE):
        first_row += tl.sum(tl.load(spans + 3 * (at + lanes) + 2, mask=at + lanes < span, other=0))

    table = block_tables + slot.to(tl.int64) * table_width
    for at in range(0, length, _PIECE):
        positions, inside = start + at + lanes, at + lanes < length
        blocks = tl.load(table + positions // _BLOCK_TOKENS, mask=inside, other=0)
        places = blocks * _BLOCK_TOKENS + positions % _BLOCK_TOKENS
        tl.store(row_places + first_row + at + lanes, places, mask=inside)

    extra_before = (first_row - span) // tile_tokens
    count = 1 + (first_row - span + length - 1) // tile_tokens - extra_before
    for at in range(0, count, _PIECE):
        tile, inside = tiles + 4 * (span + extra_before + at + lanes), at + lanes < count
        skipped = (at + lanes) * tile_tokens
        tl.store(tile, slot, mask=inside)
        tl.store(tile + 1, first_row + skipped, mask=inside)
        tl.store(tile + 2, start + skipped, mask=inside)
        tl.store(tile + 3, tl.minimum(length - skipped, tile_tokens), mask=inside)


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    is_head: tl.tensor,
    rotation: tl.tensor,
    norm: tl.tensor | None,
    epsilon: tl.tensor,
    half: tl.constexpr,
    half_side: tl.constexpr,
) -> None:
    """`source` and `target` are columns of addresses, one for each head."""
    pairs = tl.arange(0, half_side)[None, :]
    inside = is_head & (pairs < half)
    x = tl.load(source + pairs, mask=inside, other=0).to(tl.float32)
    y = tl.load(source + half + pairs, mask=inside, other=0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, axis=1) / (2 * half) + epsilon)[:, None]
        x *= scale * tl.load(norm + pairs, mask=pairs < half, other=0)
        y *= scale * tl.load(norm + half + pairs, mask=pairs < half, other=0)
    cos = tl.load(rotation + pairs, mask=pairs < half, other=0)
    sin = tl.load(rotation + half + pairs, mask=pairs < half, other=0)
    tl.store(target + pairs, x * cos - y * sin, mask=inside)
    tl.store(target + half + pairs, y * cos + x * sin, mask=inside)


@triton.jit(do_not_specialize=["block_count"])
def rotate_and_cache(
    qkv: tl.tensor,
    rotation: tl.tensor,
    row_places: tl.tensor,
    query_norm: tl.tensor | None,
    key_norm: tl.tensor | None,
    epsilon: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    block_count: tl.tensor,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    group_side: tl.constexpr,
    size: tl.constexpr,
    side: tl.constexpr,
) -> None:
    """For one row and KV head: rotate its queries, and write its key and value to the cache."""
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    qkv += row * (group + 2) * kv_heads * size
    rotation += row * size
    members = tl.arange(0, group_side)[:, None]
    heads = (kv_head * group + members) * size
    target = queries + row * group * kv_heads * size + heads
    _rotate(
        qkv + heads, target, members < group, rotation, query_norm, epsilon, size // 2, side // 2
    )

    place = tl.load(row_places + row)
    block = kv_head.to(tl.int64) * block_count + place // _BLOCK_TOKENS
    key = cache + (block * 2 * _BLOCK_TOKENS + place % _BLOCK_TOKENS) * size
    source = qkv + (group * kv_heads + kv_head) * size
    one = tl.zeros((1, 1), tl.int32)
    _rotate(source + one, key + one, one == 0, rotation, key_norm, epsilon, size // 2, side // 2)
    channels = tl.arange(0, side)
    value = tl.load(source + kv_heads * size + channels, mask=channels < size)
    tl.store(key + _BLOCK_TOKENS * size + channels, value, mask=channels < size)


@triton.jit(do_not_specialize=["block_count"])
def attend(
    queries: tl.tensor,
    tiles: tl.tensor,
    block_tables: tl.tensor,
    table_width: tl.tensor,
    cache: tl.tensor,
    block_count: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    part_weights: tl.tensor,
    scale: tl.constexpr,
    softcap: tl.constexpr,
    window: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    side: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_keys: tl.constexpr,
) -> None:
    """One tile's queries, of one KV head, over one split of their context."""
    # The last tiles of a prompt have the most keys, so they are started first.
    tile = tiles + 4 * (tl.num_programs(0) - 1 - tl.program_id(0))
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    count = tl.load(tile + 3)
    if count <= 0:
        return
    table = block_tables + tl.load(tile).to(tl.int64) * table_width
    first_position = tl.load(tile + 2)
    tokens, members = tl.arange(0, tile_rows) // group, tl.arange(0, tile_rows) % group
    positions = first_position + tokens
    heads = ((tl.load(tile + 1) + tokens).to(tl.int64) * kv_heads + kv_head) * group + members
    channels = tl.arange(0, side)[None, :]
    is_query = (tokens < count)[:, None] & (channels < size)
    query = tl.load(queries + heads[:, None] * size + channels, mask=is_query, other=0)

    start, stop = 0, first_position + count
    if window:
        start = tl.maximum(first_position + 1 - window, 0) // tile_keys * tile_keys
    share = tl.cdiv(tl.cdiv(stop - start, tile_keys), splits) * tile_keys
    start += split * share
    stop = tl.minimum(stop, start + share)

    highest = tl.full((tile_rows,), _NO_SCORE, tl.float32)
    total = tl.zeros((tile_rows,), tl.float32)
    mixed = tl.zeros((tile_rows, side), tl.float32)
    for at in range(start, stop, tile_keys):
        seen = at + tl.arange(0, tile_keys)
        blocks = tl.load(table + seen // _BLOCK_TOKENS, mask=seen < stop, other=0)
        blocks = kv_head.to(tl.int64) * block_count + blocks
        places = ((blocks * 2 * _BLOCK_TOKENS + seen % _BLOCK_TOKENS) * size)[:, None] + channels
        # What lies past the end is never loaded: it may be NaN, which a weight of 0 would keep.
        is_written = (seen < stop)[:, None] & (channels < size)
        keys = tl.load(cache + places, mask=is_written, other=0)
        values = tl.load(cache + places + _BLOCK_TOKENS * size, mask=is_written, other=0)

        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
        if softcap:
            scores = (2 * tl.sigmoid(scores * (2 * scale / softcap)) - 1) * (softcap * _LOG2_E)
        else:
            scores *= scale * _LOG2_E
        is_visible = seen[None, :] <= positions[:, None]
        if window:
            is_visible &= seen[None, :] > positions[:, None] - window
        scores = tl.where(is_visible, scores, -float("inf"))

        raised = tl.maximum(highest, tl.max(scores, axis=1))
        weights, fading = tl.exp2(scores - raised[:, None]), tl.exp2(highest - raised)
        highest, total = raised, total * fading + tl.sum(weights, axis=1)
        mixed *= fading[:, None]
        mixed = tl.dot(weights.to(values.dtype), values, mixed, input_precision="ieee")

    total = tl.where(total == 0, 1.0, total)
    mixed /= total[:, None]
    if splits == 1:
        tl.store(out + heads[:, None] * size + channels, mixed, mask=is_query)
    else:
        part = heads * splits + split
        tl.store(parts + part[:, None] * size + channels, mixed, mask=is_query)
        tl.store(part_weights + part, highest + tl.log2(total), mask=tokens < count)


@triton.jit(do_not_specialize=["splits"])
def merge(
    parts: tl.tensor,
    part_weights: tl.tensor,
    splits: tl.tensor,
    out: tl.tensor,
    most_splits: tl.constexpr,
    size: tl.constexpr,
    side: tl.constexpr,
) -> None:
    """Join the splits of one row's head. Their weights come as logarithms to base 2."""
    head, channels = tl.program_id(0), tl.arange(0, side)
    part, is_part = head * splits + tl.arange(0, most_splits), tl.arange(0, most_splits) < splits
    logs = tl.load(part_weights + part, mask=is_part, other=-float("inf"))
    weights = tl.exp2(logs - tl.max(logs))
    inside = is_part[:, None] & (channels < size)[None, :]
    values = tl.load(parts + part[:, None] * size + channels[None, :], mask=inside, other=0)
    mixed = tl.sum(values * weights[:, None], axis=0) / tl.sum(weights)
    tl.store(out + head * size + channels, mixed, mask=channels < size)
