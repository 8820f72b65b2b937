"""The recurrences of linear attention, over a paged state and a ragged batch.

A head's state is [value channel][key channel]. Its rows do not depend on each other, so a program
keeps some of them in registers for a whole span, and no other program reads or writes those.

A chunk of tokens advances the state in a few matmuls, as in Mamba-2's SSD and in "Gated Delta
Networks" (Yang et al., 2024). Those that involve the state are in TF32, since float16 could
overflow. Values, updates and outputs have a column for each token. In a square tile, the row is the
earlier token and the column the later one.
"""

import triton
import triton.language as tl

from plimsoll_shard.kernels.cuda.paging import TABLE_ARGUMENTS, locate_part
from plimsoll_shard.kernels.cuda.span_tiles import TILE_FIELDS
from plimsoll_shard.kernels.recurrence import L2_EPSILON

_L2_EPSILON = tl.constexpr(L2_EPSILON)
# Above this, softplus(x) is x in float32.
_SOFTPLUS_LIMIT = tl.constexpr(20.0)


@triton.jit
def _time_steps(
    raw: tl.tensor, is_token: tl.tensor, bias: tl.tensor, min_step: tl.tensor, max_step: tl.tensor
) -> tl.tensor:
    """They are 0 past the end of the span, so that nothing decays there."""
    x = tl.load(raw, is_token, 0).to(tl.float32) + bias
    steps = tl.where(x > _SOFTPLUS_LIMIT, x, tl.log(1 + tl.exp(tl.minimum(x, _SOFTPLUS_LIMIT))))
    return tl.where(is_token, tl.minimum(tl.maximum(steps, min_step), max_step), 0.0)


@triton.jit
def _inverse_lengths(vectors: tl.tensor) -> tl.tensor:
    vectors = vectors.to(tl.float32)
    return tl.rsqrt(tl.sum(vectors * vectors, axis=1) + _L2_EPSILON)


@triton.jit
def _decayed_scores(keys: tl.tensor, queries: tl.tensor, log_decays: tl.tensor) -> tl.tensor:
    """Each key times each query from its own token on, times the decay between the two."""
    tokens = tl.arange(0, keys.shape[0])
    between = log_decays[None, :] - log_decays[:, None]
    decays = tl.exp(tl.where(tokens[:, None] <= tokens[None, :], between, -float("inf")))
    return tl.dot(keys, tl.trans(queries)) * decays


