"""Choosing a token from each row of logits. Filters find their cut-off by bisection, not a sort.

A program passes over its row many times, and a barrier follows each pass that writes. A token's
weight is exp(logit): its probability before normalisation.
"""

import triton
import triton.language as tl
from torch import Tensor

from plimsoll_proto import NO_TOKEN
from plimsoll_shard.kernels.sampling import Sample, SamplingParameters

_NO_TOKEN = tl.constexpr(NO_TOKEN)
_TEMPERATURE, _TOP_K, _TOP_P, _TYPICAL_P, _MIN_P, _UNIFORM, _MASK = (
    tl.constexpr(SamplingParameters._fields.index(name))
    for name in ("temperature", "top_k", "top_p", "typical_p", "min_p", "uniform", "mask")
)
_INFINITY = tl.constexpr(float("inf"))
_INFINITY_BITS = tl.constexpr(0x7F800000)
_MAX_TILE = 4096


class CudaSample(Sample):
    def __call__(self, logits: Tensor, parameters: Tensor, masks: Tensor, out: Tensor) -> None:
        rows, width = logits.shape
        tile = min(triton.next_power_of_2(width), _MAX_TILE)
        _sample[rows,](
            logits,
            logits.stride(0),
            parameters,
            parameters.stride(0),
            masks,
            masks.stride(0),
            out,
            width,
            tile,
            num_warps=max(1, tile // 256),
        )


@triton.jit(do_not_specialize=["parameters", "masks", "mask_stride", "out"])
def _sample(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    parameters: tl.tensor,
    parameters_stride: tl.tensor,
    masks: tl.tensor,
    mask_stride: tl.tensor,
    out: tl.tensor,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    row = logits + tl.program_id(0).to(tl.int64) * logits_stride
    parameters += tl.program_id(0) * parameters_stride
    mask = tl.load(parameters + _MASK).to(tl.int32)
    if mask >= 0:
        _apply_mask(row, masks + mask * mask_stride, width, tile)
    token, peak = _argmax(row, width, tile)
    temperature = tl.load(parameters + _TEMPERATURE)
    if (token != _NO_TOKEN) & (temperature > 0):
        for at in range(0, width, tile):
            _store(row, at, (_load(row, at, width, tile) - peak) / temperature, width, tile)
        tl.debug_barrier()
        _filter(row, parameters, width, tile)
        token = _draw(row, tl.load(parameters + _UNIFORM), width, tile)
    tl.store(out + tl.program_id(0), token)


@triton.jit
def _load(row: tl.tensor, at: tl.tensor, width: tl.constexpr, tile: tl.constexpr) -> tl.tensor:
    tokens = at + tl.arange(0, tile)
    return tl.load(row + tokens, mask=tokens < width, other=-_INFINITY)


@triton.jit
def _store(
    row: tl.tensor, at: tl.tensor, values: tl.tensor, width: tl.constexpr, tile: tl.constexpr
) -> None:
    tokens = at + tl.arange(0, tile)
    tl.store(row + tokens, values, mask=tokens < width)


@triton.jit
def _apply_mask(row: tl.tensor, mask: tl.tensor, width: tl.constexpr, tile: tl.constexpr) -> None:
    for at in range(0, width, tile):
        tokens = at + tl.arange(0, tile)
        bits = tl.load(mask + tokens // 8, mask=tokens < width, other=255).to(tl.int32)
        tl.store(row + tokens, -_INFINITY, mask=(bits >> tokens % 8) & 1 == 0)
    tl.debug_barrier()


@triton.jit
def _argmax(row: tl.tensor, width: tl.constexpr, tile: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first largest logit's token, and that logit.

    There is no token if any logit is NaN, or the largest is infinite.
    """
    best, where = tl.full((tile,), -_INFINITY, tl.float32), tl.zeros((tile,), tl.int32)
    for at in range(0, width, tile):
        values = _load(row, at, width, tile)
        values = tl.where(values == values, values, _INFINITY)
        where = tl.where(values > best, at + tl.arange(0, tile), where)
        best = tl.maximum(best, values)
    peak = tl.max(best)
    token = tl.min(tl.where(best == peak, where, width))
    return tl.where(tl.abs(peak) < _INFINITY, token, _NO_TOKEN), peak


@triton.jit
def _filter(row: tl.tensor, parameters: tl.tensor, width: tl.constexpr, tile: tl.constexpr) -> None:
    """Each filter keeps the logits within some distance of a centre. The largest is 0."""
    top_k, top_p = tl.load(parameters + _TOP_K), tl.load(parameters + _TOP_P)
    min_p, typical_p = tl.load(parameters + _MIN_P), tl.load(parameters + _TYPICAL_P)
    if (top_k > 0) & (top_k < width):
        _keep_within(row, 0.0, _find_radius(row, 0.0, top_k, False, width, tile), width, tile)
    if top_p < 1:
        total, _ = _moments(row, width, tile)
        _keep_within(
            row, 0.0, _find_radius(row, 0.0, top_p * total, True, width, tile), width, tile
        )
    if min_p > 0:
        _keep_within(row, 0.0, -tl.log(min_p), width, tile)
    if typical_p < 1:
        # A token's surprisal differs from the entropy by as much as its logit does from the mean.
        total, mean = _moments(row, width, tile)
        radius = _find_radius(row, mean, typical_p * total, True, width, tile)
        _keep_within(row, mean, radius, width, tile)


@triton.jit
def _moments(
    row: tl.tensor, width: tl.constexpr, tile: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The sum of the tokens' weights, and the mean logit under them."""
    totals, sums = tl.zeros((tile,), tl.float32), tl.zeros((tile,), tl.float32)
    for at in range(0, width, tile):
        values = _load(row, at, width, tile)
        weights = tl.exp(values)
        totals += weights
        sums += weights * tl.where(weights > 0, values, 0.0)
    total = tl.sum(totals)
    return total, tl.sum(sums) / total


@triton.jit
def _find_radius(
    row: tl.tensor,
    centre: tl.tensor,
    target: tl.tensor,
    by_weight: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tensor:
    """The least distance within which the tokens' number, or weight, comes to `target`.

    Distances are ordered as their bits are, so each pass tries three and finds two bits.
    """
    found = tl.full((), 0, tl.int32)
    for index in range(16):
        step = tl.full((), 1, tl.int32) << tl.maximum(29 - 2 * index, 0)
        first = found + tl.minimum(step, -found + _INFINITY_BITS)
        second = first + tl.minimum(step, -first + _INFINITY_BITS)
        third = second + tl.minimum(step, -second + _INFINITY_BITS)
        near = tl.zeros((tile,), tl.float32)
        middle, far = near, near
        for at in tl.range(0, width, tile, loop_unroll_factor=4):
            values = _load(row, at, width, tile)
            distances = tl.abs(values - centre).to(tl.int32, bitcast=True)
            amounts = tl.exp(values) if by_weight else tl.full((tile,), 1, tl.float32)
            near += tl.where(distances < first, amounts, 0.0)
            middle += tl.where(distances < second, amounts, 0.0)
            far += tl.where(distances < third, amounts, 0.0)
        found = tl.where(_falls_short(near, target), first, found)
        found = tl.where(_falls_short(middle, target), second, found)
        found = tl.where(_falls_short(far, target), third, found)
    return found.to(tl.float32, bitcast=True)


@triton.jit
def _falls_short(amounts: tl.tensor, target: tl.tensor) -> tl.tensor:
    """Even a target of 0 takes one token."""
    total = tl.sum(amounts)
    return (total < target) | (total == 0)


@triton.jit
def _keep_within(
    row: tl.tensor, centre: tl.tensor, radius: tl.tensor, width: tl.constexpr, tile: tl.constexpr
) -> None:
    for at in range(0, width, tile):
        values = _load(row, at, width, tile)
        _store(
            row, at, tl.where(tl.abs(values - centre) <= radius, values, -_INFINITY), width, tile
        )
    tl.debug_barrier()


@triton.jit
def _draw(row: tl.tensor, uniform: tl.tensor, width: tl.constexpr, tile: tl.constexpr) -> tl.tensor:
    """The token at which the running sum of weights, in order of id, passes `uniform` of all."""
    total = tl.full((), 0, tl.float64)
    for at in range(0, width, tile):
        total += tl.sum(tl.exp(_load(row, at, width, tile))).to(tl.float64)
    remaining = total * uniform.to(tl.float64)
    # Rounding may leave the target just out of reach. Then it is the last token with any weight.
    start, remaining_at_start = tl.full((), 0, tl.int32), remaining
    for at in range(0, width, tile):
        mass = tl.sum(tl.exp(_load(row, at, width, tile))).to(tl.float64)
        is_reached = (mass > 0) & (remaining >= 0)
        start, remaining_at_start = (
            tl.where(is_reached, at, start),
            tl.where(is_reached, remaining, remaining_at_start),
        )
        remaining -= mass
    weights = tl.exp(_load(row, start, width, tile)).to(tl.float64)
    tokens = start + tl.arange(0, tile)
    passing = tl.min(
        tl.where((weights > 0) & (tl.cumsum(weights) > remaining_at_start), tokens, width)
    )
    return tl.minimum(passing, tl.max(tl.where(weights > 0, tokens, 0)))
