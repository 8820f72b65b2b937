"""Paged attention over a ragged step. A block holds one head: its keys, then its values."""

import triton
import triton.language as tl

from plimsoll_shard import config
from plimsoll_shard.kernels.cuda.layout import JOB_FIELDS, JOIN_FIELDS

_BLOCK_TOKENS = tl.constexpr(config.BLOCK_TOKENS)
_LOG2_E = tl.constexpr(1.4426950408889634)
# Stands in for the largest of no scores. Unlike -inf, it can be subtracted from itself.
_NO_SCORE = tl.constexpr(-1e30)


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
    jobs: tl.tensor,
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
    tile_tokens: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_keys: tl.constexpr,
) -> None:
    """One job, for one KV head."""
    # The last tiles of a prompt have the most keys, so they are started first.
    job, kv_head = jobs + JOB_FIELDS * (tl.num_programs(0) - 1 - tl.program_id(0)), tl.program_id(1)
    count = tl.load(job + 3)
    if count <= 0:
        return
    table = block_tables + tl.load(job).to(tl.int64) * table_width
    first_position, start, stop = tl.load(job + 2), tl.load(job + 4), tl.load(job + 5)
    tokens, members = tl.arange(0, tile_rows) // group, tl.arange(0, tile_rows) % group
    positions = first_position + tokens
    heads = ((tl.load(job + 1) + tokens).to(tl.int64) * kv_heads + kv_head) * group + members
    channels = tl.arange(0, side)[None, :]
    is_query = (tokens < count)[:, None] & (channels < size)
    query = tl.load(queries + heads[:, None] * size + channels, mask=is_query, other=0)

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
        is_visible = seen[None, :] <= tl.minimum(positions, stop - 1)[:, None]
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
    part = tl.load(job + 6)
    if part < 0:
        tl.store(out + heads[:, None] * size + channels, mixed, mask=is_query)
    else:
        lines = ((part * tile_tokens + tokens) * kv_heads + kv_head) * group + members
        tl.store(parts + lines[:, None] * size + channels, mixed, mask=is_query)
        tl.store(part_weights + lines, highest + tl.log2(total), mask=tokens < count)


@triton.jit
def merge(
    joins: tl.tensor,
    parts: tl.tensor,
    part_weights: tl.tensor,
    out: tl.tensor,
    heads: tl.constexpr,
    size: tl.constexpr,
    side: tl.constexpr,
    tile_tokens: tl.constexpr,
    token_side: tl.constexpr,
    parts_at_once: tl.constexpr,
) -> None:
    """Join one head's parts of one tile. Their weights come as logarithms to base 2."""
    join, head = joins + JOIN_FIELDS * tl.program_id(0), tl.program_id(1)
    count = tl.load(join + 1)
    if count <= 0:
        return
    part_count, tokens, channels = tl.load(join + 2), tl.arange(0, token_side), tl.arange(0, side)
    highest = tl.full((token_side,), _NO_SCORE, tl.float32)
    total = tl.zeros((token_side,), tl.float32)
    mixed = tl.zeros((token_side, side), tl.float32)
    for at in range(0, part_count, parts_at_once):
        some = (at + tl.arange(0, parts_at_once))[:, None]
        lines = ((2 * tl.program_id(0) + some) * tile_tokens + tokens[None, :]) * heads + head
        is_line = (some < part_count) & (tokens < count)[None, :]
        logs = tl.load(part_weights + lines, mask=is_line, other=_NO_SCORE)
        inside = is_line[:, :, None] & (channels < size)[None, None, :]
        values = tl.load(parts + lines[:, :, None] * size + channels[None, None, :], inside, 0)
        raised = tl.maximum(highest, tl.max(logs, axis=0))
        weights, fading = tl.exp2(logs - raised[None, :]), tl.exp2(highest - raised)
        highest, total = raised, total * fading + tl.sum(weights, axis=0)
        mixed = mixed * fading[:, None] + tl.sum(values * weights[:, :, None], axis=0)
    lines = (tl.load(join) + tokens).to(tl.int64) * heads + head
    is_result = (tokens < count)[:, None] & (channels < size)[None, :]
    tl.store(out + lines[:, None] * size + channels[None, :], mixed / total[:, None], is_result)
