"""FlashAttention over a paged cache and a ragged batch.

One KV head's part of a block holds its keys, [token][channel], and then its values. A latent cache
has only the keys, whose last `value_size` channels are the values. `pool` has the cache's dtype.
`group` is the number of query heads of a KV head, and a program takes `tile_heads` of them.
An 8-bit cache is a pool of uint8, and has `scales`: [key or value][KV head].
"""

import triton
import triton.language as tl

from plimsoll_shard.kernels.cuda import float8
from plimsoll_shard.kernels.cuda.attention_plan import MERGE_FIELDS, WORK_FIELDS
from plimsoll_shard.kernels.cuda.launching import wait_for_previous_kernel
from plimsoll_shard.kernels.cuda.paging import TABLE_ARGUMENTS, locate_part
from plimsoll_shard.spec.cache import BLOCK_TOKENS

_BLOCK_TOKENS = tl.constexpr(BLOCK_TOKENS)
_LOG2_E = tl.constexpr(1.4426950408889634)
# Stands in for the largest of no scores. Unlike -inf, it can be subtracted from itself.
_NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def _to_cache(values: tl.tensor, scale: tl.tensor | None, is_e4m3: tl.constexpr) -> tl.tensor:
    """`scale` is the address of the head's scale, if the cache has 8 bits."""
    if scale is not None:
        values = float8.encode(values.to(tl.float32) / tl.load(scale), is_e4m3)
    return values


@triton.jit
def _from_cache(values: tl.tensor, dtype: tl.constexpr, is_e4m3: tl.constexpr) -> tl.tensor:
    """8-bit values are left unscaled. `_cache_scale` is applied to the sums instead."""
    if values.dtype == tl.uint8:
        halves = float8.decode_e4m3(values) if is_e4m3 else float8.decode_e5m2(values)
        values = halves.to(dtype)
    return values


@triton.jit
def _cache_scale(scale: tl.tensor, is_e4m3: tl.constexpr) -> tl.tensor:
    return tl.load(scale) * (float8.E4M3_FACTOR if is_e4m3 else 1)


@triton.jit
def _norm_and_rotate(
    source: tl.tensor,
    target: tl.tensor,
    is_head: tl.tensor,
    rotation: tl.tensor | None,
    norm: tl.tensor | None,
    epsilon: tl.tensor | None,
    factor: tl.tensor,
    cache_scale: tl.tensor | None,
    is_e4m3: tl.constexpr,
    size: tl.constexpr,
    half: tl.constexpr,
) -> None:
    """`source` and `target` are columns of addresses, one for each head.

    A head is two runs of `half` channels, which are rotated together, and then the rest. It is
    normalised if there is an `epsilon`.
    """
    squares = 0.0
    if half > 0:
        pairs = tl.arange(0, triton.next_power_of_2(half))[None, :]
        is_pair = pairs < half
        x = tl.load(source + pairs, is_head & is_pair, 0).to(tl.float32)
        y = tl.load(source + half + pairs, is_head & is_pair, 0).to(tl.float32)
        squares += tl.sum(x * x + y * y, axis=1, keep_dims=True)
    if size > 2 * half:
        others = 2 * half + tl.arange(0, triton.next_power_of_2(size - 2 * half))[None, :]
        rest = tl.load(source + others, is_head & (others < size), 0).to(tl.float32)
        squares += tl.sum(rest * rest, axis=1, keep_dims=True)
    if epsilon is not None:
        factor *= tl.rsqrt(squares / size + epsilon)

    if rotation is not None:
        if norm is not None:
            x *= tl.load(norm + pairs, is_pair, 0)
            y *= tl.load(norm + half + pairs, is_pair, 0)
        cos = tl.load(rotation + pairs, is_pair, 0) * factor
        sin = tl.load(rotation + half + pairs, is_pair, 0) * factor
        x, y = x * cos - y * sin, y * cos + x * sin
        tl.store(target + pairs, _to_cache(x, cache_scale, is_e4m3), is_head & is_pair)
        tl.store(target + half + pairs, _to_cache(y, cache_scale, is_e4m3), is_head & is_pair)
    if size > 2 * half:
        if norm is not None:
            rest *= tl.load(norm + others, others < size, 0)
        rest = _to_cache(rest * factor, cache_scale, is_e4m3)
        tl.store(target + others, rest, is_head & (others < size))


