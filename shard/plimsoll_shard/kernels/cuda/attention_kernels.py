"""FlashAttention over a paged cache and a ragged batch.

One KV head's part of a block holds its keys, [token][channel], and then its values. `pool` has the
cache's dtype, and `page_stride` is in elements. `group` is the number of query heads of a KV head.
An 8-bit cache is a pool of uint8, and has `scales`: [key or value][KV head].
"""

import triton
import triton.language as tl

from plimsoll_shard.kernels.cuda import float8
from plimsoll_shard.kernels.cuda.attention_plan import MERGE_FIELDS, WORK_FIELDS
from plimsoll_shard.spec.cache import BLOCK_TOKENS, PART_ALIGNMENT

_BLOCK_TOKENS, _PART_ALIGNMENT = tl.constexpr(BLOCK_TOKENS), tl.constexpr(PART_ALIGNMENT)
_LOG2_E = tl.constexpr(1.4426950408889634)
# Stands in for the largest of no scores. Unlike -inf, it can be subtracted from itself.
_NO_SCORE = tl.constexpr(-1e30)
# These change with the longest context, which warmup may lower after the kernels have compiled.
_TABLE_ARGUMENTS = ["tables", "table_stride", "slot_stride"]


@triton.jit
def _locate_head(
    pool: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    slot_stride: tl.tensor,
    places: tl.tensor,
    slot: tl.tensor,
    kv_head: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The slot's block table for this KV head, and the head's address in the pool's first page."""
    table = tl.load(places + 2 * kv_head).to(tl.int64)
    item_bytes: tl.constexpr = pool.dtype.element_ty.primitive_bitwidth // 8
    offset = tl.load(places + 2 * kv_head + 1) // item_bytes
    # Without the hint, keys and values would be loaded one element at a time.
    offset = tl.multiple_of(offset, _PART_ALIGNMENT // item_bytes)
    return tables + table * table_stride + slot.to(tl.int64) * slot_stride, pool + offset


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
    epsilon: tl.tensor,
    cache_scale: tl.tensor | None,
    is_e4m3: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
) -> None:
    """`source` and `target` are columns of addresses, one for each head."""
    # Only a head that is not rotated can have an odd size.
    half: tl.constexpr = (size + 1) // 2
    pairs = tl.arange(0, padded_size // 2)[None, :]
    in_first, in_second = pairs < half, pairs < size - half
    x = tl.load(source + pairs, mask=is_head & in_first, other=0).to(tl.float32)
    y = tl.load(source + half + pairs, mask=is_head & in_second, other=0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, axis=1) / size + epsilon)[:, None]
        x *= scale * tl.load(norm + pairs, mask=in_first, other=0)
        y *= scale * tl.load(norm + half + pairs, mask=in_second, other=0)
    if rotation is not None:
        cos = tl.load(rotation + pairs, mask=in_first, other=0)
        sin = tl.load(rotation + half + pairs, mask=in_second, other=0)
        x, y = x * cos - y * sin, y * cos + x * sin
    tl.store(target + pairs, _to_cache(x, cache_scale, is_e4m3), mask=is_head & in_first)
    tl.store(target + half + pairs, _to_cache(y, cache_scale, is_e4m3), mask=is_head & in_second)


@triton.jit(do_not_specialize=["slots", "positions", *_TABLE_ARGUMENTS])
def rotate_and_cache(
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    rotation: tl.tensor | None,
    rotation_stride: tl.tensor,
    query_norm: tl.tensor | None,
    key_norm: tl.tensor | None,
    epsilon: tl.tensor,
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
    padded_group: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
) -> None:
    """For one row and KV head: rotate its queries, and write its key and value to the cache."""
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    qkv += row * qkv_stride
    if rotation is not None:
        rotation += row * rotation_stride
    members = tl.arange(0, padded_group)[:, None]
    heads = (kv_head * group + members) * size
    target = queries + row * group * kv_heads * size + heads
    _norm_and_rotate(
        qkv + heads,
        target,
        members < group,
        rotation,
        query_norm,
        epsilon,
        None,
        is_e4m3,
        size,
        padded_size,
    )

    slot, position = tl.load(slots + row), tl.load(positions + row)
    table, head = _locate_head(pool, tables, table_stride, slot_stride, places, slot, kv_head)
    page = tl.load(table + position // _BLOCK_TOKENS).to(tl.int64)
    key = head + page * page_stride + position % _BLOCK_TOKENS * size
    source = qkv + (group * kv_heads + kv_head) * size
    column = tl.zeros((1, 1), tl.int32)
    if scales is not None:
        scales += kv_head
    _norm_and_rotate(
        source + column,
        key + column,
        column == 0,
        rotation,
        key_norm,
        epsilon,
        scales,
        is_e4m3,
        size,
        padded_size,
    )
    channels = tl.arange(0, padded_size)
    value = tl.load(source + kv_heads * size + channels, mask=channels < size)
    if scales is not None:
        value = _to_cache(value, scales + kv_heads, is_e4m3)
    tl.store(key + _BLOCK_TOKENS * size + channels, value, mask=channels < size)


@triton.jit(do_not_specialize=_TABLE_ARGUMENTS)
def attend(
    queries: tl.tensor,
    work: tl.tensor,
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
    scale: tl.constexpr,
    softcap: tl.constexpr,
    window: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_keys: tl.constexpr,
) -> None:
    """One work item, for one KV head. Its keys start no earlier than its first token's window."""
    # The last tiles of a prompt have the most keys, so they are started first.
    item = work + WORK_FIELDS * (tl.num_programs(0) - 1 - tl.program_id(0))
    count, kv_head = tl.load(item + 3), tl.program_id(1)
    if count <= 0:
        return
    slot, start, stop = tl.load(item), tl.load(item + 4), tl.load(item + 5)
    table, head = _locate_head(pool, tables, table_stride, slot_stride, places, slot, kv_head)
    tokens = tl.arange(0, tile_rows) // group
    query_heads = kv_head * group + tl.arange(0, tile_rows) % group
    rows, positions = (tl.load(item + 1) + tokens).to(tl.int64), tl.load(item + 2) + tokens
    channels = tl.arange(0, padded_size)[None, :]
    is_query = (tokens < count)[:, None] & (channels < size)
    query_starts = (rows * kv_heads * group + query_heads) * size
    query = tl.load(queries + query_starts[:, None] + channels, mask=is_query, other=0)

    row_max = tl.full((tile_rows,), _NO_SCORE, tl.float32)
    row_sum = tl.zeros((tile_rows,), tl.float32)
    acc = tl.zeros((tile_rows, padded_size), tl.float32)
    for at in range(start, stop, tile_keys):
        seen = at + tl.arange(0, tile_keys)
        pages = tl.load(table + seen // _BLOCK_TOKENS, mask=seen < stop, other=0).to(tl.int64)
        offsets = (pages * page_stride + seen % _BLOCK_TOKENS * size)[:, None] + channels
        # What lies past the end is never loaded: it may be NaN, which a weight of 0 would keep.
        is_written = (seen < stop)[:, None] & (channels < size)
        keys = tl.load(head + offsets, mask=is_written, other=0)
        values = tl.load(head + offsets + _BLOCK_TOKENS * size, mask=is_written, other=0)
        keys, values = (
            _from_cache(keys, query.dtype, is_e4m3),
            _from_cache(values, query.dtype, is_e4m3),
        )

        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
        if scales is not None:
            scores *= _cache_scale(scales + kv_head, is_e4m3)
        if softcap:
            scores = (2 * tl.sigmoid(scores * (2 * scale / softcap)) - 1) * (softcap * _LOG2_E)
        else:
            scores *= scale * _LOG2_E
        is_visible = seen[None, :] <= tl.minimum(positions, stop - 1)[:, None]
        if window:
            is_visible &= seen[None, :] > positions[:, None] - window
        scores = tl.where(is_visible, scores, -float("inf"))

        new_max = tl.maximum(row_max, tl.max(scores, axis=1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, axis=1)
        acc *= rescale[:, None]
        acc = tl.dot(weights.to(values.dtype), values, acc, input_precision="ieee")

    # A token may see none of this chunk's keys.
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    acc /= row_sum[:, None]
    if scales is not None:
        acc *= _cache_scale(scales + kv_heads + kv_head, is_e4m3)
    partial = tl.load(item + 6)
    if partial < 0:
        out_starts = rows * out_stride + query_heads * size
        tl.store(out + out_starts[:, None] + channels, acc, mask=is_query)
    else:
        partial_rows = (partial * tile_tokens + tokens) * kv_heads * group + query_heads
        tl.store(partial_out + partial_rows[:, None] * size + channels, acc, mask=is_query)
        tl.store(partial_lse + partial_rows, row_max + tl.log2(row_sum), mask=tokens < count)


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
