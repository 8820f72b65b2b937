"""Choosing a token from each row of logits. Filters find their cut-off by bisection, not a sort.

A program passes over its row many times, and a barrier follows each pass that writes.
"""

import triton
import triton.language as tl
from torch import Tensor

from plimsoll_proto import NO_TOKEN
from plimsoll_shard.kernels.backend import Knobs

_NO_TOKEN = tl.constexpr(NO_TOKEN)
_KNOBS = tl.constexpr(len(Knobs._fields))
_TEMPERATURE, _TOP_K, _TOP_P, _TYPICAL_P, _MIN_P, _UNIFORM, _MASK = (
    tl.constexpr(Knobs._fields.index(name))
    for name in ("temperature", "top_k", "top_p", "typical_p", "min_p", "uniform", "mask")
)
_INFINITY = tl.constexpr(float("inf"))
_INFINITY_BITS = tl.constexpr(0x7F800000)
_LONGEST_PIECE = 4096


def sample(logits: Tensor, knobs: Tensor, masks: Tensor, out: Tensor) -> None:
    rows, width = logits.shape
    piece = min(triton.next_power_of_2(width), _LONGEST_PIECE)
    warps = max(1, piece // 256)
    _sample[rows,](
        logits, logits.stride(0), knobs, masks, masks.stride(0), out, width, piece, num_warps=warps
    )


@triton.jit(do_not_specialize=["masks", "mask_stride", "out"])
def _sample(
    logits: tl.tensor,
    stride: tl.tensor,
    knobs: tl.tensor,
    masks: tl.tensor,
    mask_stride: tl.tensor,
    out: tl.tensor,
    width: tl.constexpr,
    piece: tl.constexpr,
) -> None:
    row = logits + tl.program_id(0).to(tl.int64) * stride
    knobs += tl.program_id(0) * _KNOBS
    mask = tl.load(knobs + _MASK).to(tl.int32)
    if mask >= 0:
        _ban(row, masks + mask * mask_stride, width, piece)
    token, peak = _first_largest(row, width, piece)
    temperature = tl.load(knobs + _TEMPERATURE)
    if (token != _NO_TOKEN) & (temperature > 0):
        for at in range(0, width, piece):
            _store(row, at, (_load(row, at, width, piece) - peak) / temperature, width, piece)
        tl.debug_barrier()
        _filter(row, knobs, width, piece)
        token = _draw(row, tl.load(knobs + _UNIFORM), width, piece)
    tl.store(out + tl.program_id(0), token)


@triton.jit
def _load(row: tl.tensor, at: tl.tensor, width: tl.constexpr, piece: tl.constexpr) -> tl.tensor:
    tokens = at + tl.arange(0, piece)
    return tl.load(row + tokens, mask=tokens < width, other=-_INFINITY)


@triton.jit
def _store(
    row: tl.tensor, at: tl.tensor, values: tl.tensor, width: tl.constexpr, piece: tl.constexpr
) -> None:
    tokens = at + tl.arange(0, piece)
    tl.store(row + tokens, values, mask=tokens < width)


@triton.jit
def _ban(row: tl.tensor, mask: tl.tensor, width: tl.constexpr, piece: tl.constexpr) -> None:
    for at in range(0, width, piece):
        tokens = at + tl.arange(0, piece)
        bits = tl.load(mask + tokens // 8, mask=tokens < width, other=255).to(tl.int32)
        tl.store(row + tokens, -_INFINITY, mask=(bits >> tokens % 8) & 1 == 0)
    tl.debug_barrier()


@triton.jit
def _first_largest(
    row: tl.tensor, width: tl.constexpr, piece: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """With its logit. There is no token if any logit is NaN, or the largest is infinite."""
    best, where = tl.full((piece,), -_INFINITY, tl.float32), tl.zeros((piece,), tl.int32)
    for at in range(0, width, piece):
        values = _load(row, at, width, piece)
        values = tl.where(values == values, values, _INFINITY)
        where = tl.where(values > best, at + tl.arange(0, piece), where)
        best = tl.maximum(best, values)
    peak = tl.max(best)
    token = tl.min(tl.where(best == peak, where, width))
    return tl.where(tl.abs(peak) < _INFINITY, token, _NO_TOKEN), peak


@triton.jit
def _filter(row: tl.tensor, knobs: tl.tensor, width: tl.constexpr, piece: tl.constexpr) -> None:
    """Each filter keeps the logits within some distance of a centre. The largest is 0."""
    top_k, top_p = tl.load(knobs + _TOP_K), tl.load(knobs + _TOP_P)
    min_p, typical_p = tl.load(knobs + _MIN_P), tl.load(knobs + _TYPICAL_P)
    if (top_k > 0) & (top_k < width):
        _keep_within(row, 0.0, _reach(row, 0.0, top_k, False, width, piece), width, piece)
    if top_p < 1:
        total, _ = _moments(row, width, piece)
        _keep_within(row, 0.0, _reach(row, 0.0, top_p * total, True, width, piece), width, piece)
    if min_p > 0:
        _keep_within(row, 0.0, -tl.log(min_p), width, piece)
    if typical_p < 1:
        # A token's surprise differs from the entropy by as much as its logit does from the mean.
        total, mean = _moments(row, width, piece)
        reach = _reach(row, mean, typical_p * total, True, width, piece)
        _keep_within(row, mean, reach, width, piece)


@triton.jit
def _moments(
    row: tl.tensor, width: tl.constexpr, piece: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The sum of the tokens' weights, and the mean logit under them."""
    totals, sums = tl.zeros((piece,), tl.float32), tl.zeros((piece,), tl.float32)
    for at in range(0, width, piece):
        values = _load(row, at, width, piece)
        weights = tl.exp(values)
        totals += weights
        sums += weights * tl.where(weights > 0, values, 0.0)
    total = tl.sum(totals)
    return total, tl.sum(sums) / total


@triton.jit
def _reach(
    row: tl.tensor,
    centre: tl.tensor,
    target: tl.tensor,
    by_weight: tl.constexpr,
    width: tl.constexpr,
    piece: tl.constexpr,
) -> tl.tensor:
    """The least distance within which the tokens' number, or weight, comes to `target`.

    Distances are ordered as their bits are, so each pass tries three and settles two bits.
    """
    settled = tl.full((), 0, tl.int32)
    for turn in range(16):
        step = tl.full((), 1, tl.int32) << tl.maximum(29 - 2 * turn, 0)
        first = settled + tl.minimum(step, -settled + _INFINITY_BITS)
        second = first + tl.minimum(step, -first + _INFINITY_BITS)
        third = second + tl.minimum(step, -second + _INFINITY_BITS)
        near = tl.zeros((piece,), tl.float32)
        middle, far = near, near
        for at in tl.range(0, width, piece, loop_unroll_factor=4):
            values = _load(row, at, width, piece)
            distances = tl.abs(values - centre).to(tl.int32, bitcast=True)
            amounts = tl.exp(values) if by_weight else tl.full((piece,), 1, tl.float32)
            near += tl.where(distances < first, amounts, 0.0)
            middle += tl.where(distances < second, amounts, 0.0)
            far += tl.where(distances < third, amounts, 0.0)
        settled = tl.where(_falls_short(near, target), first, settled)
        settled = tl.where(_falls_short(middle, target), second, settled)
        settled = tl.where(_falls_short(far, target), third, settled)
    return settled.to(tl.float32, bitcast=True)


@triton.jit
def _falls_short(amounts: tl.tensor, target: tl.tensor) -> tl.tensor:
    """Even a target of 0 takes one token."""
    total = tl.sum(amounts)
    return (total < target) | (total == 0)


@triton.jit
def _keep_within(
    row: tl.tensor, centre: tl.tensor, reach: tl.tensor, width: tl.constexpr, piece: tl.constexpr
) -> None:
    for at in range(0, width, piece):
        values = _load(row, at, width, piece)
        _store(
            row, at, tl.where(tl.abs(values - centre) <= reach, values, -_INFINITY), width, piece
        )
    tl.debug_barrier()


@triton.jit
def _draw(
    row: tl.tensor, uniform: tl.tensor, width: tl.constexpr, piece: tl.constexpr
) -> tl.tensor:
    """The token at which the running sum of weights, in order of id, passes `uniform` of all."""
    whole = tl.full((), 0, tl.float64)
    for at in range(0, width, piece):
        whole += tl.sum(tl.exp(_load(row, at, width, piece))).to(tl.float64)
    left = whole * uniform.to(tl.float64)
    # Rounding may leave the target just out of reach. Then it is the last token with any weight.
    start, left_there = tl.full((), 0, tl.int32), left
    for at in range(0, width, piece):
        mass = tl.sum(tl.exp(_load(row, at, width, piece))).to(tl.float64)
        is_reached = (mass > 0) & (left >= 0)
        start, left_there = tl.where(is_reached, at, start), tl.where(is_reached, left, left_there)
        left -= mass
    weights = tl.exp(_load(row, start, width, piece)).to(tl.float64)
    tokens = start + tl.arange(0, piece)
    passing = tl.min(tl.where((weights > 0) & (tl.cumsum(weights) > left_there), tokens, width))
    return tl.minimum(passing, tl.max(tl.where(weights > 0, tokens, 0)))