@triton.jit(do_not_specialize=["slots", "positions", *TABLE_ARGUMENTS])
def rotate_and_cache(
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    rotation: tl.tensor | None,
    rotation_stride: tl.tensor,
    query_norm: tl.tensor | None,
    key_norm: tl.tensor | None,
    epsilon: tl.tensor | None,
    value_epsilon: tl.tensor | None,
    slots: tl.tensor,
    positions: tl.tensor,
    queries: tl.tensor,
    pool: tl.tensor,
    page_stride: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    slot_stride: tl.tensor,
    places: tl.tensor,
    scales: tl.tensor | None,
    is_e4m3: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    tile_heads: tl.constexpr,
    size: tl.constexpr,
    half: tl.constexpr,
    kv_projections: tl.constexpr,
    is_latent: tl.constexpr,
    scaling_beta: tl.constexpr,
    scaling_period: tl.constexpr,
) -> None:
    """For one row and KV head: rotate its queries, and write its key and value to the cache."""
    wait_for_previous_kernel()
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    qkv += row * qkv_stride
    if rotation is not None:
        rotation += row * rotation_stride
    position, factor = tl.load(positions + row), 1.0
    if scaling_period:
        factor += scaling_beta * tl.log((1 + position // scaling_period).to(tl.float32))
    members = tl.program_id(2) * tile_heads + tl.arange(0, tile_heads)[:, None]
    heads = (kv_head * group + members) * size
    _norm_and_rotate(
        qkv + heads,
        queries + row * group * kv_heads * size + heads,
        members < group,
        rotation,
        query_norm,
        epsilon,
        factor,
        None,
        is_e4m3,
        size,
        half,
    )
    if kv_projections > 0 and tl.program_id(2) == 0:
        slot, column = tl.load(slots + row), tl.zeros((1, 1), tl.int32)
        table, head = locate_part(pool, tables, table_stride, slot_stride, places, slot, kv_head)
        page = tl.load(table + position // _BLOCK_TOKENS).to(tl.int64)
        key = head + page * page_stride + position % _BLOCK_TOKENS * size + column
        source, one = qkv + (group * kv_heads + kv_head) * size + column, column == 0
        scale = None if scales is None else scales + kv_head
        _norm_and_rotate(
            source, key, one, rotation, key_norm, epsilon, 1.0, scale, is_e4m3, size, half
        )
        if not is_latent:
            source += (kv_projections - 1) * kv_heads * size
            value = key + _BLOCK_TOKENS * size
            scale = None if scales is None else scales + kv_heads + kv_head
            _norm_and_rotate(
                source, value, one, None, None, value_epsilon, 1.0, scale, is_e4m3, size, 0
            )


@triton.jit
def _key_offsets(
    table: tl.tensor,
    page_stride: tl.tensor,
    at: tl.tensor,
    stop: tl.tensor,
    size: tl.constexpr,
    tile_keys: tl.constexpr,
) -> tl.tensor:
    """Where a tile's keys are in the pool. It starts with a block, or lies within one.

    With a scalar for each page, the addresses of its keys differ by constants.
    """
    lanes, block = tl.arange(0, tile_keys), at // _BLOCK_TOKENS
    if tile_keys < _BLOCK_TOKENS:
        lanes += at - block * _BLOCK_TOKENS
    pages = tl.load(table + block).to(tl.int64) * page_stride + tl.zeros((tile_keys,), tl.int64)
    for index in tl.static_range(1, tile_keys // _BLOCK_TOKENS):
        page = tl.load(table + block + index, at + index * _BLOCK_TOKENS < stop, 0)
        pages = tl.where(lanes // _BLOCK_TOKENS == index, page.to(tl.int64) * page_stride, pages)
    return (pages + lanes % _BLOCK_TOKENS * size)[:, None]


@triton.jit(do_not_specialize=[*TABLE_ARGUMENTS, "least_tokens", "most_tokens", "tile_tokens"])
def attend(
    queries: tl.tensor,
    work: tl.tensor,
    least_tokens: tl.tensor,
    most_tokens: tl.tensor,
    tile_tokens: tl.tensor,
    pool: tl.tensor,
    page_stride: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    slot_stride: tl.tensor,
    places: tl.tensor,
    scales: tl.tensor | None,
    is_e4m3: tl.constexpr,
    out: tl.tensor,
    out_stride: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    sinks: tl.tensor | None,
    scale: tl.constexpr,
    softcap: tl.constexpr,
    window: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    is_latent: tl.constexpr,
    value_size: tl.constexpr,
    padded_value_size: tl.constexpr,
    tile_heads: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_keys: tl.constexpr,
) -> None:
    """One work item, for some heads. Its keys start no earlier than its first token's window.

    A launch takes the items whose count of tokens is within its limits.

    The channels of a latent key that come before its value have a tile of their own, so that a key
    of 64 + 512 channels needs no padding.
    """
    wait_for_previous_kernel()
    head_tiles: tl.constexpr = (group + tile_heads - 1) // tile_heads
    # The last tiles of a prompt have the most keys, so they are started first.
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    item = work + WORK_FIELDS * (index // (kv_heads * head_tiles))
    program = index % (kv_heads * head_tiles)
    count, kv_head = tl.load(item + 3), program // head_tiles
    if (count < least_tokens) | (count > most_tokens):
        return
    slot, start, stop = tl.load(item), tl.load(item + 4), tl.load(item + 5)
    table, head = locate_part(pool, tables, table_stride, slot_stride, places, slot, kv_head)
    tokens = tl.arange(0, tile_rows) // tile_heads
    members = program % head_tiles * tile_heads + tl.arange(0, tile_rows) % tile_heads
    query_heads, is_row = kv_head * group + members, (tokens < count) & (members < group)
    first_position = tl.load(item + 2)
    rows, positions = (tl.load(item + 1) + tokens).to(tl.int64), first_position + tokens
    channels = tl.arange(0, padded_value_size)[None, :]
    is_query = is_row[:, None] & (channels < value_size)
    queries += ((rows * kv_heads * group + query_heads) * size)[:, None]
    front_size: tl.constexpr = size - value_size
    query = tl.load(queries + front_size + channels, mask=is_query, other=0)
    if front_size:
        front = tl.arange(0, max(16, triton.next_power_of_2(front_size)))[None, :]
        query_front = tl.load(queries + front, is_row[:, None] & (front < front_size), 0)

    row_max = tl.full((tile_rows,), _NO_SCORE, tl.float32)
    row_sum = tl.zeros((tile_rows,), tl.float32)
    acc = tl.zeros((tile_rows, padded_value_size), tl.float32)
    factor = scale if scales is None else scale * _cache_scale(scales + kv_head, is_e4m3)
    to_base_2 = (softcap if softcap else factor) * _LOG2_E
    # Every token sees the keys between these two, so most tiles need no mask.
    common_start = tl.maximum(first_position + count - window, start) if window else start
    common_stop = tl.minimum(first_position + 1, stop)
    first = start - start % min(tile_keys, _BLOCK_TOKENS)
    tl.assume(first < stop)
    for at in range(first, stop, tile_keys):
        seen = at + tl.arange(0, tile_keys)
        entries = head + _key_offsets(table, page_stride, at, stop, size, tile_keys)
        # What lies past the end is never loaded: it may be NaN, which a weight of 0 would keep.
        is_written = (seen < stop)[:, None] & (channels < value_size)
        keys = tl.load(entries + front_size + channels, mask=is_written, other=0)
        keys = _from_cache(keys, query.dtype, is_e4m3)

        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
        if front_size:
            key_front = tl.load(entries + front, (seen < stop)[:, None] & (front < front_size), 0)
            key_front = _from_cache(key_front, query.dtype, is_e4m3)
            scores = tl.dot(query_front, tl.trans(key_front), scores, input_precision="ieee")
        if softcap:
            scores = 2 * tl.sigmoid(scores * (2 * factor / softcap)) - 1
        if (at < common_start) | (at + tile_keys > common_stop):
            earliest = tl.maximum(positions + 1 - window, start)[:, None] if window else start
            latest = tl.minimum(positions, stop - 1)[:, None]
            is_visible = (seen[None, :] >= earliest) & (seen[None, :] <= latest)
            scores = tl.where(is_visible, scores, -float("inf"))

        new_max = tl.maximum(row_max, tl.max(scores, axis=1) * to_base_2)
        weights = tl.exp2(scores * to_base_2 - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, axis=1)
        acc *= rescale[:, None]
        # Only now, since a T4's shared memory cannot hold both tiles of the widest heads.
        if is_latent:
            values = keys
        else:
            values = tl.load(entries + _BLOCK_TOKENS * size + channels, mask=is_written, other=0)
            values = _from_cache(values, query.dtype, is_e4m3)
        acc = tl.dot(weights.to(values.dtype), values, acc, input_precision="ieee")

    if sinks is not None:
        # Of a tile's KV chunks, only the last counts the sink.
        is_last = stop == first_position + count
        sink = tl.load(sinks + query_heads, is_row & is_last, -float("inf")) * _LOG2_E
        new_max = tl.maximum(row_max, sink)
        rescale = tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + tl.exp2(sink - new_max)
        acc *= rescale[:, None]
    # A token may see none of this chunk's keys.
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    acc /= row_sum[:, None]
    if scales is not None:
        acc *= _cache_scale(scales + (0 if is_latent else kv_heads) + kv_head, is_e4m3)
    partial = tl.load(item + 6)
    if partial < 0:
        out_starts = rows * out_stride + query_heads * value_size
        tl.store(out + out_starts[:, None] + channels, acc, mask=is_query)
    else:
        partial_rows = (partial * tile_tokens + tokens) * kv_heads * group + query_heads
        tl.store(partial_out + partial_rows[:, None] * value_size + channels, acc, mask=is_query)
        tl.store(partial_lse + partial_rows, row_max + tl.log2(row_sum), mask=is_row)


@triton.jit
def merge_chunks(
    merges: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    heads: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
    tile_tokens: tl.constexpr,
    padded_tokens: tl.constexpr,
    chunks_at_once: tl.constexpr,
) -> None:
    """Merge one head's partial results for one tile, by their log-sum-exps, which are in base 2."""
    wait_for_previous_kernel()
    merge, head = merges + MERGE_FIELDS * tl.program_id(0), tl.program_id(1)
    count = tl.load(merge + 1)
    if count <= 0:
        return
    chunk_count = tl.load(merge + 2)
    tokens, channels = tl.arange(0, padded_tokens), tl.arange(0, padded_size)
    row_max = tl.full((padded_tokens,), _NO_SCORE, tl.float32)
    row_sum = tl.zeros((padded_tokens,), tl.float32)
    acc = tl.zeros((padded_tokens, padded_size), tl.float32)
    for at in range(0, chunk_count, chunks_at_once):
        chunks = (at + tl.arange(0, chunks_at_once))[:, None]
        rows = ((2 * tl.program_id(0) + chunks) * tile_tokens + tokens[None, :]) * heads + head
        is_row = (chunks < chunk_count) & (tokens < count)[None, :]
        lse = tl.load(partial_lse + rows, mask=is_row, other=_NO_SCORE)
        inside = is_row[:, :, None] & (channels < size)[None, None, :]
        values = tl.load(partial_out + rows[:, :, None] * size + channels[None, None, :], inside, 0)
        new_max = tl.maximum(row_max, tl.max(lse, axis=0))
        weights, rescale = tl.exp2(lse - new_max[None, :]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, axis=0)
        acc = acc * rescale[:, None] + tl.sum(values * weights[:, :, None], axis=0)
    out_starts = (tl.load(merge) + tokens).to(tl.int64) * out_stride + head * size
    is_result = (tokens < count)[:, None] & (channels < size)[None, :]
    tl.store(out + out_starts[:, None] + channels[None, :], acc / row_sum[:, None], is_result)