@triton.jit
def ut_transform(
    tiles: tl.tensor,
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    gates: tl.tensor,
    gates_stride: tl.tensor,
    decay_rates: tl.tensor,
    step_bias: tl.tensor,
    min_step: tl.tensor,
    max_step: tl.tensor,
    transforms: tl.tensor,
    key_heads: tl.constexpr,
    heads: tl.constexpr,
    key_size: tl.constexpr,
    padded_key_size: tl.constexpr,
    chunk: tl.constexpr,
    min_chunked: tl.tensor,
) -> None:
    """For one chunk and head, the matrix that turns the delta rule's errors into its updates.

    An error is a value less what the state before the chunk recalls for its key. The updates also
    allow for the chunk's earlier updates, which takes the inverse of a triangular matrix. That does
    not depend on the state, so all chunks do it at once.
    """
    tile, head = tiles + TILE_FIELDS * tl.program_id(0), tl.program_id(1)
    count = tl.load(tile + 3)
    if (count <= 0) | (tl.load(tile + 5) < min_chunked):
        return
    tokens, channels = tl.arange(0, chunk), tl.arange(0, padded_key_size)[None, :]
    rows, is_token = tl.load(tile + 1).to(tl.int64) + tokens, tokens < count
    qkv += (key_heads + head // (heads // key_heads)) * key_size + channels
    keys = tl.load(qkv + rows[:, None] * qkv_stride, is_token[:, None] & (channels < key_size), 0)
    gates += rows * gates_stride + head
    steps = _time_steps(gates, is_token, tl.load(step_bias + head), min_step, max_step)
    betas = tl.sigmoid(tl.load(gates + heads, is_token, 0).to(tl.float32))
    key_scales = _inverse_lengths(keys)
    overlaps = _decayed_scores(keys, keys, tl.cumsum(steps * tl.load(decay_rates + head)))
    overlaps *= key_scales[:, None] * (key_scales * betas)[None, :]

    # Invert the blocks on the diagonal, doubling their size each time. A power series would need
    # no more matmuls, but its terms grow too large for float32 when a token is repeated.
    differing_bits = tokens[:, None] ^ tokens[None, :]
    inverse = tl.where(differing_bits == 0, 1.0, tl.where(differing_bits == 1, -overlaps, 0.0))
    size = 2
    while size < chunk:
        corners = tl.where((differing_bits >= size) & (differing_bits < 2 * size), overlaps, 0.0)
        corners = tl.dot(inverse, corners, input_precision="tf32x3")
        inverse -= tl.dot(corners, inverse, input_precision="tf32x3")
        size *= 2
    transforms += (rows[:, None] * heads + head) * chunk + tokens[None, :]
    tl.store(transforms, inverse * betas[:, None] * key_scales[None, :], is_token[:, None])


@triton.jit(do_not_specialize=["min_chunked", *TABLE_ARGUMENTS])
def scan(
    tiles: tl.tensor,
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    gates: tl.tensor,
    gates_stride: tl.tensor,
    decay_rates: tl.tensor,
    step_bias: tl.tensor,
    min_step: tl.tensor,
    max_step: tl.tensor,
    skip: tl.tensor | None,
    transforms: tl.tensor | None,
    pool: tl.tensor,
    page_stride: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    slot_stride: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    first_part: tl.constexpr,
    key_heads: tl.constexpr,
    heads: tl.constexpr,
    key_size: tl.constexpr,
    padded_key_size: tl.constexpr,
    value_size: tl.constexpr,
    tile_values: tl.constexpr,
    chunk: tl.constexpr,
    min_chunked: tl.tensor,
) -> None:
    """Take some rows of one head's state through a span, `chunk` tokens at a time.

    Spans shorter than `min_chunked` belong to the launch whose `chunk` is 1, and only those.
    It is the delta rule if there is no `skip`. Its keys and queries stay as they are, and their
    scales are applied to the products instead.
    """
    tile, head = tiles + TILE_FIELDS * tl.program_id(0), tl.program_id(1)
    length = tl.load(tile + 5)
    if (tl.load(tile + 4) > 0) | ((length < min_chunked) != (chunk == 1)):
        return
    table, part = locate_part(
        pool, tables, table_stride, slot_stride, places, tl.load(tile), first_part + head
    )
    value_channels = tl.program_id(2) * tile_values + tl.arange(0, tile_values)[:, None]
    key_channels = tl.arange(0, padded_key_size)[None, :]
    is_value, is_key = value_channels < value_size, key_channels < key_size
    part += value_channels * key_size + key_channels
    has_state = is_value & is_key & (tl.load(tile + 2) > 0)
    state = tl.load(part + tl.load(table).to(tl.int64) * page_stride, has_state, 0)

    first_row, tokens = tl.load(tile + 1).to(tl.int64), tl.arange(0, chunk)
    query_columns = head // (heads // key_heads) * key_size + key_channels
    value_columns = head * value_size + value_channels
    rate, bias = tl.load(decay_rates + head), tl.load(step_bias + head)
    for at in range(0, length, chunk):
        rows, is_token = first_row + at + tokens, at + tokens < length
        source, inside = qkv + rows[:, None] * qkv_stride, is_token[:, None] & is_key
        queries = tl.load(source + query_columns, inside, 0)
        keys = tl.load(source + key_heads * key_size + query_columns, inside, 0)
        source = qkv + rows[None, :] * qkv_stride + 2 * key_heads * key_size
        is_output = is_value & is_token[None, :]
        values = tl.load(source + value_columns, is_output, 0).to(tl.float32)
        numbers = gates + rows * gates_stride + head
        steps = _time_steps(numbers, is_token, bias, min_step, max_step)
        updates = values * steps[None, :]

        if chunk == 1:
            keys = keys.to(tl.float32)
            state *= tl.exp(steps * rate)[None, :]
            if skip is None:
                key_scales = _inverse_lengths(keys)[None, :]
                errors = values - tl.sum(state * keys, axis=1, keep_dims=True) * key_scales
                betas = tl.sigmoid(tl.load(numbers + heads).to(tl.float32))[None, :]
                updates = errors * (betas * key_scales)
            state += updates * keys
            result = tl.sum(state * queries.to(tl.float32), axis=1, keep_dims=True)
        else:
            log_decays = tl.cumsum(steps * rate)
            whole = tl.min(log_decays)  # the last, since no rate is positive
            decays = tl.exp(log_decays)[None, :]
            if transforms is not None:
                recalled = tl.dot(state, tl.trans(keys.to(tl.float32)), input_precision="tf32")
                errors = values - recalled * (decays * _inverse_lengths(keys)[None, :])
                own = transforms + (rows[:, None] * heads + head) * chunk + tokens[None, :]
                updates = tl.dot(errors, tl.load(own, is_token[:, None], 0), input_precision="tf32")
            result = tl.dot(state, tl.trans(queries.to(tl.float32)), input_precision="tf32")
            scores = _decayed_scores(keys, queries, log_decays)
            result = tl.dot(updates, scores, result * decays, input_precision="tf32")
            updates *= tl.exp(whole - log_decays)[None, :]
            state *= tl.exp(whole)
            state = tl.dot(updates, keys.to(tl.float32), state, input_precision="tf32")

        if skip is None:
            result *= _inverse_lengths(queries)[None, :] * key_size**-0.5
        else:
            result += tl.load(skip + head) * values
        tl.store(out + rows[None, :] * out_stride + value_columns, result, mask=is_output)

    tl.debug_barrier()  # in a small tile, several threads read the same element of the old state
    tl.store(part + tl.load(table + 1).to(tl.int64) * page_stride, state, is_value & is_key)
